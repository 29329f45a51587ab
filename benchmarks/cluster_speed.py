"""What Ray costs a step at equal cores, and what each way of moving weights takes.

python benchmarks/cluster_speed.py steps
python benchmarks/cluster_speed.py transfers

A reward is random, seeded by the conversation, so both sides do the same work.
"""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from common import measure, print_row

import etude
from etude.envs.calculator import Calculator

PLACES = {
    "one process": [],
    "Ray": ["cluster.address=local"],
    "Ray, with a rollout worker": ["cluster.env_workers=1"],
}
APART = "cluster.placement=disaggregated"
TRANSFERS = {
    "in place, one rank": ["cluster.address=local"],
    "in place, two ranks": ["cluster.learners=2"],
    "broadcast": [APART],
    "broadcast, two samplers": [APART, "cluster.samplers=2"],
    "files": [APART, "cluster.transfer=files"],
    "broadcast, LoRA": [APART, "model.lora_rank=16"],
    "files, LoRA": [APART, "cluster.transfer=files", "model.lora_rank=16"],
}


class Seeded(Calculator):
    def step(self, action):
        return replace(super().step(action), reward=random.Random(str(action.messages)).random())


def steps_of(steps, *settings):
    """Without the first."""
    fixed = [f"env.name={__file__}:Seeded", f"steps={steps + 1}", "optimizer.lr=1e-7"]
    fixed += ["eval.every=0", "checkpoint.every=0", *settings]
    with tempfile.TemporaryDirectory() as scratch:
        measure("-m", "etude", "train", "calculator", *fixed, "--out", Path(scratch) / "run")
        return etude.Run(Path(scratch) / "run").metrics[1:]


def compare_steps(steps):
    rows = {name: [] for name in PLACES}
    for seed in (0, 1):
        for name in list(PLACES)[:: -1 if seed else 1]:
            rows[name] += steps_of(steps, f"seed={seed}", *PLACES[name])
    for i, (name, own) in enumerate(rows.items()):
        keys = ("seconds", "learner_wait", "tokens_sampler", "tokens_computed")
        print_row({"where": name} | {k: f"{fmean(r[k] for r in own):.2f}" for k in keys}, not i)


def compare_transfers(steps):
    small = ["rollout.tasks_per_step=1", "rollout.group_size=2", "rollout.max_tokens=4"]
    small += ["rollout.temperature=3"]  # so that replies differ, and the weights change
    for i, (name, settings) in enumerate(TRANSFERS.items()):
        rows = steps_of(steps, *small, *settings)
        seconds, size = (median(r[f"transfer_{key}"] for r in rows) for key in ("seconds", "bytes"))
        print_row({"way": name, "seconds": f"{seconds:.3f}", "MB": f"{size / 1e6:.1f}"}, not i)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "transfers"])
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    (compare_steps if args.what == "steps" else compare_transfers)(args.steps)
