"""Weight sync through files, for a sampler that cannot read the learner's memory.

A `WeightSource` gives a policy's current weights as a folder: a learner exports them, and an
opponent's are a snapshot that is already on disk. `FileSyncedSampler` loads that folder in this
process, and `cluster.weight_transport.FileTransport` on Ray workers.
"""

import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from etude.core.engines import Learner
from etude.engines.spec import Engines
from etude.system.files import writing


class WeightSource(Protocol):
    @property
    def changes(self) -> int:
        """How often the weights have changed since the policy was loaded."""

    def folder(self) -> Path:
        """The current weights, as a model's or an adapter's folder."""

    def prune(self, in_use: Collection[Path]) -> None:
        """Delete the other folders that `folder` wrote."""


@dataclass
class LearnerSource:
    learner: Learner
    scratch: Path
    policy: str
    for_vllm: bool
    _written: set[Path] = field(default_factory=set)

    @property
    def changes(self) -> int:
        return self.learner.changes

    def folder(self) -> Path:
        folder = self.scratch / f"{self.policy}.{self.changes}"
        if folder not in self._written:
            with writing(folder):
                self.learner.export(folder, untied=self.for_vllm)
            self._written.add(folder)
        return folder

    def prune(self, in_use: Collection[Path]) -> None:
        for folder in self._written.difference(in_use):
            shutil.rmtree(folder, ignore_errors=True)
            self._written.remove(folder)


class SnapshotSource:
    """Saved weights of a policy's past self. The sampler takes them at its next update."""

    def __init__(self) -> None:
        self.changes = 0
        self.step = 0
        """The step at which they were saved."""
        self._folder = Path()

    def select(self, folder: Path, step: int) -> None:
        if folder.absolute() != self._folder:
            self.changes += 1
        self._folder = folder.absolute()
        self.step = step

    def folder(self) -> Path:
        return self._folder

    def prune(self, in_use: Collection[Path]) -> None:
        """Snapshots belong to the run folder."""


class FileSyncedSampler:
    """A sampler in this process that takes its weights from a `WeightSource`."""

    version = -1

    def __init__(self, engines: Engines, source: WeightSource) -> None:
        assert engines.sampler
        self._engines = engines
        self._sampler = engines.sampler
        self._source = source
        self.sample = engines.sampler.sample
        self.sleep = engines.sampler.sleep
        self._exports = isinstance(source, LearnerSource)
        # vLLM starts without the learner's adapter, so it needs even the first weights.
        self._loaded_changes = -1 if self._exports else 0
        self._transferred = {"transfer_seconds": 0.0, "transfer_bytes": 0.0}

    def counters(self) -> dict[str, float]:
        if self._exports:
            return self._sampler.counters() | self._transferred
        return self._sampler.counters()

    def update_weights(self, version: int) -> None:
        started = time.perf_counter()
        if self._source.changes == self._loaded_changes:
            self._engines.update_weights(version)
        else:
            folder = self._source.folder()
            self._engines.update_weights(version, folder)
            self._loaded_changes = self._source.changes
            self._source.prune([folder])
            self._transferred["transfer_bytes"] += folder_bytes(folder)
        self._transferred["transfer_seconds"] += time.perf_counter() - started
        self.version = version


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))
