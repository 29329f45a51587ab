"""Where a step of each of `speed.py`'s workloads goes, in seconds.

python benchmarks/step_profile.py [WORKLOAD]...

A decoding pass is one in which every sequence gains a token, and no prompt is read.
"""

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from common import print_row
from speed import WORKLOADS, write_recipe

import etude
from etude.learner.local import LocalLearner
from etude.model import linear, mlp
from etude.sampler import engine, runners

STEPS = 2
LEARNER = {
    "matmuls": ("aten::mm", "aten::addmm", "mkldnn::"),
    "attention": ("aten::_scaled_dot", "_CpuFlash", "aten::index_select", "aten::scatter_add"),
}
SAMPLER = {
    "matmuls": [(linear, "_apply"), (linear, "_apply_times"), (linear, "linear"), (mlp, "linear")],
    "packing": [(linear, "_pack")],
    "attention": [(runners, "attend"), (runners.SparseAttention, "__call__")],
    "drawing": [(engine, "draw_tokens")],
}
spent, within = Counter(), Counter()


def timed(function, part):
    def call(*arguments):
        started = time.perf_counter()
        result = function(*arguments)
        within[part] += time.perf_counter() - started
        return result

    return call


def sampler_step(self, step=engine.Engine.step):
    within.clear()
    before, started = self.tokens_computed, time.perf_counter()
    worked = step(self)
    within["the rest"] = time.perf_counter() - started - within.total()
    if self.version:  # the first step warms up
        phase = "decoding" if self.tokens_computed - before <= len(self._running) else "prompts"
        spent.update({(phase, part): seconds / (STEPS - 1) for part, seconds in within.items()})
    return worked


def learner_pass(self, *arguments, work=LocalLearner.forward_backward):
    if self.changes < STEPS - 1:
        return work(self, *arguments)
    with torch.profiler.profile() as profile:
        result = work(self, *arguments)
    for event in profile.key_averages():
        part = next((k for k, names in LEARNER.items() if event.key.startswith(names)), "the rest")
        spent["learner", part] += event.self_cpu_time_total / 1e6
    return result


def main(names):
    for part, places in SAMPLER.items():
        for owner, name in places:
            setattr(owner, name, timed(getattr(owner, name), part))
    for name in names:
        spent.clear()
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.object(engine.Engine, "step", sampler_step),
            patch.object(LocalLearner, "forward_backward", learner_pass),
        ):
            recipe = write_recipe(WORKLOADS[name], STEPS, 0, Path(folder))
            etude.train(recipe, out=Path(folder, "run"), quiet=True)
        for phase in ("prompts", "decoding", "learner"):
            parts = {part: spent[phase, part] for part in (*SAMPLER, "the rest")}
            row = {"workload": name, "phase": phase} | {k: f"{v:.2f}" for k, v in parts.items()}
            row["matmuls' share"] = f"{parts['matmuls'] / sum(parts.values()):.0%}"
            print_row(row, (name, phase) == (names[0], "prompts"))


if __name__ == "__main__":
    main(sys.argv[1:] or list(WORKLOADS))
