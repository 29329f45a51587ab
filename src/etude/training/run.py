"""A run, as Python code sees it."""

import os
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.runs.checksums import check_weights
from etude.runs.examples import write_examples
from etude.runs.pairs import write_pairs
from etude.runs.reader import Reader
from etude.runs.stages import StagedFolder
from etude.system.files import read_lines


class Run(Reader):
    """Reads a run folder, finished or not."""

    def episodes(self, step: int, evaluation: bool = False) -> list[dict[str, Any]]:
        path = self._folder.episodes_file(step, evaluation)
        if not path.exists():
            raise InputError(f"{self.path} has no {path.parent.name} for step {step}.")
        return read_lines(path)

    @property
    def stages(self) -> dict[str, "Run"]:
        """Each stage that has begun, by name. The other methods read the final stage."""
        staged = StagedFolder(self.path)
        return {name: Run(self.path / name) for name in staged.begun()} if staged.exists() else {}

    @property
    def common_evals(self) -> dict[str, dict[str, Any]]:
        """For a run in stages, the common evaluation of "start" and of each stage."""
        staged = StagedFolder(self.path)
        return staged.scores() if staged.exists() else {}

    def export_episodes(
        self,
        dest: str | os.PathLike[str],
        *,
        min_reward: float | None = None,
        per_task: int = 1,
        pairs: bool = False,
        min_margin: float = 0.0,
        held_out: bool = False,
    ) -> int:
        """Write each task's best episodes as a file for SFT. Returns how many rows there are.

        By default, `min_reward` is the mean reward. With `pairs`, the rows are preference pairs
        whose rewards differ by `min_margin` or more. Only `held_out` takes evaluation tasks.
        """
        path = expanded(dest)
        if pairs:
            return write_pairs(self._folder, path, min_reward, per_task, min_margin, held_out)
        if min_margin:
            raise InputError("A margin is between the two sides of a pair. Ask for pairs too.")
        return write_examples(self._folder, path, min_reward, per_task, held_out)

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
