"""The sampled tokens that self-distillation and plain RL take to reach the demo's score.

python benchmarks/self_distillation.py [rl] [successes] [solutions] [solutions+rl] [--seeds 0 1 2]

Every arm is the demo's recipe but for the keys below, and is evaluated on the
demo's 128 unseen tasks. A run is stopped once it has reached the score.
"""

import argparse
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import print_row

import etude
from etude.envs.calculator import Calculator, calculate

TARGET = 0.99
"""The demo ends at 0.992 or 1.000, by its seed."""
SOLUTIONS = [
    "algorithm.name=self_distill",
    "algorithm.solution_column=worked",
    f"env.name={__file__}:Worked",
    "rollout.group_size=1",
    "rollout.tasks_per_step=16",
]
ARMS = {
    "rl": [["eval.every=5"]],
    "successes": [["algorithm.name=self_distill", "eval.every=10"]],
    "solutions": [[*SOLUTIONS, "eval.every=10"]],
    "solutions+rl": [
        [*SOLUTIONS, "steps=5", "optimizer.decay_steps=40", "eval.every=0"],
        ["eval.every=5"],
    ],
}
"""Each arm's runs. One begins from the run before it."""


class Worked(Calculator):
    """The calculator's tasks, each with a worked solution that only a teacher is shown."""

    def tasks(self, split):
        for row in super().tasks(split):
            a, b = re.findall(r"\d+", row["prompt"])
            calls = (f"<calc>{x}{sign}{y}</calc>" for sign in "+-*/" for x, y in ((a, b), (b, a)))
            call = next(call for call in calls if calculate(call) == f"Result: {row['answer']}")
            turns = [
                ("assistant", call),
                ("user", calculate(call)),
                ("assistant", f"<answer>{row['answer']}</answer>"),
            ]
            yield row | {"worked": [{"role": role, "content": text} for role, text in turns]}


def reached(folder):
    if not (folder / "evals.jsonl").exists():
        return None
    return next((row["step"] for row in etude.Run(folder).evals if row["reward"] >= TARGET), None)


def train(folder, keys):
    command = [sys.executable, "-m", "etude", "train", "calculator", *keys, "--out", folder]
    with subprocess.Popen(command) as child:
        while child.poll() is None and not reached(folder):
            time.sleep(1)
        child.send_signal(signal.SIGINT)
    if child.returncode and not reached(folder):
        sys.exit(f"The run in {folder} failed.")


def sampled_tokens(folder):
    run = etude.Run(folder)
    steps = range(1, 1 + (reached(folder) or len(run.metrics)))
    turns = (turn for step in steps for episode in run.episodes(step) for turn in episode["turns"])
    return sum(turn["end"] - turn["start"] for turn in turns)


def measure_arm(arm, seed, out):
    folders = []
    for keys in ARMS[arm]:
        start = [f"model.name={folder}" for folder in folders[-1:]]
        folders.append(out / f"{arm}-{seed}-{len(folders)}")
        if not reached(folders[-1]):
            train(folders[-1], [*keys, *start, f"seed={seed}"])
    return {
        "arm": arm,
        "seed": seed,
        "reached": "yes" if reached(folders[-1]) else "no",
        "sampled tokens": f"{sum(map(sampled_tokens, folders)):,}",
        "evaluations": " ".join(f"{row['reward']:.2f}" for row in etude.Run(folders[-1]).evals),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", help=f"from {', '.join(ARMS)}; default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="keep the runs here")
    args = parser.parse_args()
    cases = [(arm, seed) for arm in args.arms or ARMS for seed in args.seeds]
    with tempfile.TemporaryDirectory() as scratch:
        for i, (arm, seed) in enumerate(cases):
            print_row(measure_arm(arm, seed, args.out or Path(scratch)), header=i == 0)


if __name__ == "__main__":
    main()
