"""A whole GRPO step in Etude and in TRL: same model, tasks and lengths, one after the other.

python benchmarks/speed.py                  # every workload, on an idle machine
python benchmarks/speed.py calculator --pairs 3
"""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from common import HERE, MODEL, TUNED_ALLOCATOR, data_folder, measure, print_row

import etude


@dataclass
class Workload:
    data: str
    env: str
    max_tokens: int
    turns: int = 1
    tasks: int = 4


WORKLOADS = {
    "calculator": Workload("calculator/tasks.jsonl", "TwoTurns", 24, turns=2),
    "xquad": Workload("squad_xquad_en/train.jsonl", "one_turn", 16),
    "gsm8k": Workload("gsm8k/train.jsonl", "one_turn", 128),
    "long": Workload("squad_xquad_en/train.jsonl", "EightTurns", 16, turns=8, tasks=1),
}
LAYER_FLOP, HEAD_FLOP = 2 * 106_168_320, 2 * 28_311_552
"""SmolLM2-135M's matmuls for one token, forward. A backward pass costs twice as much."""


def matmul_peak():
    """The best rate of any of a few shapes, through torch's default or oneDNN, in FLOP a second."""
    import torch

    from etude.optim.torch_private import onednn_linear, onednn_pack

    best = 0.0
    for m, k, n in [(1024, 576, 1536), (1024, 1536, 576), (2048, 2048, 2048)]:
        a, b, out = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
        packed = onednn_pack(b.T.contiguous())
        ways = [partial(torch.mm, a, b, out=out), partial(onednn_linear, a, packed, None)]
        for multiply in 15 * ways:
            started = time.perf_counter()
            multiply()
            best = max(best, 2 * m * k * n / (time.perf_counter() - started))
    return best


def distinct_flop(episodes):
    """The matmuls that one forward pass over a step's distinct tokens needs."""
    fed, read = set(), set()
    for episode in episodes:
        for turn in episode["turns"]:
            tokens = episode["branches"][turn["branch"]]
            fed.update(tuple(tokens[:end]) for end in range(1, turn["end"]))
            read.update(tuple(tokens[:end]) for end in range(turn["start"], turn["end"]))
    return len(fed) * LAYER_FLOP + len(read) * HEAD_FLOP


def write_recipe(workload, steps, seed, folder):
    recipe = folder / "recipe.toml"
    recipe.write_text(
        f"steps = {steps}\nseed = {seed}\nmodel.name = '{MODEL}'\noptimizer.lr = 1e-6\n"
        f"env.name = '{HERE / 'random_rewards.py'}:{workload.env}'\n"
        f"env.data = '{data_folder() / workload.data}'\n"
        f"[rollout]\ntasks_per_step = {workload.tasks}\ngroup_size = 8\n"
        f"max_tokens = {workload.max_tokens}\nmax_turns = {workload.turns}\n"
    )
    return recipe


def run_etude(workload, steps, seed, folder):
    recipe = write_recipe(workload, steps, seed, folder)
    _, _, peak = measure("-m", "etude", "train", recipe, "--out", folder / "run")
    return etude.Run(folder / "run"), peak


def run_trl(workload, run, folder, args):
    """On the prompts that Etude's run drew, step for step."""
    prompts = []
    for row in run.metrics:
        for episode in run.episodes(row["step"])[::8]:
            prompts.append({"prompt": episode["messages"][: 1 - 2 * len(episode["turns"])]})
    (folder / "prompts.json").write_text(json.dumps(prompts))
    options = ["--max-tokens", workload.max_tokens, "--micro-batch", args.trl_micro_batch]
    options += ["--turns", workload.turns, "--tasks", workload.tasks]
    allocator = {} if args.trl_stock_allocator else TUNED_ALLOCATOR
    output, _, peak = measure(
        HERE / "trl_peer.py", MODEL, folder / "prompts.json", *options, **allocator
    )
    return json.loads(output.splitlines()[-1]), peak


def compare(name, seed, peak_rate, args):
    workload, warm = WORKLOADS[name], args.warm_up
    with tempfile.TemporaryDirectory() as scratch:
        run, our_peak = run_etude(workload, warm + args.steps, seed, Path(scratch))
        trl, trl_peak = run_trl(workload, run, Path(scratch), args)
        timed = run.metrics[warm:]
        flop = fmean(distinct_flop(run.episodes(row["step"])) for row in timed)

    def ours(key):
        return fmean(row[key] for row in timed)

    theirs, learning = fmean(trl["seconds"][warm:]), ours("seconds") - ours("learner_wait")
    their_tokens = fmean(trl["reply_tokens"][warm:])
    step_share = (
        4 * flop / ours("seconds") / peak_rate
    )  # the sampler's pass, and the learner's three
    learner_share = 3 * flop / learning / peak_rate
    return {
        "workload": name,
        "TRL s": f"{theirs:.1f}",
        "Etude s": f"{ours('seconds'):.1f}",
        "speed-up": f"{theirs / ours('seconds'):.1f}x",
        "reply tokens, TRL / Etude": f"{their_tokens:.1f} / {ours('reply_tokens'):.1f}",
        "tokens, flat / tree": f"{ours('tokens_flat'):,.0f} / {ours('tokens_computed'):,.0f}",
        "peak GB, TRL / Etude": f"{trl_peak:.1f} / {our_peak:.1f}",
        "share of peak, step / learner": f"{step_share:.0%} / {learner_share:.0%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"from {', '.join(WORKLOADS)}; default all")
    parser.add_argument("--pairs", type=int, default=1, help="runs a side, each with its own seed")
    parser.add_argument("--warm-up", type=int, default=1, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--trl-micro-batch", type=int, default=2)
    parser.add_argument("--trl-stock-allocator", action="store_true")
    args = parser.parse_args()

    peak_rate = matmul_peak()
    print(f"fp32 matmul peak: {peak_rate / 1e9:.0f} GFLOP/s\n")
    runs = [(name, seed) for name in args.workloads or WORKLOADS for seed in range(args.pairs)]
    for i, (name, seed) in enumerate(runs):
        print_row(compare(name, seed, peak_rate, args), header=i == 0)


if __name__ == "__main__":
    main()
