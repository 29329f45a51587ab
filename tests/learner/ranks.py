"""Run as `python -m tests.learner.ranks SIZE FOLDER`: real ranks on gloo, for test_sharded.py.

For each case in FOLDER/cases.json, they write their gradient, their scores and a checkpoint.
"""

import json
import os
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing

from etude.core.engines import Branch, Datum
from etude.core.errors import InputError
from etude.learner.config import LearnerConfig, ParallelDims
from etude.learner.local import LocalLearner
from etude.learner.mesh import Mesh, gather_objects
from etude.learner.packing import partition
from etude.learner.sharded import ShardedLearner
from etude.learner.shares import merge_outputs
from etude.learner.streamed import StreamedModel
from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.head import ValueHead
from etude.model.routing import ReplayRouter
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from etude.optim.torch_private import like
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


def mask_of(tokens):
    return zlib.compress(np.packbits(np.isin(range(264), tokens), bitorder="little"))


def as_sampled(data, route_shape):
    """With top-k's candidates, a format's masks, and routes that part within the opening."""
    rng = np.random.default_rng(1)

    def sampled(branch):
        routes = rng.random((len(branch.tokens), route_shape[0], 4)).argsort()[
            ..., : route_shape[1]
        ]
        routes[:5] = range(route_shape[1])
        candidates = [[branch.tokens[i], 260, 261] for i in branch.targets]
        masks = [mask_of([*kept, *range(i, 100)]) for i, kept in enumerate(candidates)]
        return replace(branch, routes=routes.astype(np.int16), candidates=candidates, masks=masks)

    return [Datum(list(map(sampled, datum.branches)), datum.inputs) for datum in data]


def loss(scores, inputs):
    total = (scores.logprobs * inputs["weights"]).mean() ** 2 - 0.1 * scores.entropy.sum()
    return total if scores.values is None else total + (scores.values - 1).square().sum()


def learner_of(case, mesh=None):
    config = ModelConfig(**{"device": DEVICE, "dtype": "float32", **case["model"]})
    source = Source(config.name)
    streamed = mesh and StreamedModel(source, config, 0, mesh)
    model = streamed.model if mesh else weights.load_model(source, config)
    if case.get("values"):
        model.value_head = ValueHead(model.head.weight.shape[1]).to(model.device)
    with torch.no_grad():  # these begin at 0, which would hide the gradient of what lies before
        for name, parameter in model.trainable().items():
            if ("lora_B" in name or "value_head" in name) and not source.adapter:
                noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
                parameter.copy_(0.1 * noise)
    learner = LearnerConfig(micro_batch_tokens=30, **case.get("learner", {}))
    # A large eps keeps AdamW from turning the rounding in a tiny gradient into a whole step.
    optimizer = OptimizerConfig(name=case.get("optimizer", "adamw"), eps=0.1, max_grad_norm=0.5)
    arguments = source, learner, optimizer, True
    learner = ShardedLearner(streamed, *arguments) if mesh else LocalLearner(model, *arguments)
    if "start" in case:
        learner.load(Path(case["start"]))
    return learner


def exercise(learner, case, folder, dims=None):
    """Two steps, and all that they show."""
    seen = {"gradients": [], "norms": [], "losses": [], "logprobs": [], "experts": []}
    step = learner._optimizer.step

    def run(method, data, *arguments):
        if case.get("sampled"):
            data = as_sampled(data, learner.model.route_shape)
        if dims is None:
            return method(data, *arguments)
        shares = partition(data, dims.dp_size)
        output = method([data[i] for i in shares[dims.dp_rank(dist.get_rank())]], *arguments)
        return merge_outputs(gather_objects(output), shares, dims)

    def watched(lr):
        gradients = {k: m.grad.to_dense().clone() for k, m in learner._optimizer.masters.items()}
        if dims:
            own = {
                k: like(learner._sharded[k], g).full_tensor().cpu() for k, g in gradients.items()
            }
            gradients = {k: g for of_rank in gather_objects(own) for k, g in of_rank.items()}
        seen["gradients"].append(gradients)
        return step(lr)

    def note_router(router, *_):
        seen["routers"].add(router.weight.dtype)

    learner._optimizer.step, seen["routers"] = watched, set()
    for module in learner.model.modules():
        if isinstance(module, ReplayRouter) and hasattr(module, "weight"):
            module.register_forward_hook(note_router, prepend=True)
    for data in (UNEVEN, LONE):
        seen["logprobs"] += map(torch.tensor, run(learner.forward, data, 0.7).logprobs)
        output = run(learner.forward_backward, data, 0.7, loss)
        seen["losses"].append(output.loss)
        seen["norms"].append(learner.step(0.05))
    if output.expert_tokens is not None:  # of the lone episode, which every layout packs alike
        seen["experts"] = output.expert_tokens.tolist()
    seen["reference"] = torch.tensor(run(learner.forward, LONE, 1.0, True).logprobs[0])
    seen["after"] = torch.tensor(run(learner.forward, LONE, 1.0).logprobs[0])
    seen["sent"] = {name: weight.clone() for name, weight in learner.weights()}
    seen["exported"] = {name: weight.clone() for name, weight in learner.exported_weights(True)}
    learner.save(folder / "saved")
    learner.export(folder / "exported", untied=True)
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
    meshes = {}
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        dims = ParallelDims(size, **case.get("layout", {}))
        if dims not in meshes:
            meshes[dims] = Mesh(dims, device, seconds=120)
        try:
            seen = exercise(learner_of(case, meshes[dims]), case, folder / name, dims)
        except InputError as error:
            seen = {"refused": str(error)}
        if rank == size - 1:
            torch.save(seen, folder / f"{name}.pt")
        dist.barrier()  # the next case may resume from this one
    dist.destroy_process_group()


if __name__ == "__main__":
    size, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # gloo spins where ranks outnumber cores, and less so with this
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    method = "spawn" if DEVICE == "cuda" else "fork"  # which imports torch only once
    torch.multiprocessing.start_processes(main, (size, folder), size, start_method=method)
