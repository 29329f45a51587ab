"""Whole steps of the `qwen3-1gpu` recipe, with random weights of Qwen3-1.7B's shape.

No network is needed. A random model never stops, so every reply is as long as it may be and
shares nothing with the others: the tree's worst case.

python benchmarks/gpu_step.py [key=value ...]
"""

import random
import string
import sys
import tempfile
from pathlib import Path

import torch
from common import HERE, print_row
from transformers import AutoModelForCausalLM, Qwen3Config
from tree_against_flat import QWEN3_600M

import etude
from etude.runs.recipes import parse_overrides
from etude.training.config import Recipe

SHAPE = QWEN3_600M | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
SHOWN = ("step", "seconds", "learner_wait", "tokens_flat", "tokens_computed", "logprob_gap")


def reward(reply, task):
    return random.random()


def main(folder):
    sys.path.append(str(HERE.parent))
    from tests.tiny import CHATML, make_tokenizer

    with torch.device("cuda"):
        net = AutoModelForCausalLM.from_config(Qwen3Config(**SHAPE), dtype=torch.bfloat16)
    net.save_pretrained(folder / "model")
    make_tokenizer("{{ enable_thinking or '' }}" + CHATML).save_pretrained(folder / "model")
    del net
    rng = random.Random(0)
    prompts = ("".join(rng.choices(string.ascii_letters, k=100)) for _ in range(64))
    run = etude.train(
        "qwen3-1gpu",
        model=folder / "model",
        env=reward,
        data=[{"prompt": prompt} for prompt in prompts],
        out=folder / "run",
        **{"steps": 2, "eval": {"every": 0}} | parse_overrides(sys.argv[1:], Recipe),
    )
    for i, row in enumerate(run.metrics):
        print_row({key: f"{row[key]:.6g}" for key in SHOWN}, not i)
    print(f"{torch.cuda.get_device_name()}: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
