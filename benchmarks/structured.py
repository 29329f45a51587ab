"""Whether replies that are held to a format are valid, and how fast they are beside free ones.

python benchmarks/structured.py

Every reply counts, so one that is cut is invalid. `jsonschema` and `re` are the judges.

A format's first batch is timed, its compilation included, and so is a free twin of it: the same
prompts, and each reply as long. Each prompt ends in its own number. Otherwise held replies would
share their first tokens, and gain from that.
"""

import argparse
import json
import re
import time
from dataclasses import replace
from typing import Literal

import jsonschema
from common import MODEL, print_row
from pydantic import BaseModel, Field

from etude.chat.markup import with_markup
from etude.chat.template import ChatTemplate
from etude.core.engines import Request, SamplingParams
from etude.core.formats import OutputFormat
from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.source import Source
from etude.optim.allocator import retained_memory
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine

MAX_TOKENS, CONTEXT = 512, 1024


class Closed(BaseModel, extra="forbid"):
    pass


class Weather(Closed):
    location: str
    unit: Literal["celsius", "fahrenheit"]


class Person(Closed):
    name: str = Field(max_length=40)
    age: int = Field(ge=0, le=120)
    email: str | None = Field(pattern=r"^[a-z]{1,12}@[a-z]{1,10}\.(com|org)$")


class Item(Closed):
    product: str = Field(max_length=20)
    quantity: int = Field(ge=1, le=99)


class Order(Closed):
    items: list[Item] = Field(min_length=1, max_length=2)
    express: bool


class Verdict(Closed):
    reason: str = Field(max_length=120)
    score: int = Field(ge=1, le=5)


REVIEW = "The soup was cold, but the staff were kind."
CASES = {
    "tool arguments": ("Ask for the weather in a city: location and unit, in JSON.", Weather),
    "person": ("Invent a person: name, age and email, in JSON.", Person),
    "nested order": ("Write an order for a shop: items and express, in JSON.", Order),
    "judge's verdict": (f"Rate this review: reason and score, in JSON. {REVIEW}", Verdict),
    "date": ("When did people land on the Moon?", r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"),
    "version": ("Give a version number.", r"(0|[1-9]\d?)(\.(0|[1-9]\d?)){2}(-(alpha|beta|rc))?"),
    "boxed answer": ("What is 17 + 25?", r"[^\\\n]{0,60}\\boxed\{-?\d{1,6}\}"),
    "chess move": ("Play a chess move.", r"O-O(-O)?|[KQRBN]?[a-h]?x?[a-h][1-8][+#]?"),
    "sentiment": (f"What is the sentiment? {REVIEW}", ["positive", "negative", "mixed"]),
    "greeting": ("Greet me.", ["Good morning", "Guten Tag", "Olá", "こんにちは", "👋"]),
}


def format_and_judge(spec):
    if isinstance(spec, str):
        return OutputFormat.of(regex=spec), re.compile(spec).fullmatch
    if isinstance(spec, list):
        return OutputFormat.of(choice=spec), spec.__contains__
    validator = jsonschema.Draft202012Validator(spec.model_json_schema())

    def judge(text):
        try:
            return validator.is_valid(json.loads(text))
        except ValueError:
            return False

    return OutputFormat.of(validator.schema), judge


def timed(engine, requests):
    engine.drop_cache(keep_memory=True)
    started = time.perf_counter()
    futures = engine.submit(requests)
    while engine.step():
        pass
    return [future.result() for future in futures], time.perf_counter() - started


def requests_for(template, question, output_format, count):
    sampling = SamplingParams(
        MAX_TOKENS, stop_ids=template.stop_ids, format=output_format, reports_masks=True
    )
    for seed in range(count):
        prompt = template.render([{"role": "user", "content": f"{question} (#{seed})"}])
        marked = with_markup(template, sampling, prompt, "", False)
        yield Request(template.encode(prompt, ()), marked, seed)


def report(name, valid, count, tokens, held, free, header=False):
    row = {"format": name, "valid": f"{valid} of {count}", "tokens timed": tokens}
    row |= {"held, tokens/s": round(tokens / held), "free, tokens/s": round(tokens / free)}
    print_row(row | {"of the free speed": f"{free / held:.0%}"}, header)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=50, help="how many of each format are timed")
    parser.add_argument("--show", type=int, default=0, help="replies of each format to print")
    args = parser.parse_args()
    source = Source.find(args.model)
    model = weights.load_model(source, ModelConfig(name=args.model))
    template = ChatTemplate(weights.load_tokenizer(source), model.stop_ids)
    tokenizer = template.tokenizer
    engine = Engine(
        model, SamplerConfig(), CONTEXT, tokenizer.decode, tokenizer_json=tokenizer.to_json
    )
    timed(engine, list(requests_for(template, "Warm up.", OutputFormat.of(regex="a{9}"), 8)))

    rows = []
    for name, (question, spec) in CASES.items():
        output_format, judge = format_and_judge(spec)
        requests = list(requests_for(template, question, output_format, args.samples // len(CASES)))
        samples, held = timed(engine, requests[: args.batch])
        lengths = [len(sample.tokens) for sample in samples]
        twins = [
            replace(request, sampling=SamplingParams(length))
            for request, length in zip(requests, lengths, strict=False)
        ]
        _, free = timed(engine, twins)
        samples += timed(engine, requests[args.batch :])[0]
        texts = [tokenizer.decode(sample.tokens[:-1]) for sample in samples]
        verdicts = [s.finish == "stop" and judge(t) for s, t in zip(samples, texts, strict=True)]
        rows.append((sum(map(bool, verdicts)), len(samples), sum(lengths), held, free))
        report(name, *rows[-1], header=len(rows) == 1)
        for i, (text, verdict) in enumerate(zip(texts, verdicts, strict=True)):
            if i < args.show or not verdict:
                print(f"  {'valid' if verdict else 'INVALID'}: {text!r:.300}")
    report("all", *map(sum, zip(*rows, strict=True)))


if __name__ == "__main__":
    with retained_memory():
        main()
