"""SFT in Etude and in TRL's SFTTrainer: same model, examples, order and optimiser.

python benchmarks/sft_speed.py
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from statistics import fmean

from common import HERE, MODEL, TUNED_ALLOCATOR, data_folder, measure, print_row

import etude
from etude.envs.calculator import calculate

BATCH, LR = 16, 2e-5


def gsm8k(folder):
    return data_folder() / "gsm8k/train.jsonl"


def calculator(folder):
    """Each task's prompt, carried on with the right call and the right answer."""
    chats = []
    for row in map(json.loads, (data_folder() / "calculator/tasks.jsonl").open()):
        a, b = re.findall(r"\d+", row["prompt"][-1]["content"])
        calls = (f"<calc>{x}{sign}{y}</calc>" for sign in "+-*/" for x, y in ((a, b), (b, a)))
        result = f"Result: {row['answer']}"
        call = next(call for call in calls if calculate(call) == result)
        said = [
            ("assistant", call),
            ("user", result),
            ("assistant", f"<answer>{row['answer']}</answer>"),
        ]
        chats.append({"messages": row["prompt"] + [{"role": r, "content": c} for r, c in said]})
    (folder / "chats.json").write_text(json.dumps(chats))
    return folder / "chats.json"


def compare(source, args, folder):
    (folder / "sft.toml").write_text(
        f"steps = {1 + args.steps}\nmodel.name = '{MODEL}'\nalgorithm.name = 'sft'\n"
        f"env.data = '{source(folder)}'\noptimizer.lr = {LR}\nrollout.tasks_per_step = {BATCH}\n"
    )
    _, _, our_peak = measure("-m", "etude", "train", folder / "sft.toml", "--out", folder / "run")
    run = etude.Run(folder / "run")
    chats = [episode["messages"] for row in run.metrics for episode in run.episodes(row["step"])]
    (folder / "order.json").write_text(json.dumps(chats))
    options = ["--batch", BATCH, "--lr", LR, "--micro-batch", args.trl_micro_batch]
    output, _, trl_peak = measure(
        HERE / "trl_sft_peer.py", MODEL, folder / "order.json", *options, **TUNED_ALLOCATOR
    )
    trl = json.loads(output.splitlines()[-1])
    ours, theirs = fmean(row["seconds"] for row in run.metrics[1:]), fmean(trl["seconds"][1:])
    losses = [(trl["losses"][i], run.metrics[i]["loss"]) for i in (0, -1)]
    return {
        "examples": source.__name__,
        "a second, TRL / Etude": f"{BATCH / theirs:.2f} / {BATCH / ours:.2f}",
        "speed-up": f"{theirs / ours:.1f}x",
        "first loss, TRL / Etude": "{:.4f} / {:.4f}".format(*losses[0]),
        "last loss, TRL / Etude": "{:.4f} / {:.4f}".format(*losses[1]),
        "peak GB, TRL / Etude": f"{trl_peak:.1f} / {our_peak:.1f}",
    }


def main():
    sources = {source.__name__: source for source in (gsm8k, calculator)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", help=f"from {', '.join(sources)}; default both")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not")
    parser.add_argument("--trl-micro-batch", type=int, default=2)
    args = parser.parse_args()
    for i, name in enumerate(args.sources or sources):
        with tempfile.TemporaryDirectory() as scratch:
            print_row(compare(sources[name], args, Path(scratch)), header=i == 0)


if __name__ == "__main__":
    main()
