"""A run, as Python code sees it."""

import os
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.runs.checksums import check_weights
from etude.runs.examples import write_examples
from etude.runs.reader import Reader
from etude.system.files import read_lines


class Run(Reader):
    """Reads a run folder, finished or not."""

    def episodes(self, step: int, evaluation: bool = False) -> list[dict[str, Any]]:
        path = self._folder.episodes_file(step, evaluation)
        if not path.exists():
            raise InputError(f"{self.path} has no {path.parent.name} for step {step}.")
        return read_lines(path)

    def export_episodes(
        self, dest: str | os.PathLike[str], *, min_reward: float | None = None, per_task: int = 1
    ) -> int:
        """Write each task's best training episodes as a file for SFT. Returns how many there are.

        By default, `min_reward` is the run's mean training reward.
        """
        return write_examples(self._folder, expanded(dest), min_reward, per_task)

    def export(
        self,
        dest: str | os.PathLike[str],
        *,
        checkpoint: int | str | None = None,
        adapter: bool = False,
        policy: str = "default",
    ) -> Path:
        """Write a folder that transformers loads, or with `adapter`, one that peft loads.

        `checkpoint` is a step or "best"; by default, the last.
        """
        source = self._folder.policy_folder(None if checkpoint is None else str(checkpoint), policy)
        check_weights(source)
        from etude.training.export import export

        return export(source, expanded(dest), adapter)
