"""The ways for weights to reach samplers. Each has a driver's side and workers'."""

import itertools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from etude.cluster.group import WorkerGroup
from etude.cluster.handle import WorkerHandle, gather_results
from etude.cluster.learner_group import learner_of, write
from etude.cluster.rendezvous import Rendezvous
from etude.cluster.worker import RayWorker
from etude.core.errors import describe
from etude.engines.weight_sync import Shelf
from etude.sampler.engine import Engine
from etude.system.files import writing

SECONDS = 20.0
"""For one tensor, or for all to join."""
DEADLINE = timedelta(seconds=SECONDS)
"""Only with one does NCCL block, and raise in the caller."""


class WeightTransport(Protocol):
    def publish(
        self, samplers: Sequence[WorkerHandle], version: int
    ) -> dict[WorkerHandle, int | Exception]:
        """The bytes that each was sent, or its error. One that fails samples nothing meanwhile."""


@dataclass
class InPlace:
    """Each rank copies into the sampler beside it, or shares its storage if it is the only one."""

    workers: WorkerGroup
    policy: str

    def publish(
        self, samplers: Sequence[WorkerHandle], version: int
    ) -> dict[WorkerHandle, int | Exception]:
        ranks = self.workers.learners
        sent = self.workers.call({rank: rank.run(_copy, self.policy, version) for rank in ranks})
        return {
            handle: size for handle, size in zip(ranks, sent, strict=True) if handle in samplers
        }


@dataclass
class Broadcast:
    """The first rank sends each whole tensor to every sampler, over gloo or NCCL."""

    workers: WorkerGroup
    policy: str
    _joined: Sequence[WorkerHandle] = ()

    def publish(
        self, samplers: Sequence[WorkerHandle], version: int
    ) -> dict[WorkerHandle, int | Exception]:
        workers, meeting, first = self.workers, None, self.workers.learners[0]
        if samplers != self._joined:
            one_node = all(handle.about.get("node") == first.about["node"] for handle in samplers)
            (meeting,) = workers.call(
                {
                    first: first.run(
                        open_rendezvous, len(samplers) + 1, first.about["host"], one_node
                    )
                }
            )
        taking = {
            m: m.run(_take, self.policy, version, meeting, i) for i, m in enumerate(samplers, 1)
        }
        size = workers.call(
            {rank: rank.run(_give, self.policy, meeting) for rank in workers.learners}
        )[0]
        results = {handle: error or size for handle, error in gather_results(taking).items()}
        self._joined = () if any(isinstance(r, Exception) for r in results.values()) else samplers
        return results


@dataclass
class ThroughFiles:
    """A model's folder or an adapter's, which samplers load. It stays while one holds it."""

    workers: WorkerGroup
    policy: str
    root: Path
    for_vllm: bool
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _held: dict[WorkerHandle, Path] = field(default_factory=dict)

    def publish(
        self, samplers: Sequence[WorkerHandle], version: int
    ) -> dict[WorkerHandle, int | Exception]:
        folder = self.root / f"{self.policy}.{version}-{next(self._numbers)}"
        with writing(folder):
            calls = {
                m: m.run(write, self.policy, folder, "export", self.for_vllm)
                for m in self.workers.learners
            }
            self.workers.call(calls)
        results = gather_results(
            {handle: handle.run(_read, self.policy, version, folder) for handle in samplers}
        )
        self._held = {m: own for m, own in self._held.items() if not m.gone}
        self._held |= dict.fromkeys(samplers, folder)
        for old in set(self.root.glob(f"{self.policy}.*")) - set(self._held.values()):
            shutil.rmtree(old, ignore_errors=True)
        return {handle: error or folder_bytes(folder) for handle, error in results.items()}


@dataclass
class FromShelf:
    workers: WorkerGroup
    policy: str
    shelf: Shelf

    def publish(
        self, samplers: Sequence[WorkerHandle], version: int
    ) -> dict[WorkerHandle, int | Exception]:
        folder = self.shelf.folder
        assert folder
        results = gather_results({m: m.run(_read, self.policy, version, folder) for m in samplers})
        return {handle: error or folder_bytes(folder) for handle, error in results.items()}


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def open_rendezvous(worker: RayWorker, size: int, host: str, one_node: bool) -> Rendezvous:
    return Rendezvous.call(size, host, one_node)


def _copy(worker: RayWorker, policy: str, version: int) -> int:
    engines, sizes = worker.engines[policy], []

    def counted() -> Iterator[tuple[str, Tensor]]:
        for name, weight in learner_of(worker, policy).weights():
            sizes.append(weight.nbytes)
            yield name, weight

    engines.update_weights(version, None if engines.shares_weights else counted())
    return sum(sizes)


def _give(worker: RayWorker, policy: str, meeting: Rendezvous | None) -> int:
    """It goes through every tensor whatever happens, since the other ranks gather each with it."""
    learner, key = learner_of(worker, policy), ("group", policy)
    size, failed = 0, False
    for _, weight in learner.weights():
        try:
            if learner.is_rank0 and not failed:
                if meeting and not size:
                    worker.kept[key] = meeting.join_apart(0, weight.device, SECONDS)
                worker.kept[key].broadcast(weight.contiguous(), 0).wait(DEADLINE)
                size += weight.nbytes
        except RuntimeError:  # the samplers fail too, and say why
            failed = True
            worker.kept.pop(key, None)  # closing it frees the samplers that still wait
    return size


def _take(
    worker: RayWorker, policy: str, version: int, meeting: Rendezvous | None, rank: int
) -> None:
    engine, key = worker.engines[policy].sampler, ("group", policy)
    assert isinstance(engine, Engine)

    def received(group: Any) -> Iterator[tuple[str, Tensor]]:
        for name, like in engine.trainable.items():
            group.broadcast(
                weight := torch.empty_like(like, memory_format=torch.contiguous_format), 0
            ).wait(DEADLINE)
            yield name, weight

    try:
        if meeting:
            worker.kept[key] = meeting.join_apart(rank, engine.device, SECONDS)
        engine.update_weights(version, received(worker.kept[key]))
    except RuntimeError as error:
        worker.kept.pop(key, None)
        raise RuntimeError(describe(error)) from None


def _read(worker: RayWorker, policy: str, version: int, folder: Path) -> None:
    worker.engines[policy].update_weights(version, worker.files.pull(folder))
    if older := worker.kept.get(("folder", policy)):
        worker.files.drop(older)
    worker.kept["folder", policy] = folder
