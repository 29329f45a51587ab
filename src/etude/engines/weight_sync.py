"""A policy whose weights come from folders, and not from a learner."""

from dataclasses import dataclass
from pathlib import Path

from etude.engines.spec import Engines
from etude.sampler.engine import Engine


@dataclass
class Shelf:
    """It stands where the learner would. The sampler takes the folder at its next update."""

    folder: Path | None = None
    changes: int = 0

    def load(self, folder: Path) -> None:
        self.changes += folder.absolute() != self.folder
        self.folder = folder.absolute()


class Recalling:
    """The sampler of a shelf in this process."""

    version = -1

    def __init__(self, engines: Engines, engine: Engine, shelf: Shelf) -> None:
        self._engines, self._shelf, self._holds = engines, shelf, 0
        self.sample, self.sleep, self.counters = engine.sample, engine.sleep, engine.counters

    def update_weights(self, version: int) -> None:
        shelf = self._shelf
        self._engines.update_weights(
            version, shelf.folder if shelf.changes != self._holds else None
        )
        self.version, self._holds = version, shelf.changes
