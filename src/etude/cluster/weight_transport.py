"""How weights reach a cluster's samplers. Classes run in the driver, and functions on workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from etude.cluster.group import WorkerGroup
from etude.cluster.handle import WorkerHandle, gather_results
from etude.cluster.learner_group import learner_of
from etude.cluster.rendezvous import Rendezvous
from etude.cluster.worker import RayWorker
from etude.core.errors import describe
from etude.engines.weight_sync import WeightSource, folder_bytes
from etude.sampler.engine import Engine

SECONDS = 20.0
"""The time allowed for one tensor, or for all to join."""
DEADLINE = timedelta(seconds=SECONDS)
"""Only with a deadline does NCCL block, and raise in the caller."""

Results = dict[WorkerHandle, int | Exception]
"""The bytes that each sampler was sent, or its error."""


class WeightTransport(Protocol):
    def publish(self, samplers: Sequence[WorkerHandle], version: int) -> Results:
        """Send the current weights. A sampler that fails samples nothing until it has them."""


@dataclass
class InPlaceTransport:
    """Each rank copies into the sampler beside it, or shares its storage if it is the only one."""

    workers: WorkerGroup
    policy: str

    def publish(self, samplers: Sequence[WorkerHandle], version: int) -> Results:
        ranks = self.workers.learners
        sizes = self.workers.call({rank: rank.run(_copy, self.policy, version) for rank in ranks})
        return {rank: size for rank, size in zip(ranks, sizes, strict=True) if rank in samplers}


@dataclass
class BroadcastTransport:
    """The first rank sends each whole tensor to every sampler, over gloo or NCCL."""

    workers: WorkerGroup
    policy: str
    _joined: Sequence[WorkerHandle] = ()

    def publish(self, samplers: Sequence[WorkerHandle], version: int) -> Results:
        ranks = self.workers.learners
        meeting = None
        if samplers != self._joined:
            meeting = self.workers.open_rendezvous([ranks[0], *samplers])
        receiving = {
            sampler: sampler.run(_receive, self.policy, version, meeting, rank)
            for rank, sampler in enumerate(samplers, 1)
        }
        size = self.workers.call({rank: rank.run(_send, self.policy, meeting) for rank in ranks})[0]
        errors = gather_results(receiving)
        self._joined = () if any(errors.values()) else samplers
        return {sampler: error or size for sampler, error in errors.items()}


@dataclass
class FileTransport:
    """Samplers load a folder, which stays on disk while any of them holds its weights."""

    policy: str
    source: WeightSource
    _held: dict[WorkerHandle, Path] = field(default_factory=dict)

    def publish(self, samplers: Sequence[WorkerHandle], version: int) -> Results:
        folder = self.source.folder()
        errors = gather_results(
            {sampler: sampler.run(_load, self.policy, version, folder) for sampler in samplers}
        )
        self._held = {sampler: path for sampler, path in self._held.items() if not sampler.gone}
        self._held |= dict.fromkeys(samplers, folder)
        self.source.prune(self._held.values())
        return {sampler: error or folder_bytes(folder) for sampler, error in errors.items()}


def _copy(worker: RayWorker, policy: str, version: int) -> int:
    engines = worker.engines[policy]
    sizes = []

    def counted() -> Iterator[tuple[str, Tensor]]:
        for name, weight in learner_of(worker, policy).weights():
            sizes.append(weight.nbytes)
            yield name, weight

    engines.update_weights(version, None if engines.shares_weights else counted())
    return sum(sizes)


def _send(worker: RayWorker, policy: str, meeting: Rendezvous | None) -> int:
    """Goes through every tensor whatever happens, since the other ranks gather each with it."""
    learner = learner_of(worker, policy)
    size = 0
    failed = False
    for _, weight in learner.weights():
        if failed or not learner.is_rank0:
            continue
        try:
            if meeting and not size:
                worker.process_groups[policy] = meeting.new_group(0, weight.device, SECONDS)
            worker.process_groups[policy].broadcast(weight.contiguous(), 0).wait(DEADLINE)
            size += weight.nbytes
        except RuntimeError:  # the samplers fail too, and say why
            failed = True
            worker.process_groups.pop(policy, None)  # closing it frees the samplers that still wait
    return size


def _receive(
    worker: RayWorker, policy: str, version: int, meeting: Rendezvous | None, rank: int
) -> None:
    engine = worker.engines[policy].sampler
    assert isinstance(engine, Engine)

    def received(group: Any) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in engine.trainable.items():
            weight = torch.empty_like(parameter, memory_format=torch.contiguous_format)
            group.broadcast(weight, 0).wait(DEADLINE)
            yield name, weight

    try:
        if meeting:
            worker.process_groups[policy] = meeting.new_group(rank, engine.device, SECONDS)
        engine.update_weights(version, received(worker.process_groups[policy]))
    except RuntimeError as error:
        worker.process_groups.pop(policy, None)
        raise RuntimeError(describe(error)) from None


def _load(worker: RayWorker, policy: str, version: int, folder: Path) -> None:
    worker.engines[policy].update_weights(version, worker.files.pull(folder))
    previous = worker.weight_folders.get(policy)
    if previous and previous != folder:
        worker.files.drop(previous)
    worker.weight_folders[policy] = folder
