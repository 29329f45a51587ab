"""How long Etude and TRL take to learn the calculator, on the same tasks in the same order.

python benchmarks/time_to_target.py [--target 0.8]

The target is for the training reward over three steps. Only the steps' own time counts.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

from common import HERE, MODEL, TUNED_ALLOCATOR, measure, print_row

import etude
from etude.envs.calculator import Calculator

STEPS, LR = 30, 2e-5


def in_etude(folder):
    keys = [f"steps={STEPS}", f"optimizer.lr={LR}", "eval.every=0", "checkpoint.every=0"]
    keys += ["optimizer.schedule=constant", "optimizer.final_lr_ratio=0"]
    measure("-m", "etude", "train", "calculator", *keys, "--out", folder / "run")
    return etude.Run(folder / "run")


def in_trl(run, folder, target):
    answers = {task["id"]: task["answer"] for task in Calculator().tasks("train")}
    rows = [
        {"prompt": e["messages"][: 1 - 2 * len(e["turns"])], "answer": answers[e["task_id"]]}
        for step in range(1, STEPS + 1)
        for e in run.episodes(step)[::8]
    ]
    (file := folder / "prompts.json").write_text(json.dumps(rows))
    options = ["--max-tokens=24", "--turns=2", "--micro-batch=2", f"--lr={LR}"]
    options.append(f"--target={target}")
    output = measure(HERE / "trl_peer.py", MODEL, file, *options, **TUNED_ALLOCATOR)[0]
    report = json.loads(output.splitlines()[-1])
    return report["rewards"], report["seconds"]


def show(system, rewards, seconds, target):
    ends = range(3, len(rewards) + 1)
    step = next((end for end in ends if fmean(rewards[end - 3 : end]) >= target), None)
    row = {"system": system, "steps": step or "not reached", "seconds": round(sum(seconds[:step]))}
    print_row(row | {"rewards": " ".join(f"{r:.2f}" for r in rewards)}, system == "Etude")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, default=0.8)
    target = parser.parse_args().target
    with tempfile.TemporaryDirectory() as scratch:
        run = in_etude(Path(scratch))
        show("Etude", *([row[key] for row in run.metrics] for key in ("reward", "seconds")), target)
        show("TRL", *in_trl(run, Path(scratch), target), target)
