"""Etude's side of the GPU benchmark. `gpu_check.py` runs it; each part also runs alone.

python benchmarks/gpu_etude.py prepare FOLDER [--shape 8B]     # saves a model, and compiles for it
python benchmarks/gpu_etude.py engines FOLDER [--lora-rank 32] [--profile]
python benchmarks/gpu_etude.py steps FOLDER [--lora-rank 32]
python benchmarks/gpu_etude.py learning FOLDER [--model NAME]
"""

import argparse
import gc
import json
import logging
import os
import random
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import gpu_workloads as work
import numpy as np
import torch
from common import HERE, MODEL
from gpu_workloads import DEVICE, GROUP, TASKS, WORKLOADS, result
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM

import etude
from etude.core.engines import Branch, Datum, Request, SamplingParams
from etude.core.tree import TokenTree
from etude.engines.memory import share_memory
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.training.checkpointing import Checkpointing

sys.path.append(str(HERE.parent))  # for the tests' tiny models

CONTEXT, STEPS = 3072, 3
BATCH = TASKS * GROUP
PEAKS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "H100 PCIe": 756e12, "A100": 312e12}
"""Dense bfloat16, from the data sheets. Another card's is taken as its best matmul."""


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def card():
    """Its name, and its peak in FLOP a second."""
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "no GPU"
    size = 8192 if DEVICE == "cuda" else 64
    x, best = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE), 0
    for _ in range(10):
        started = clock()
        x @ x
        best = max(best, 2 * size**3 / (clock() - started))
    return name, next((peak for key, peak in PEAKS.items() if key in name), best)


def start(args):
    source, started = Source(str(args.folder)), clock()
    config = ModelConfig(
        name=source.name, device=DEVICE, dtype="bfloat16", lora_rank=args.lora_rank
    )
    model = weights.load_model(source, config)
    if model.device.type != DEVICE:
        sys.exit(f"The model is not on {DEVICE}.")
    engine = Engine(model, SamplerConfig(max_batch=BATCH), CONTEXT, str)
    learner = LocalLearner(model, source, LearnerConfig(), OptimizerConfig())
    share_memory([learner], {engine: True})
    result(kernels=model.backend.kernels | engine.runner.kernels)
    result(**{f"start-up seconds/{args.part}": clock() - started})
    return engine, learner


def prepare(args):
    if not args.folder.exists():
        work.save_model(args.shape, args.folder)
    start(args)


def engines(args):
    name, peak = card()
    result(card=name, peak=peak)
    engine, learner = start(args)
    trials = []
    for name, workload in WORKLOADS.items():
        episodes = []
        engine.update_weights(0)
        with profiled(args):
            rate = work.time_sampling(workload, partial(generate, engine, episodes))
        engine.sleep()
        data, sampled = as_batch(episodes[-BATCH * workload.turns :])
        for _ in range(2):  # the first is not timed
            with profiled(args):
                started = clock()
                found = learner.forward_backward(data, 1.0, lambda s, _: -s.logprobs.mean() / BATCH)
                learner.step(0.0)
                seconds = clock() - started
        flop = distinct_flop(learner.model, data, 4 if args.lora_rank else 6)
        gap = float(np.abs(np.concatenate(found.logprobs) - np.concatenate(sampled)).mean())
        figures = {"sampling": rate, "share of peak": flop / seconds / peak, "gap": gap}
        result(**{f"{name}/{key}": value for key, value in figures.items()})
        trials += list(zip(data, sampled, found.logprobs, strict=True))[::GROUP]
    result(**rounding(args.folder, *zip(*trials, strict=True)))


@torch.inference_mode()
def rounding(folder, data, sampled, learned):
    """How far each engine's log-probs are from float32's, beside transformers' own in bfloat16."""
    net = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)

    def logprobs(datum):
        tokens = torch.tensor(datum.branches[0].tokens, device=DEVICE)
        targets = torch.tensor(datum.branches[0].targets, device=DEVICE)
        logits = net(tokens[None], logits_to_keep=targets - 1, use_cache=False).logits[0].float()
        return logits.log_softmax(-1).gather(1, tokens[targets, None])[:, 0].cpu().numpy()

    found = {"sampler": sampled, "learner": learned, "transformers": list(map(logprobs, data))}
    net.float()
    exact = np.concatenate(list(map(logprobs, data)))
    errors = {name: np.abs(np.concatenate(own) - exact).mean() for name, own in found.items()}
    return {f"rounding/{name}": float(error) for name, error in errors.items()}


def generate(engine, episodes, contexts, length):
    futures = engine.submit([Request(c, SamplingParams(length), random.random()) for c in contexts])
    while engine.step():
        pass
    samples = [future.result(0) for future in futures]
    episodes += zip(contexts, samples, strict=True)
    return [sample.tokens for sample in samples]


def as_batch(turns):
    """The episodes for the learner, and the sampler's log-probs of their targets."""
    data, logprobs = [], []
    for own in (turns[i::BATCH] for i in range(BATCH)):
        targets = [len(context) + i for context, s in own for i in range(len(s.tokens))]
        data.append(Datum([Branch(own[-1][0] + own[-1][1].tokens, targets)]))
        logprobs.append(np.concatenate([sample.logprobs for _, sample in own]))
    return data, logprobs


def distinct_flop(model, data, per_weight):
    """Of the linear layers, once for each distinct token. Attention's own work does not count."""
    branches = [datum.branches[0] for datum in data]
    tree = TokenTree.of([branch.tokens[:-1] for branch in branches])
    read = {path[i - 1] for path, b in zip(tree.paths, branches, strict=True) for i in b.targets}
    layers = sum(p.numel() for layer in model.layers for p in layer.parameters() if p.ndim > 1)
    return per_weight * (len(tree) * layers + len(read) * model.head.weight.numel())


def profiled(args):
    def show(profile):
        print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=20))

    return torch.profiler.profile(on_trace_ready=show) if args.profile else nullcontext()


def steps(args):
    for name, workload in WORKLOADS.items():

        class Noise(etude.Env):
            left = workload.turns

            def step(self, action):
                self.left -= 1
                if self.left:
                    return etude.Step(work.observation())
                return etude.Step(reward=random.random(), done=True)

        rollout = {"tasks_per_step": TASKS, "group_size": GROUP, "max_context": CONTEXT}
        rollout |= {"max_tokens": workload.reply, "max_turns": workload.turns}
        # A checkpoint is no part of a step.
        with tempfile.TemporaryDirectory() as out, patch.object(Checkpointing, "_save"):
            run = etude.train(
                model={"name": args.folder, "lora_rank": args.lora_rank, "dtype": "bfloat16"},
                env=Noise,
                data=work.rows(workload, STEPS),
                steps=STEPS,
                rollout=rollout,
                sampler={"max_batch": BATCH},
                eval={"every": 0},
                optimizer={"lr": 1e-6},
                out=out,
            )
            timed = run.metrics[1:]
        figures = {"step": "seconds", "sampling in a step": "learner_wait"}
        result(**{f"{name}/{k}": fmean(row[key] for row in timed) for k, key in figures.items()})
        gc.collect()
    if DEVICE == "cuda":
        result(**{"peak GB": torch.cuda.max_memory_allocated() / 1e9})


def learning(args):
    """GSM8K with a real model if both are on this machine, and otherwise a toy that must learn."""
    from tests.tiny import save_model
    from tests.training.toys import TASKS as TOY_TASKS
    from tests.training.toys import lower_case

    data = Path(os.environ.get("ETUDE_DATA", "no-data"), "gsm8k")
    has_model = Path(args.model).is_dir() or try_to_load_from_cache(args.model, "config.json")
    with tempfile.TemporaryDirectory() as out:
        if has_model and data.is_dir() and DEVICE == "cuda":
            what = f"{args.model} on GSM8K"
            settings = {"recipe": "gsm8k", "model": args.model, "data": data, "steps": 20}
            settings |= {"rollout": {"tasks_per_step": 16}, "eval": {"every": 0}}
        else:
            what = "a tiny random model that is paid for lower-case letters"
            tiny = save_model(Path(out, "model"), "qwen3", initializer_range=0.05)
            settings = {"model": tiny, "env": lower_case, "data": TOY_TASKS}
            settings |= {"steps": 40 if DEVICE == "cuda" else 1, "optimizer": {"lr": 1e-2}}
            settings["rollout"] = {"max_tokens": 6, "tasks_per_step": TASKS, "group_size": GROUP}
        run = etude.train(**settings, sampler={"max_batch": BATCH}, out=Path(out, "run"))
        rewards = [row["reward"] for row in run.metrics]
        gaps = [row["logprob_gap"] for row in run.metrics if row["logprob_gap"] is not None]
        kernels = json.loads((run.path / "run.json").read_text())["policies"]["default"]["kernels"]
    result(
        learning=f"{what}, {len(rewards)} steps. The reward of the first five was "
        f"{fmean(rewards[:5]):.3f}, and of the last five {fmean(rewards[-5:]):.3f}. The mean "
        f"log-prob gap was {fmean(gaps or [np.nan]):.4f}. Paths: {', '.join(kernels.values())}."
    )
    if "GSM8K" not in what and DEVICE == "cuda" and fmean(rewards[-5:]) < fmean(rewards[:5]) + 0.25:
        sys.exit("The toy did not learn.")


def main():
    parts = {part.__name__: part for part in (prepare, engines, steps, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=work.SHAPES | work.HYBRID_SHAPES, default="1.7B")
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    logging.basicConfig()
    logging.getLogger("etude.model.cuda.checks").setLevel(logging.DEBUG)  # a fallback's traceback
    if DEVICE == "cpu":
        from tests.gpu.emulation import cuda_on_cpu
    with cuda_on_cpu() if DEVICE == "cpu" else nullcontext():
        parts[args.part](args)


if __name__ == "__main__":
    main()
