"""Telling a run's health in the terminal while it trains."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from etude.runs.columns import MetricColumns
from etude.runs.folder import Rows, RunFolder
from etude.runs.health import HealthCheck
from etude.runs.recipes import read_table
from etude.runs.trends import LEAST_STEPS

log = logging.getLogger("etude.runs.health")  # the name by which its warnings are filtered

STEPS_A_LINE = 25
_say: ContextVar[Callable[[str], None] | None] = ContextVar("say", default=None)


@contextmanager
def telling(say: Callable[[str], None]) -> Iterator[None]:
    """Within this, a run gives its health line to `say` as it trains."""
    token = _say.set(say)
    try:
        yield
    finally:
        _say.reset(token)


class Monitor:
    """Warns of each sign once while a run trains, and says its health line now and then."""

    def __init__(self, folder: RunFolder, metrics: Rows, evals: Rows) -> None:
        """`evals` is the caller's to add to."""
        self._told: set[str] = set()
        self._said: list[str] | None = None
        self._said_at = 0
        self._checkup = HealthCheck(
            MetricColumns(metrics), evals, folder.about(), read_table(folder.recipe_file)
        )

    def step(self, row: Mapping[str, Any], check: bool = True) -> None:
        self._checkup.metrics.add(row)
        if check:
            self.check()

    def check(self) -> None:
        signs, steps = self._checkup.signs(), self._checkup.metrics.count
        for sign in signs:
            if sign.kind not in self._told:
                self._told.add(sign.kind)
                log.warning("%s %s", sign.seen, sign.advice)
        kinds = [sign.kind for sign in signs]
        due = kinds != self._said or steps >= self._said_at + STEPS_A_LINE
        if due and (self._told or steps >= LEAST_STEPS) and (say := _say.get()):
            self._said, self._said_at = kinds, steps
            say(f"health at step {steps}: {self._checkup.line(signs)}")
