"""The built-in sampler beside vLLM, on the same requests.

python benchmarks/samplers.py --venv .venv/peers/vllm

Every reply runs to its limit, so both write as many tokens. Each round has new prompts and begins
with an empty cache, as after an update. The first round is not timed.

vLLM gets the best settings that were found for it. Compiling needs a C++ compiler.
"""

import argparse
import asyncio
import json
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
from common import MODEL, data_folder, print_row

from etude.core.engines import Request, SamplingParams
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.source import Source
from etude.optim.allocator import retained_memory
from etude.optim.config import OptimizerConfig
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import VllmServer
from etude.sampler.vllm.spec import VllmModelSpec

WORKLOADS = {
    "calculator": ("calculator/tasks.jsonl", "prompt", 24),
    "XQuAD": ("squad_xquad_en/train.jsonl", "prompt", 16),
    "GSM8K": ("gsm8k/train.jsonl", "question", 128),
}
TASKS, GROUP, ROUNDS, CONTEXT = 4, 8, 3, 1024
BEST = ["--no-enforce-eager", "--block-size", "32"]


def rounds_of(tokenizer, file, column, tokens):
    rows = [json.loads(line)[column] for line in (data_folder() / file).open()]
    chats = [[{"role": "user", "content": r}] if isinstance(r, str) else r for r in rows]
    chats = chats[:: len(chats) // (TASKS * ROUNDS)]
    for start in range(0, TASKS * ROUNDS, TASKS):
        own = chats[start : start + TASKS]
        prompts = tokenizer.apply_chat_template(own, add_generation_prompt=True)["input_ids"]
        yield [
            Request(prompts[i // GROUP], SamplingParams(tokens), i) for i in range(TASKS * GROUP)
        ]


def rate(rounds, forget, sample):
    timed = []
    for requests in rounds:
        forget()
        started = time.perf_counter()
        written = sum(len(one.tokens) for one in sample(requests))
        timed.append((written, time.perf_counter() - started))
    return sum(n for n, _ in timed[1:]) / sum(seconds for _, seconds in timed[1:])


def built_in(source, tokenizer, work):
    model = weights.load_model(source, ModelConfig(name=MODEL))
    engine = Engine(model, SamplerConfig(), CONTEXT, tokenizer.decode)

    def sample(requests):
        futures = engine.submit(requests)
        while engine.step():
            pass
        return [future.result() for future in futures]

    with retained_memory():
        return [rate(rounds, lambda: engine.update_weights(0), sample) for rounds in work]


def vllm(venv, arguments, source, tokenizer, work, folder):
    model = weights.load_model(source, ModelConfig(name=MODEL))
    # Untied, as a run sends it. With a tied head, vLLM would be started again for each round.
    LocalLearner(model, source, LearnerConfig(), OptimizerConfig()).export(folder, untied=True)
    tokenizer.save_pretrained(folder)
    served = VllmModelSpec(
        str(folder), None, "float32", torch.device("cpu"), CONTEXT, len(tokenizer), 0
    )
    config = SamplerConfig(backend="vllm", venv=venv, vllm_args=arguments)
    with closing(VllmSampler(VllmServer(config, served), tokenizer.decode)) as sampler:
        forget = lambda: sampler.update_weights(0, folder)  # noqa: E731
        return [rate(rounds, forget, lambda r: asyncio.run(sampler.sample(r))) for rounds in work]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", required=True)
    args, more = parser.parse_known_args()
    tokenizer = weights.load_tokenizer(source := Source.find(MODEL))
    work = [list(rounds_of(tokenizer, *own)) for own in WORKLOADS.values()]
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = ",".join(map(str, os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder:
        venv = str(Path(args.venv).absolute())
        theirs = vllm(venv, [*BEST, *more], source, tokenizer, work, Path(folder))
    for i, rates in enumerate(zip(built_in(source, tokenizer, work), theirs, strict=True)):
        row = dict(zip(("built-in, tokens/s", "vLLM, tokens/s"), map(round, rates), strict=True))
        print_row({"workload": list(WORKLOADS)[i]} | row, not i)


if __name__ == "__main__":
    main()
