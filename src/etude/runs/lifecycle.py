"""What every kind of run does between steps: save, evaluate, prune, draw, and watch its health."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from etude.runs.config import CheckpointConfig
from etude.runs.curve import draw_curve
from etude.runs.folder import RECENT_STEPS, RunFolder, bests_of
from etude.runs.monitor import Monitor

Row = Mapping[str, Any]
DRAWING_SHARE = 0.01


@dataclass
class CheckpointAndEval:
    """It reads the logs once, so that a step of a long run costs what the first one did."""

    folder: RunFolder
    steps: int
    checkpoint: CheckpointConfig
    eval_every: int
    save: Callable[[], None]
    evaluate: Callable[[], Row]

    def __post_init__(self) -> None:
        self._evals: list[Row] = [*self.folder.evals()]
        self._rows: list[Row] = [*self.folder.metrics()]
        self._monitor = Monitor(self.folder, self._rows, self._evals)
        self._changes = self.folder.changes()
        self._draw_after = 0.0

    def note(self, row: Row, check: bool = True) -> None:
        self._rows.append(row)
        self._monitor.step(row, check)

    def after(self, step: int) -> bool:
        """Returns whether there is a new checkpoint."""
        last, every = step == self.steps, self.checkpoint.every
        if saves := bool(step and (last or (every and step % every == 0))):
            self.save()  # first, so that a kill during a long evaluation costs no step
        due = self.eval_every and (last or step % self.eval_every == 0)
        if due and not (self._evals and self._evals[-1]["step"] == step):
            self._evals.append(self.evaluate())
            self._monitor.check()
            if step and step in self._bests([*self.folder.checkpoints(), step]):
                saves = True
                self.save()
        if saves:
            self.tidy(final=last)
        return saves

    def tidy(self, final: bool = True) -> None:
        self.folder.prune(self.checkpoint.keep, *self._bests(list(self.folder.checkpoints())))
        kept = [*self.folder.checkpoints(), self._rows[-1]["step"] if self._rows else 0]
        near = {step - back for step in kept for back in range(RECENT_STEPS)}
        self._rows = [row for row in self._rows if row["step"] in near]
        if final or time.monotonic() > self._draw_after:
            started = time.monotonic()
            draw_curve(self.folder)
            self._draw_after = started + (time.monotonic() - started) / DRAWING_SHARE

    def _bests(self, steps: list[int]) -> list[int]:
        return bests_of(steps, self._evals, lambda: self._rows, self._changes)
