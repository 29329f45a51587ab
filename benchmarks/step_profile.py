"""Where a step of each of `speed.py`'s workloads goes, in seconds.

python benchmarks/step_profile.py [WORKLOAD]...

A decoding pass is one in which every sequence gains a token, and no prompt is read.
"""

import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

from common import print_row
from speed import WORKLOADS, write_recipe
from torch.utils._python_dispatch import TorchDispatchMode

import etude
from etude.learner.local import LocalLearner
from etude.model.cpu import layers
from etude.model.cpu.backend import _CpuFlash
from etude.sampler import cpu, engine, runners

STEPS = 3
MATMULS = ("aten.mm", "aten.addmm", "mkldnn.")
SAMPLER = {
    "matmuls": [(layers, "onednn_linear"), (layers, "onednn_linear_mul"), (layers, "linear")],
    "packing": [(layers, "onednn_pack")],
    "attention": [(cpu, "attend"), (cpu.SparseAttention, "__call__")],
    "drawing": [(runners, "sample_next")],
}
spent, within = Counter(), Counter()


def timed(function, part):
    def call(*arguments):
        before, started = within[part], time.perf_counter()
        result = function(*arguments)
        within[part] = before + time.perf_counter() - started  # one timed call may make another
        return result

    return call


def sampler_step(self, step=engine.Engine.step):
    within.clear()
    before, started = self.tokens_computed, time.perf_counter()
    worked = step(self)
    within["the rest"] = time.perf_counter() - started - within.total()
    if self.version:  # the first step warms up
        phase = (
            "decoding"
            if self.tokens_computed - before <= len(self.scheduler.running)
            else "prompts"
        )
        spent.update({(phase, part): seconds / (STEPS - 1) for part, seconds in within.items()})
    return worked


class Matmuls(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        call = partial(function, *arguments, **options or {})
        return timed(call, "watched")() if str(function).startswith(MATMULS) else call()


def learner_pass(self, *arguments, work=LocalLearner.forward_backward):
    """Watching each operation slows the small ones, so matmuls are timed in a second pass."""
    within.clear()
    started = time.perf_counter()
    result = work(self, *arguments)
    seconds, attention = time.perf_counter() - started, within["attention"]
    if self.changes == STEPS - 1:
        self.step(0.0)
        with Matmuls():
            work(self, *arguments)
        spent["learner", "matmuls"], spent["learner", "attention"] = within["watched"], attention
        spent["learner", "the rest"] = seconds - attention - within["watched"]
    return result


def main(names):
    for part, places in SAMPLER.items():
        for owner, name in places:
            setattr(owner, name, timed(getattr(owner, name), part))
    for name in ("forward", "backward"):
        setattr(_CpuFlash, name, staticmethod(timed(getattr(_CpuFlash, name), "attention")))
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
