"""How weights reach a cluster's samplers. Classes run in the driver, and functions on workers."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from etude.cluster.group import WorkerGroup
from etude.cluster.handle import WorkerHandle, gather_results
from etude.cluster.learner_group import learner_of
from etude.cluster.rendezvous import Rendezvous
from etude.cluster.worker import RayWorker
from etude.core.errors import describe
from etude.engines.weight_sync import (
    WeightSource,
    folder_bytes,
    stream_in_place,
    warn_of_files,
    weights_of,
)
from etude.sampler.buckets import Bucket, pack_buckets
from etude.sampler.vllm import transfer
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.transfer import TransferUnavailable

SECONDS = 20.0
"""The time allowed for one bucket to travel, or for all to join."""
GLOO_BUCKET_BYTES = 4 << 20
"""Small enough to stay in the processor's cache while it is joined, sent and unpacked."""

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
    for_vllm: bool

    def publish(self, samplers: Sequence[WorkerHandle], version: int) -> Results:
        ranks, arguments = self.workers.learners, (self.policy, version, self.for_vllm)
        sizes = self.workers.call({rank: rank.run(_copy, *arguments) for rank in ranks})
        return {rank: size for rank, size in zip(ranks, sizes, strict=True) if rank in samplers}


@dataclass
class BroadcastTransport:
    """The first rank sends buckets of whole tensors to every sampler, over gloo or NCCL."""

    workers: WorkerGroup
    policy: str
    for_vllm: bool
    _joined: Sequence[WorkerHandle] = ()

    def publish(self, samplers: Sequence[WorkerHandle], version: int) -> Results:
        results: Results = {}
        if self.for_vllm:  # a server takes longer to start than a broadcast may wait
            errors = gather_results({each: each.run(_prepare, self.policy) for each in samplers})
            results = {sampler: error for sampler, error in errors.items() if error}
        ready = [sampler for sampler in samplers if sampler not in results]
        return results | self._broadcast(ready, version) if ready else results

    def _broadcast(self, samplers: Sequence[WorkerHandle], version: int) -> Results:
        ranks = self.workers.learners
        meeting = None
        if samplers != self._joined:
            meeting = self.workers.open_rendezvous([ranks[0], *samplers])
        receiving = {
            sampler: sampler.run(_receive, self.policy, self.for_vllm, version, meeting, rank)
            for rank, sampler in enumerate(samplers, 1)
        }
        arguments = self.policy, self.for_vllm, meeting
        size = self.workers.call({rank: rank.run(_send, *arguments) for rank in ranks})[0]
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


@dataclass
class StreamOrFiles:
    """Streams to vLLM servers, until one cannot take that. From then on all get files."""

    stream: WeightTransport | None
    files: FileTransport

    def publish(self, samplers: Sequence[WorkerHandle], version: int) -> Results:
        if self.stream:
            try:
                results = self.stream.publish(samplers, version)
                for result in results.values():
                    if isinstance(result, TransferUnavailable):
                        raise result
                return results
            except TransferUnavailable as error:
                self.stream = None
                warn_of_files(error)
        return self.files.publish(samplers, version)


def _deadline(for_vllm: bool) -> timedelta:
    """Only with a deadline does NCCL block, and raise in the caller.

    It outlasts a vLLM server's own, so that one which is slow fails alone.
    """
    return timedelta(seconds=SECONDS + (transfer.SECONDS if for_vllm else 0))


def _copy(worker: RayWorker, policy: str, version: int, for_vllm: bool) -> int:
    return stream_in_place(worker.engines[policy], version, for_vllm)


def _prepare(worker: RayWorker, policy: str) -> None:
    sampler = worker.engines[policy].sampler
    assert isinstance(sampler, VllmSampler)
    sampler.prepare_transfer()


def _send(worker: RayWorker, policy: str, for_vllm: bool, meeting: Rendezvous | None) -> int:
    """Goes through every tensor whatever happens, since the other ranks gather each with it.

    A bucket goes as its two lengths, its contents in JSON, and its data. Lengths of 0 end it all.
    """
    weights = weights_of(worker.engines[policy], for_vllm)
    groups, size, deadline = worker.process_groups, 0, _deadline(for_vllm)

    def broadcast(device: torch.device, *tensors: Tensor) -> bool:
        try:
            if meeting and not size:
                groups[policy] = meeting.new_group(0, device, deadline.total_seconds())
            for tensor in tensors:
                groups[policy].broadcast(tensor.to(device), 0).wait(deadline)
        except RuntimeError:  # the samplers fail too, and say why
            groups.pop(policy, None)  # closing it frees the samplers that still wait
            return False
        return True

    learner = learner_of(worker, policy)
    if learner.is_rank0:
        over_gloo = learner.model.backend.device.type != "cuda"
        for bucket in pack_buckets(weights, GLOO_BUCKET_BYTES if over_gloo else None):
            contents, data = bytearray(json.dumps(bucket.contents).encode()), bucket.joined()
            text = torch.frombuffer(contents, dtype=torch.uint8)
            if not broadcast(data.device, torch.tensor([len(text), len(data)]), text, data):
                break
            size += len(data)
        else:
            broadcast(data.device, torch.tensor([0, 0]))
    for _ in weights:
        pass
    return size


def _receive(
    worker: RayWorker,
    policy: str,
    for_vllm: bool,
    version: int,
    meeting: Rendezvous | None,
    rank: int,
) -> None:
    sampler, deadline = worker.engines[policy].sampler, _deadline(for_vllm)
    assert sampler

    def receive(length: int, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(length, dtype=dtype, device=sampler.device)
        worker.process_groups[policy].broadcast(tensor, 0).wait(deadline)
        return tensor

    def received() -> Iterator[tuple[str, Tensor]]:
        while any(lengths := receive(2, torch.int64).tolist()):
            text, data = (receive(length, torch.uint8) for length in lengths)
            yield from Bucket(json.loads(text.cpu().numpy().tobytes()), [data]).unpack()

    try:
        if meeting:
            seconds = deadline.total_seconds()
            worker.process_groups[policy] = meeting.new_group(rank, sampler.device, seconds)
        sampler.update_weights(version, received())
    except RuntimeError as error:
        worker.process_groups.pop(policy, None)
        raise RuntimeError(describe(error)) from None


def _load(worker: RayWorker, policy: str, version: int, folder: Path) -> None:
    worker.engines[policy].update_weights(version, worker.files.pull(folder))
    previous = worker.weight_folders.get(policy)
    if previous and previous != folder:
        worker.files.drop(previous)
    worker.weight_folders[policy] = folder
