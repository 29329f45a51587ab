"""A run's logs, as Python code sees them."""

import os
from typing import Any

from etude.core.paths import expanded
from etude.runs.folder import RunFolder
from etude.runs.stages import StagedFolder, final_run


class Reader:
    """The base of `etude.Run` and `etude.control.Run`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = expanded(path).absolute()
        if not StagedFolder(self.path).exists():
            self._folder.about()

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(final_run(self.path))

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
