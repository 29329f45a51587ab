"""Does the real model learn? Trains a built-in recipe, as it ships, once for each seed.

python benchmarks/learning.py calculator
python benchmarks/learning.py qa
"""

import argparse
from pathlib import Path

from common import data_folder, measure

import etude


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=["calculator", "qa"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()

    data = [f"env.data={data_folder() / 'squad_xquad_en'}"] if args.recipe == "qa" else []
    lines = [
        "| seed | steps | unseen tasks | before | after | 95% interval, after |",
        "|---" * 6 + "|",
    ]
    for seed in args.seeds:
        out = args.out / f"{args.recipe}-{seed}"
        only_ends = ["eval.every=1000", "checkpoint.every=0"]
        measure(
            "-m", "etude", "train", args.recipe, f"seed={seed}", *data, *only_ends, "--out", out
        )
        before, *_, after = etude.Run(out).evals
        low, high = after["interval"]
        lines.append(
            f"| {seed} | {after['step']} | {after['tasks']} | {before['reward']:.3f} "
            f"| {after['reward']:.3f} | {low:.3f} to {high:.3f} |"
        )
    print("\n".join(lines))


if __name__ == "__main__":
    main()
