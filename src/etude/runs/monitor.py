"""Reporting a run's health while it trains."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from etude.runs.folder import RunFolder
from etude.runs.health import check_of
from etude.runs.measures import Rows
from etude.runs.series import MIN_STEPS

log = logging.getLogger("etude.runs.health")  # the name by which its warnings are filtered

STEPS_PER_LINE = 25
_say: ContextVar[Callable[[str], None] | None] = ContextVar("say", default=None)


@contextmanager
def showing_lines(say: Callable[[str], None]) -> Iterator[None]:
    """Within this context, a run passes its health line to `say` as it trains."""
    token = _say.set(say)
    try:
        yield
    finally:
        _say.reset(token)


class HealthMonitor:
    """Logs each warning once while a run trains, and shows its health line now and then."""

    def __init__(self, folder: RunFolder, metrics: Rows, evals: Rows) -> None:
        """The caller appends later evaluations to `evals`."""
        self._health = check_of(folder, metrics, evals)
        self._logged_kinds: set[str] = set()
        self._shown_kinds: list[str] | None = None
        self._shown_at = 0

    def add(self, row: Mapping[str, Any]) -> None:
        self._health.metrics.add(row)

    def check(self) -> None:
        warnings = self._health.warnings()
        for warning in warnings:
            if warning.kind not in self._logged_kinds:
                self._logged_kinds.add(warning.kind)
                log.warning("%s %s", warning.seen, warning.advice)
        steps, say = self._health.metrics.count, _say.get()
        kinds = [warning.kind for warning in warnings]
        due = kinds != self._shown_kinds or steps >= self._shown_at + STEPS_PER_LINE
        if say and due and (self._logged_kinds or steps >= MIN_STEPS):
            self._shown_kinds = kinds
            self._shown_at = steps
            say(f"health at step {steps}: {self._health.line(warnings)}")
