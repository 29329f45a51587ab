"""A run's logs, as Python code sees them."""

import os
from typing import Any

from etude.core.paths import expanded
from etude.runs.folder import RunFolder


class Reader:
    """The base of `etude.Run` and `etude.control.Run`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = expanded(path).absolute()
        self._folder = RunFolder(self.path)
        self._folder.about()

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict a step."""
        return self._folder.metrics()

    @property
    def evals(self) -> list[dict[str, Any]]:
        """One dict an evaluation."""
        return self._folder.evals()
