"""The data folder, and where each user's files lie in it."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from etude.system.scratch import Scratch


@dataclass(frozen=True)
class DataDir:
    path: Path
    sockets: Scratch
    """A temporary folder elsewhere, since a socket's path must be short."""

    def job(self, id: str) -> Path:
        return self.path / "jobs" / id

    def run(self, id: str) -> Path:
        return self.job(id) / "run"

    def upload(self, id: str) -> Path:
        return self.path / "uploads" / f"{_file_name(id)}.zip"

    def model(self, id: str) -> Path:
        return self.path / "models" / id

    def adapter(self, id: str) -> Path:
        return self.path / "adapters" / _file_name(id)

    def checkpoint(self, folder: str) -> Path:
        return self.path / "checkpoints" / folder

    def socket(self, id: str) -> Path:
        return self.sockets.path / id


def size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        with suppress(OSError):
            size += sum(os.lstat(os.path.join(parent, name)).st_size for name in names)
    return size


def _file_name(id: str) -> str:
    """A safe file name for an id, whatever characters that holds."""
    return hashlib.sha256(id.encode()).hexdigest()[:32]
