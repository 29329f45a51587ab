"""Run as `python -m tests.learner.ranks RANK SIZE FOLDER`: real ranks on gloo, for test_sharded.py.

For each case in FOLDER/cases.json, they write their gradient, their scores and a checkpoint.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from etude.core.engines import Branch, Datum
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.learner.mesh import Mesh, ParallelDims
from etude.learner.packing import partition
from etude.learner.sharded import ShardedLearner
from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.head import ValueHead
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from tests.tiny import DEVICE

RNG = np.random.default_rng(0)
OPENING = RNG.integers(0, 256, 9).tolist()


def episode(*lengths):
    branches = []
    for length in lengths:
        tokens = OPENING + RNG.integers(0, 256, length).tolist()
        branches.append(Branch(tokens, range(len(tokens) - min(length, 5), len(tokens))))
    size = sum(len(branch.targets) for branch in branches)
    return Datum(branches, {"weights": RNG.normal(size=size).astype(np.float32)})


UNEVEN = [episode(2), episode(41), episode(3, 7), episode(12), episode(1), episode(20)]
LONE = [episode(4)]
"""One rank has no episode, and under context parallelism, one has no target."""


def loss(scores, inputs):
    total = (scores.logprobs * inputs["weights"]).mean() ** 2 - 0.1 * scores.entropy.sum()
    return total if scores.values is None else total + (scores.values - 1).square().sum()


def learner_of(case, mesh=None):
    config = ModelConfig(**{"device": DEVICE, "dtype": "float32", **case["model"]})
    model = weights.load_model(Source(config.name), config, to_shard=bool(mesh))
    if case.get("values"):
        model.value_head = ValueHead(model.head.weight.shape[1]).to(model.device)
    with torch.no_grad():  # these begin at 0, which would hide the gradient of what lies before
        for name, parameter in model.trainable().items():
            if "lora_B" in name or "value_head" in name:
                noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
                parameter.copy_(0.1 * noise)
    learner = LearnerConfig(micro_batch_tokens=30, **case.get("learner", {}))
    # A large eps keeps AdamW from turning the rounding in a tiny gradient into a whole step.
    optimizer = OptimizerConfig(name=case.get("optimizer", "adamw"), eps=0.1, max_grad_norm=0.5)
    arguments = model, Source(config.name), learner, optimizer, True
    return ShardedLearner(*arguments, mesh) if mesh else LocalLearner(*arguments)


def exercise(learner, share, folder):
    """Two steps, and all that they show."""
    seen, step = {"gradients": [], "norms": []}, learner._optimizer.step

    def watched(lr):
        masters, whole = learner._optimizer.masters, learner._local.shards.gather
        seen["gradients"].append(
            {k: whole(k, m.grad.to_dense()).clone() for k, m in masters.items()}
        )
        return step(lr)

    learner._optimizer.step = watched
    for data in (UNEVEN, LONE):
        learner.forward(share(data), 0.7)
        learner.forward_backward(share(data), 0.7, loss)
        seen["norms"].append(learner.step(0.05))
    seen["reference"] = torch.tensor(learner.forward(LONE, 1.0, reference=True).logprobs[0])
    seen["after"] = torch.tensor(learner.forward(LONE, 1.0).logprobs[0])
    seen["sent"] = {name: weight.clone() for name, weight in learner.weights()}
    learner.save(folder)
    return seen


def main(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    device = torch.device(DEVICE, rank) if DEVICE == "cuda" else torch.device(DEVICE)
    if DEVICE == "cuda":
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", store=store, rank=rank, world_size=size
    )
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        dims = ParallelDims(size, **case.get("layout", {}))
        learner = learner_of(case, Mesh(dims, device))
        if "start" in case:
            learner.load(Path(case["start"]))

        def share(data, dims=dims):
            return [data[i] for i in partition(data, dims.dp_size)[dims.dp_rank(rank)]]

        seen = exercise(learner, share, folder / name)
        if rank == 0:
            torch.save(seen, folder / f"{name}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
