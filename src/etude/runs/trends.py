"""How a noisy metric has moved over a run's steps."""

import math
from typing import NamedTuple

import numpy as np

from etude.runs.columns import Numbers

LEAST_STEPS, RECENT_STEPS = 5, 10


class Trend(NamedTuple):
    """Means over the first steps and over the last. NaN, which fails every test, if too few."""

    first: float
    recent: float

    @classmethod
    def of(cls, values: Numbers, opening: int = LEAST_STEPS) -> "Trend":
        values = values[np.isfinite(values)]
        if len(values) < LEAST_STEPS:
            return cls(math.nan, math.nan)
        recent = min(max(len(values) - opening, LEAST_STEPS), RECENT_STEPS)
        return cls(float(values[:opening].mean()), float(values[-recent:].mean()))


class Level(NamedTuple):
    """The mean of the few values up to a step, and its standard error. NaN if too few."""

    mean: float
    error: float

    @classmethod
    def at(cls, steps: Numbers, values: Numbers, step: float = math.inf) -> "Level":
        known = np.isfinite(values)
        end = max(int(np.searchsorted(steps[known], step, "right")), LEAST_STEPS)
        near = values[known][end - LEAST_STEPS : end]
        if len(near) < LEAST_STEPS:
            return cls(math.nan, math.nan)
        # By differences, so that a steady rise does not count as noise.
        error = np.diff(near).std(ddof=1) / math.sqrt(2 * LEAST_STEPS)
        return cls(float(near.mean()), float(error))

    def is_above(self, other: "Level") -> bool:
        """By more than their noise."""
        return self.mean - other.mean > 2 * math.hypot(self.error, other.error)


def is_rising(values: Numbers) -> bool:
    """Whether the last values, up to 10, are above as many before them by more than their noise."""
    values = values[np.isfinite(values)]
    width = min(len(values) // 2, RECENT_STEPS)
    if width < 2:
        return False
    near = values[-2 * width :]
    error = np.diff(near).std() / math.sqrt(width)
    return bool(near[width:].mean() - near[:width].mean() > 2 * error + 1e-12)


def noise_of_change(values: Numbers) -> float:
    """The standard error of a `Trend`'s change. A fault tends to take a whole group."""
    moves = np.diff(values[np.isfinite(values)])
    return float(moves.std()) * math.sqrt(1 / LEAST_STEPS) if len(moves) else 0.0
