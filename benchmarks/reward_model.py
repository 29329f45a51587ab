"""Reward models: the scores beside transformers' unbatched ones, and the speed beside padding.

TRL pads a whole batch and runs it at once. The decoder is a language model with a new head, which
is as slow as a trained one. Run: python benchmarks/reward_model.py [--device cuda]
"""

import argparse
import random
import tempfile
import time

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import etude

ENCODERS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("reply", {"label": 1}),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("pair", {}),
}
WORDS = [
    "the",
    "a",
    "good",
    "poor",
    "river",
    "town",
    "king",
    "wrote",
    "found",
    "long",
    "small",
    "and",
    "of",
    "to",
    "in",
    "was",
    "very",
    "never",
]


def chats(groups, size, prompt_words, reply_words):
    rng = random.Random(0)

    def message(role, count):
        return {"role": role, "content": " ".join(rng.choices(WORDS, k=count))}

    prompts = [message("user", prompt_words) for _ in range(groups)]
    return [
        [prompt, message("assistant", rng.randint(reply_words // 2, reply_words * 3 // 2))]
        for prompt in prompts
        for _ in range(size)
    ]


def quickest(function, repeats):
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - started)
    return min(seconds), result


@torch.no_grad()
def compare(label, name, kind, settings, batch, arguments):
    scorer = etude.RewardModel(name, output="logit", device=arguments.device, **settings).load()
    device = scorer.classifier.device
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    net = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)

    def by_transformers(some):
        if kind == "chat":
            texts = [tokenizer.apply_chat_template(some, tokenize=False)]
        else:
            texts = [
                [chat[i]["content"] for chat in some] for i in ([0, 1] if kind == "pair" else [1])
            ]
        inputs = tokenizer(
            *texts, padding=True, add_special_tokens=kind != "chat", return_tensors="pt"
        )
        return net(**inputs.to(device)).logits[:, settings.get("label", 0)].tolist()

    ours, scores = quickest(lambda: scorer.score(batch), arguments.repeats)
    padded, _ = quickest(lambda: by_transformers(batch), arguments.repeats)
    gap = max(
        abs(scores[i].value - by_transformers([batch[i]])[0]) for i in range(0, len(batch), 3)
    )
    print(f"{label}: {ours:.2f} s, padded {padded:.2f} s, {padded / ours:.1f}x; gap {gap:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--groups", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        net = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=1)
        net.save_pretrained(folder)
        AutoTokenizer.from_pretrained(arguments.model).save_pretrained(folder)
        for words in (32, 384):
            batch = chats(arguments.groups, 8, words, 64)
            compare(f"decoder, prompts of {words} words", folder, "chat", {}, batch, arguments)
    for name, (kind, settings) in ENCODERS.items():
        compare(name, name, kind, settings, chats(arguments.groups, 8, 32, 64), arguments)


if __name__ == "__main__":
    main()
