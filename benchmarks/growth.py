"""Time and memory at the usual size and at ten times it, one size at a time, with a tiny model.

python benchmarks/growth.py [SIZE]...
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from common import HERE, measure, print_row

import etude

SIZES = {"tasks": 100_000, "group": 8, "turns": 8, "context": 1_000, "steps": 300}
SMALL = {"tasks": 100, "group": 4, "turns": 1, "context": 20, "steps": 3}


class Talk(etude.Env):
    def __init__(self, turns: int):
        self.left = turns

    def step(self, action):
        self.left -= 1
        return etude.Step("Go on.", reward=len(set(action.text)), done=not self.left)


def trial(folder, size):
    import etude.training.assembly  # imports are no part of the work

    with (data := folder / "tasks.jsonl").open("w") as file:
        for i in range(size["tasks"]):
            print(json.dumps({"prompt": f"{i} ".ljust(size["context"], "x")}), file=file)
    rollout = {"group_size": size["group"], "max_turns": size["turns"], "max_tokens": 8}
    rollout |= {"max_context": 16_384, "tasks_per_step": 2}
    before, started = resident("VmRSS"), time.perf_counter()
    run = etude.train(
        model=folder / "model",
        env={"name": Talk, "turns": size["turns"], "eval_fraction": 0.1},
        data=data,
        steps=size["steps"],
        rollout=rollout,
        eval={"tasks": 2},
        algorithm={"entropy_weight": 0.01},
        out=folder / "run",
        quiet=True,
    )
    return {
        "seconds": time.perf_counter() - started,
        "a step": fmean(row["seconds"] for row in run.metrics[1:]),
        "tokens": fmean(row["tokens_computed"] for row in run.metrics[1:]),
        "MB": resident("VmHWM") - before,
    }


def resident(key):
    return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) / 1000


def main(names):
    sys.path.append(str(HERE.parent))
    from tests.tiny import save_model

    for i, name in enumerate(names):
        found = []
        for amount in (SIZES[name], 10 * SIZES[name]):
            with tempfile.TemporaryDirectory() as folder:
                save_model(Path(folder, "model"), max_position_embeddings=16_384)
                size = json.dumps(SMALL | {name: amount})
                found.append(json.loads(measure(__file__, "--trial", folder, size)[0]))
        row = {"size": f"{name}: {SIZES[name]:,} to {10 * SIZES[name]:,}"}
        for key in found[0]:
            usual, large = (own[key] for own in found)
            row[key] = f"{usual:.3g} to {large:.4g}: {large / usual:.1f}x"
        print_row(row, i == 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trial"]:
        print(json.dumps(trial(Path(sys.argv[2]), json.loads(sys.argv[3]))))
    else:
        main(sys.argv[1:] or list(SIZES))
