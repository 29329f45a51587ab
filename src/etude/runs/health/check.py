"""What the checks on every kind of run share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from etude.runs.best import between, valid_evals
from etude.runs.folder import CHANGES
from etude.runs.measures import Rows, training_measure
from etude.runs.series import (
    MIN_STEPS,
    Level,
    MetricColumns,
    number,
)


class HealthWarning(NamedTuple):
    """One thing that is wrong with a run."""

    kind: str
    name: str
    """What is wrong, for the health line."""
    remedy: str
    """The setting to try, for the health line."""
    seen: str
    """The evidence, as a sentence."""
    advice: str


@dataclass
class HealthCheck:
    """The checks on one run's logs. Each kind of run has a subclass: see `health_check`."""

    metrics: MetricColumns
    evals: Rows
    about: Mapping[str, Any]
    recipe: Mapping[str, Any]

    against_overfitting: ClassVar[tuple[str, str]] = (
        "more tasks in env.data, or algorithm.kl_weight",
        "It may be memorising its tasks, or gaming the reward. Compare one task before and after, "
        "put more tasks in env.data or set algorithm.kl_weight, and use RUN@best.",
    )
    """The remedy, and the advice."""

    def warnings(self) -> list[HealthWarning]:
        raise NotImplementedError

    def line(self, warnings: Sequence[HealthWarning]) -> str:
        """The health line: "healthy", or each thing that is wrong with the setting to try."""
        if warnings:
            return "; ".join(f"{warning.name} (try {warning.remedy})" for warning in warnings)
        return self._healthy_line()

    def comparable(self) -> Rows:
        """The valid evaluations since the scoring last changed."""
        return valid_evals(between(self.evals, max(self.about.get(CHANGES, ()), default=-1)))

    def _healthy_line(self) -> str:
        if self.metrics.count < MIN_STEPS:
            return f"healthy so far; trends show from step {MIN_STEPS}"
        return "healthy"

    def _overfitting(self) -> Iterator[HealthWarning]:
        """Warns if training has improved since an earlier evaluation, and the last one has not."""
        measure = training_measure(self.evals)
        name, sign = measure.key, measure.sign
        rows = [row for row in self.comparable() if number(row.get(name)) is not None]
        if len(rows) < 2 or not sign:
            return
        best, last = max(rows, key=lambda row: sign * row[name]), rows[-1]
        steps, trained = self.metrics["step"], sign * self.metrics[name]
        now = Level.at(steps, trained, last["step"])
        spread = np.ptp([row[name] for row in rows])
        for earlier in (best, rows[0], rows[len(rows) // 2]):
            then = Level.at(steps, trained, earlier["step"])
            apart = last["step"] - max(earlier["step"], MIN_STEPS) >= MIN_STEPS
            if not (apart and now.is_above(then)):
                continue
            ends = [row.get(measure.interval_key) or [0] for row in (earlier, last)]
            noise = math.hypot(*(np.ptp(own) / 2 for own in ends))
            gain = now.mean - then.mean
            eval_gain = sign * (last[name] - earlier[name])
            falls = -eval_gain > max(noise, 0.25 * spread)
            # Greedy evaluation may be at its ceiling while sampled training catches up with it.
            left_behind = now.mean - sign * last[name] > gain / 2
            flat = eval_gain < gain / 4 and gain - eval_gain > noise and left_behind
            if falls or flat:
                yield HealthWarning(
                    "evaluation",
                    f"training {name} improves while evaluation does not",
                    self.against_overfitting[0],
                    f"From step {earlier['step']} to {last['step']} the training {name} went from "
                    f"{sign * then.mean:.3g} to {sign * now.mean:.3g}, but the evaluation's from "
                    f"{earlier[name]:.3g} to {last[name]:.3g}.",
                    self.against_overfitting[1],
                )
                return
