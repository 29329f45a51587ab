"""The lifecycle that language-model and control runs share.

Holding its folder's lock, a run asks `has_steps` whether to resume, and if so `check_resumable` and
`resume_step`. Unless it `is_finished`, it calls `begin`, and trains within `ending` and
`Interrupts`, calling `CheckpointAndEval` between steps. All of this runs on the training thread.
"""

import logging
import os
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

from pydantic import BaseModel

from etude._version import __version__
from etude.core.errors import EtudeError, InputError, describe
from etude.runs.best import bests_of, recent_steps
from etude.runs.checksums import find_damage
from etude.runs.config import CheckpointConfig
from etude.runs.curve import draw_curve
from etude.runs.folder import RunFolder
from etude.runs.masking import masked
from etude.runs.measures import Row
from etude.runs.monitor import HealthMonitor
from etude.runs.recipes import write_recipe
from etude.runs.versions import changes_on_resume
from etude.system import files

log = logging.getLogger(__name__)

Say = Callable[[str], None]
DRAWING_SHARE = 0.01
"""The most of a run's time that drawing its curve may take."""


def has_steps(folder: RunFolder, kind: str) -> bool:
    """Whether the folder holds work to resume.

    A run that failed with nothing saved does not count, since the fix may well be another setting.
    """
    if not folder.exists():
        return False
    folder.expect(kind)
    begun = bool(folder.metrics() or folder.pending())
    return bool(folder.checkpoints()) or (begun and folder.about()["state"] != "failed")


def check_resumable(
    folder: RunFolder, changes: Sequence[str], steps: int, advice: str = ""
) -> None:
    """Refuse to resume with changed settings, or with fewer steps than the run has made."""
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{folder.path} holds a run with other settings:{listed}\n"
            f"Undo that to carry it on, or choose another --out. {advice}".rstrip()
        )
    if (done := max(folder.checkpoints(), default=0)) > steps:
        raise InputError(f"{folder.path} has already made {done} steps. Set steps to that or more.")


def resume_step(folder: RunFolder) -> int:
    """The step of the last intact checkpoint. Damaged ones after it are renamed, not deleted."""
    damaged = {}
    for step, path in reversed(folder.checkpoints().items()):
        if damage := find_damage(path):
            damaged[path] = f"The checkpoint {path} is damaged: {damage}."
            continue
        for bad, message in damaged.items():
            renamed = bad.with_name(f"damaged-{bad.name}")
            with files.writing(renamed):
                files.delete(renamed)
                bad.rename(renamed)
            log.warning(
                "%s It is kept as %s, and the run goes back to step %d.",
                message,
                renamed.name,
                step,
            )
        return step
    if damaged:
        raise InputError(
            f"{' '.join(damaged.values())} There is no earlier one. Restore it, or move it away to "
            "begin again."
        )
    return 0


def is_finished(folder: RunFolder, step: int, steps: int, say: Say) -> bool:
    """Whether a run that resumes at `step` has nothing left to do. If so, tells the user."""
    if step != steps or folder.about()["state"] != "finished":
        return False
    say(f"{folder.path} has finished its {step} steps. Raise steps to go on.")
    return True


def begin(
    folder: RunFolder,
    recipe: BaseModel,
    facts: Mapping[str, Any],
    libraries: Sequence[str],
    step: int | None,
) -> None:
    """Cut the logs back to `step`, or with None to nothing, and record that the run has begun."""
    folder.cut_back(-1 if step is None else step)
    record(folder, recipe, {**facts, **changes_on_resume(folder, facts, step or 0)}, libraries)


def record(
    folder: RunFolder, recipe: BaseModel, facts: Mapping[str, Any], libraries: Sequence[str]
) -> None:
    """Write recipe.toml, and add `facts` and the versions of `libraries` to run.json."""
    write_recipe(folder.recipe_file, recipe.model_dump(mode="json"))
    versions = {name: version(name) for name in libraries}
    versions |= {"etude": __version__, "python": platform.python_version()}
    here = os.path.abspath(folder.path)
    folder.note(state="running", error=None, versions=versions, folder=here, **facts)


@contextmanager
def ending(folder: RunFolder, say: Say, begun: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Record in run.json whether the run finished, was stopped or failed."""
    try:
        yield
    except BaseException as error:
        with suppress(EtudeError):  # on a full disk, the first error is the one to show
            if begun() and isinstance(error, KeyboardInterrupt):
                folder.note(state="stopped")
                step = max(folder.checkpoints(), default=0)
                say(f"Stopped. The same command carries on from step {step}.")
            elif begun():
                folder.note(state="failed", error=masked(describe(error)))
        raise
    folder.note(state="finished")


class Interrupts:
    """Turns SIGINT, SIGTERM and SIGHUP into a KeyboardInterrupt, which `deferred` can delay."""

    def __init__(self) -> None:
        self._previous: dict[int, Any] = {}
        self._deferring = self._pending = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup's choice stands
                numbers.append(signal.SIGHUP)
            for number in numbers:
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Hold a signal back until the block ends, so that it cannot leave half a step behind."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt

    def _handle(self, *_: object) -> None:
        if not self._deferring:
            raise KeyboardInterrupt
        self._pending = True


@dataclass
class CheckpointAndEval:
    """What a run does between steps: check its health, save, evaluate, prune and draw its curve.

    The logs are read only once, so that a step of a long run costs what the first one did.
    """

    folder: RunFolder
    steps: int
    checkpoint: CheckpointConfig
    eval_every: int
    save: Callable[[], None]
    evaluate: Callable[[], Row]

    def __post_init__(self) -> None:
        self.evals: list[Row] = [*self.folder.evals()]
        """The rows of evals.jsonl. An `evaluate` that revises earlier ones does so here too."""
        self._rows: list[Row] = [*self.folder.metrics()]
        self._health = HealthMonitor(self.folder, self._rows, self.evals)
        self._changes = self.folder.changes()
        self._draw_after = 0.0

    def note(self, row: Row, check: bool = True) -> None:
        """Take in a step's metrics, and with `check`, check the run's health."""
        self._rows.append(row)
        self._health.add(row)
        if check:
            self._health.check()

    def after(self, step: int) -> bool:
        """Save and evaluate if due, and save at a best evaluation. Returns whether it saved."""
        saves = step > 0 and self._is_due(step, self.checkpoint.every)
        if saves:
            self.save()  # first, so that a kill during a long evaluation costs no step
        is_evaluated = self.evals and self.evals[-1]["step"] == step
        if self.eval_every and self._is_due(step, self.eval_every) and not is_evaluated:
            self.evals.append(self.evaluate())
            self._health.check()
            if step and step in self._bests([*self.folder.checkpoints(), step]):
                saves = True
                self.save()
        if saves:
            self.tidy(final=step == self.steps)
        return saves

    def tidy(self, final: bool = True) -> None:
        """Prune checkpoints, and draw the curve. Unless `final`, drawing may be put off."""
        self.folder.prune(self.checkpoint.keep, *self._bests(list(self.folder.checkpoints())))
        candidates = [*self.folder.checkpoints(), self._rows[-1]["step"] if self._rows else 0]
        needed = set(recent_steps(*candidates))
        self._rows = [row for row in self._rows if row["step"] in needed]
        if final or time.monotonic() > self._draw_after:
            started = time.monotonic()
            draw_curve(self.folder)
            self._draw_after = started + (time.monotonic() - started) / DRAWING_SHARE

    def _is_due(self, step: int, every: int) -> bool:
        return step == self.steps or (every > 0 and step % every == 0)

    def _bests(self, steps: list[int]) -> list[int]:
        return bests_of(steps, self.evals, lambda: self._rows, self._changes)
