"""DPO and reward-model training in Etude and in TRL: same model, pairs, order and optimiser.

python benchmarks/preference_speed.py test.jsonl.gz [dpo] [reward] [dpo-long] [reward-long]

The file is `harmless-base/test.jsonl.gz` of github.com/anthropics/hh-rlhf, or any other pairs. A
`long` case takes the pairs whose prompts have 256 tokens or more. Both reward models begin
with the same random head. The held-out pairs of both sides are scored by Etude.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean

from common import HERE, MODEL, TUNED_ALLOCATOR, measure, print_row
from transformers import AutoModelForSequenceClassification, AutoTokenizer, set_seed

import etude
from etude.core.intervals import interval, with_interval
from etude.data.preferences import SIDES, PairColumns
from etude.envs.workload import read_tasks

BATCH, LONG_PROMPT, MAX_TOKENS = 8, 256, 1024
LR = {"dpo": 5e-6, "reward": 5e-5}
STEPS = {"dpo": 10, "reward": 24, "dpo-long": 3, "reward-long": 7}
"""Each case's. The first is not timed."""


def pairs_in(file, shortest):
    """One pair for each prompt, shuffled. They are those whose replies are one message each."""
    tokenizer, pairs = AutoTokenizer.from_pretrained(MODEL), {}
    for task in read_tasks(file, PairColumns()):
        sides = [tokenizer.apply_chat_template(task.messages + task.answer[s]) for s in SIDES]
        prompt = len(tokenizer.apply_chat_template(task.messages)["input_ids"])
        fits = prompt >= shortest and all(len(side["input_ids"]) <= MAX_TOKENS for side in sides)
        if fits and all(len(task.answer[side]) == 1 for side in SIDES):
            asked = [m["content"].casefold().split() for m in task.messages if m["role"] == "user"]
            pairs[repr(asked)] = {"prompt": task.messages, **task.answer}
    return random.Random(0).sample(list(pairs.values()), len(pairs))


def with_random_head(folder):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=1, pad_token_id=tokenizer.pad_token_id
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def held_out(name, model, rows, folder):
    """Each pair's accuracy and loss."""
    policies = {"reference": {"name": MODEL}} if name == "dpo" else {}
    etude.evaluate(
        model={"name": model}, policies=policies, algorithm=name, data=rows, out=folder, quiet=True
    )
    run = etude.Run(folder)
    scores = [[t["info"]["score"] for t in e["turns"]] for e in run.episodes(0, evaluation=True)]
    return [float(chosen > rejected) for chosen, rejected in scores], run.evals[0]["loss"]


def compare(case, args, folder):
    name = case.removesuffix("-long")
    pairs = pairs_in(args.pairs, LONG_PROMPT if case != name else 0)
    steps = args.steps or STEPS[case]
    train, rest = pairs[: BATCH * steps], pairs[BATCH * steps :][: args.held_out]
    model = with_random_head(folder / "start") if name == "reward" else MODEL
    (folder / "pairs.json").write_text(json.dumps(train))
    (folder / "recipe.toml").write_text(
        f"steps = {steps}\nmodel.name = '{model}'\nalgorithm.name = '{name}'\n"
        f"env.data = 'pairs.json'\noptimizer.lr = {LR[name]}\nrollout.tasks_per_step = {BATCH}\n"
        "checkpoint.every = 0\n"
    )
    _, _, our_peak = measure(
        "-m", "etude", "train", folder / "recipe.toml", "--out", folder / "run"
    )
    run = etude.Run(folder / "run")
    episodes = [episode for row in run.metrics for episode in run.episodes(row["step"])]
    (folder / "order.json").write_text(json.dumps([train[e["task_id"]] for e in episodes]))
    options = ["--batch", BATCH, "--lr", LR[name], "--micro-batch", args.trl_micro_batch]
    peer = HERE / "trl_preference_peer.py"
    output, _, trl_peak = measure(
        peer, name, model, folder / "order.json", folder / "trl", *options, **TUNED_ALLOCATOR
    )
    ours = fmean(row["seconds"] for row in run.metrics[1:])
    theirs = fmean(json.loads(output.splitlines()[-1])["seconds"][1:])
    row = {
        "case": case,
        "pairs a second, TRL / Etude": f"{BATCH / theirs:.2f} / {BATCH / ours:.2f}",
        "speed-up": f"{theirs / ours:.2f}x",
        "peak GB, TRL / Etude": f"{trl_peak:.1f} / {our_peak:.1f}",
    }
    if not rest:
        return row
    (trl_right, trl_loss), (our_right, our_loss) = (
        held_out(name, folder / side, rest, folder / f"{side}-scored") for side in ("trl", "run")
    )
    gains = [a - b for a, b in zip(our_right, trl_right, strict=True)]
    return row | {
        "held-out loss, TRL / Etude": f"{trl_loss:.3f} / {our_loss:.3f}",
        "accuracy, TRL / Etude": f"{fmean(trl_right):.3f} / {fmean(our_right):.3f}",
        "difference": with_interval(fmean(gains), interval(gains, signed=True), "+.3f"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("cases", nargs="*", help=f"from {', '.join(STEPS)}; default all")
    parser.add_argument("--steps", type=int, help="in place of each case's own")
    parser.add_argument("--held-out", type=int, default=128, help="with 0, none are scored")
    parser.add_argument("--trl-micro-batch", type=int, default=1)
    args = parser.parse_args()
    for i, case in enumerate(args.cases or STEPS):
        with tempfile.TemporaryDirectory() as scratch:
            print_row(compare(case, args, Path(scratch)), header=i == 0)


if __name__ == "__main__":
    main()
