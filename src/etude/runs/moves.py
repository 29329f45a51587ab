"""A run stores absolute paths. These functions follow them when its project is moved or copied."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.runs.folder import RunFolder
from etude.runs.stages import StagedFolder

SELECTOR = re.compile(r"(?<=\.py):[^/]*$|@[^/]*$")
"""What follows the path in `file.py:name` and `RUN@best`."""


@dataclass(frozen=True)
class Move:
    """Where a run folder was when it stored its recipe, and where it is now."""

    old: str
    new: str

    @classmethod
    def of(cls, run: Path) -> "Move":
        here = os.path.abspath(run)
        folder = StagedFolder(run) if StagedFolder(run).exists() else RunFolder(run)
        return cls(folder.about().get("folder", here), here)

    def follow(self, stored: Any) -> Any:
        """Stored settings, with each path that is gone replaced by the one that moved along."""
        if isinstance(stored, Mapping):
            return {key: self.follow(value) for key, value in stored.items()}
        if isinstance(stored, list):
            return [self.follow(value) for value in stored]
        if is_path(stored) and not _exists(stored) and _exists(self._moved(stored)):
            return self._moved(stored)
        return stored

    def explains(self, stored: Any, current: Any) -> bool:
        """Whether two values of a setting differ only in where their files are."""
        if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
            return all(map(self.explains, stored, current))
        if stored == current:
            return True
        if not (is_path(stored) and is_path(current)):
            return False
        if current == self._moved(stored):
            return True
        return Path(stored).name == Path(current).name and not _exists(stored)

    def _moved(self, path: str) -> str:
        return os.path.normpath(os.path.join(self.new, os.path.relpath(path, self.old)))


def is_path(value: Any) -> bool:
    return isinstance(value, str) and os.path.isabs(value)


def _exists(name: str) -> bool:
    return os.path.exists(name) or os.path.exists(SELECTOR.sub("", name))
