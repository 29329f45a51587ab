"""The sampled tokens that self-distillation and plain RL take to reach the demo's score.

python benchmarks/self_distillation.py [rl] [episodes] [solutions] [--seeds 0 1 2]

Every arm is the demo's recipe but for the keys below, and is evaluated every five steps on the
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
ARMS = {
    "rl": [],
    "episodes": ["algorithm.name=self_distill"],
    "solutions": [
        "algorithm.name=self_distill",
        "algorithm.solution_column=worked",
        f"env.name={__file__}:Worked",
        "rollout.group_size=1",
        "rollout.tasks_per_step=16",
    ],
}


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


def summary(folder):
    run = etude.Run(folder)
    step = reached(folder)
    episodes = (e for k in range(step or len(run.metrics)) for e in run.episodes(k + 1))
    return {
        "steps": step or f"not in {len(run.metrics)}",
        "sampled tokens": f"{sum(t['end'] - t['start'] for e in episodes for t in e['turns']):,}",
        "evaluations": " ".join(f"{row['reward']:.2f}" for row in run.evals),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", help=f"from {', '.join(ARMS)}; default all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], help="more keys of the recipe")
    parser.add_argument("--out", type=Path, help="keep the runs here")
    args = parser.parse_args()
    cases = [(arm, seed) for arm in args.arms or ARMS for seed in args.seeds]
    with tempfile.TemporaryDirectory() as scratch:
        for i, (arm, seed) in enumerate(cases):
            folder = (args.out or Path(scratch)) / f"{arm}-{seed}"
            if not reached(folder):
                train(folder, [*ARMS[arm], f"seed={seed}", "eval.every=5", *args.set])
            print_row({"arm": arm, "seed": seed} | summary(folder), header=i == 0)


if __name__ == "__main__":
    main()
