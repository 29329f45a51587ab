"""What the proxy costs: the calculator's steps, built in and as an agent with the openai client.

python benchmarks/agent_speed.py

The two draw different samples, so a step's work differs by chance. Rewards are random, so that no
group is skipped, the learning rate is too small to matter, and the runs alternate.
"""

import argparse
import random
import runpy
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from common import HERE, measure, print_row

import etude
from etude.envs.calculator import Calculator

EXAMPLE = runpy.run_path(str(HERE.parent / "examples" / "openai_agent.py"))["agent"]


class BuiltIn(Calculator):
    def step(self, action):
        return replace(super().step(action), reward=random.random())


async def agent(task, episode):
    await EXAMPLE(task, episode)
    return random.random()


agent.tasks = EXAMPLE.tasks


def steps_of(name, steps, seed):
    settings = [f"env.name={__file__}:{name}", f"steps={steps + 1}", f"seed={seed}"]
    settings += ["optimizer.lr=1e-7", "eval.every=0", "checkpoint.every=0"]
    with tempfile.TemporaryDirectory() as scratch:
        measure("-m", "etude", "train", "calculator", *settings, "--out", Path(scratch) / "run")
        return etude.Run(Path(scratch) / "run").metrics[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    rows = {"BuiltIn": [], "agent": []}
    for seed in range(args.rounds):
        for name in list(rows)[:: -1 if seed % 2 else 1]:
            rows[name] += steps_of(name, args.steps, seed)
    for i, (name, own) in enumerate(rows.items()):
        keys = ("seconds", "learner_wait", "tokens_sampler", "tokens_computed")
        print_row(
            {"environment": name} | {k: f"{fmean(r[k] for r in own):.2f}" for k in keys}, not i
        )


if __name__ == "__main__":
    main()
