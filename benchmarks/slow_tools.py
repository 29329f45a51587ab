"""Synchronous against asynchronous training, on the calculator with a slow and uneven tool.

python benchmarks/slow_tools.py
"""

import argparse
import asyncio
import math
import random
import tempfile
from itertools import accumulate
from pathlib import Path
from statistics import fmean

from common import measure, print_row

import etude
from etude.envs.calculator import Calculator

TARGET, WINDOW = 0.8, 3
"""The training reward to reach, as the mean of this many steps in a row."""


class SlowCalculator(Calculator):
    async def step(self, action):
        step = super().step(action)
        if not step.done:  # a median of 1 s, and one call in twenty takes 30 s
            slow = random.random() < 1 / 20
            await asyncio.sleep(30 if slow else math.exp(random.gauss(-0.02, 0.3)))
        return step


def run(staleness, args, out):
    settings = [f"env.name={__file__}:SlowCalculator", f"rollout.max_staleness={staleness}"]
    settings += [f"steps={args.steps}", f"seed={args.seed}", "optimizer.decay_steps=40"]
    settings += [f"eval.every={args.steps}", "checkpoint.every=0"]
    measure("-m", "etude", "train", "calculator", *settings, "--out", out)
    rows, after = etude.Run(out).metrics, etude.Run(out).evals[-1]
    elapsed = list(accumulate(row["seconds"] for row in rows))
    trained = sum(row["episodes"] - row["dropped"] for row in rows)
    means = [
        fmean(r["reward"] for r in rows[end - WINDOW : end]) for end in range(WINDOW, len(rows) + 1)
    ]
    reached = next((step for step, mean in enumerate(means, WINDOW) if mean >= TARGET), None)
    return {
        "max_staleness": staleness,
        "seconds": f"{elapsed[-1]:.0f}",
        "episodes a minute": f"{60 * trained / elapsed[-1]:.0f}",
        f"reward {TARGET} at": f"{elapsed[reached - 1]:.0f} s, step {reached}"
        if reached
        else "never",
        "learner / sampler waited, s": " / ".join(
            f"{sum(row[key] for row in rows):.0f}" for key in ("learner_wait", "sampler_wait")
        ),
        "unseen tasks, after": "{:.3f} ({:.3f} to {:.3f})".format(
            after["reward"], *after["reward_interval"]
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, 4])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for i, staleness in enumerate(args.staleness):
        with tempfile.TemporaryDirectory() as scratch:
            print_row(run(staleness, args, Path(scratch) / "run"), header=i == 0)


if __name__ == "__main__":
    main()
