"""A run's metrics as series over its steps: how a noisy one has moved, and which points to draw."""

import math
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]

MIN_STEPS = 5
"""A trend needs at least this many values."""
TREND_STEPS = 10
MAX_POINTS = 500


def number(value: Any) -> float | None:
    """A log's value as a float, or None if it is anything but a finite number."""
    is_number = type(value) in (int, float) and abs(value) < 1e300
    return float(value) if is_number else None


def finite(values: Numbers) -> Numbers:
    return values[np.isfinite(values)]


class MetricColumns:
    """A log's numbers by key, in arrays, so that a long run takes little memory."""

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        self.count = 0
        self._columns: dict[str, array[float]] = {}
        for row in rows:
            self.add(row)

    def add(self, row: Mapping[str, Any]) -> None:
        for key, value in row.items():
            if number(value) is not None:
                self._filled(key).append(value)
        self.count += 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __getitem__(self, key: str) -> Numbers:
        """One value for each row: NaN where the row has no such number."""
        return np.array(self._filled(key)) if key in self._columns else np.full(self.count, np.nan)

    def row(self, index: int) -> dict[str, float]:
        """One row's numbers."""
        known = ((key, column) for key, column in self._columns.items() if index < len(column))
        return {key: column[index] for key, column in known if not math.isnan(column[index])}

    def _filled(self, key: str) -> "array[float]":
        if (column := self._columns.get(key)) is None:
            column = self._columns[key] = array("d")
        if len(column) < self.count:
            column.extend([math.nan] * (self.count - len(column)))
        return column


class Trend(NamedTuple):
    """Means over the first steps and over the last. NaN, which fails every test, if too few."""

    first: float
    recent: float

    @classmethod
    def of(cls, values: Numbers, opening: int = MIN_STEPS) -> "Trend":
        values = finite(values)
        if len(values) < MIN_STEPS:
            return cls(math.nan, math.nan)
        recent = min(max(len(values) - opening, MIN_STEPS), TREND_STEPS)
        return cls(float(values[:opening].mean()), float(values[-recent:].mean()))


class Level(NamedTuple):
    """The mean of the few values up to a step, and its standard error. NaN if too few."""

    mean: float
    error: float

    @classmethod
    def at(cls, steps: Numbers, values: Numbers, step: float = math.inf) -> "Level":
        known = np.isfinite(values)
        end = max(int(np.searchsorted(steps[known], step, "right")), MIN_STEPS)
        near = values[known][end - MIN_STEPS : end]
        if len(near) < MIN_STEPS:
            return cls(math.nan, math.nan)
        # By differences, so that a steady rise does not count as noise.
        error = np.diff(near).std(ddof=1) / math.sqrt(2 * MIN_STEPS)
        return cls(float(near.mean()), float(error))

    def is_above(self, other: "Level") -> bool:
        """Whether this mean is above the other by more than their noise."""
        return self.mean - other.mean > 2 * math.hypot(self.error, other.error)


def is_rising(values: Numbers) -> bool:
    """Whether the last values, up to 10, are above as many before them by more than their noise."""
    values = finite(values)
    width = min(len(values) // 2, TREND_STEPS)
    if width < 2:
        return False
    near = values[-2 * width :]
    error = np.diff(near).std() / math.sqrt(width)
    return bool(near[width:].mean() - near[:width].mean() > 2 * error + 1e-12)


def noise_of_change(values: Numbers) -> float:
    """The standard error of a `Trend`'s change. A fault tends to take a whole group."""
    moves = np.diff(finite(values))
    return float(moves.std()) * math.sqrt(1 / MIN_STEPS) if len(moves) else 0.0


def extremes(values: Numbers, most: int = MAX_POINTS) -> NDArray[np.intp]:
    """The indices of about `most` finite values: both ends, and each stretch's lowest and highest.

    The line through them looks like the whole series, and no spike is lost.
    """
    known = np.flatnonzero(np.isfinite(values))
    if len(known) <= most:
        return known
    width = -(-len(known) // (most // 2))
    stretches = np.pad(known, (0, -len(known) % width), mode="edge").reshape(-1, width)
    rows = np.arange(len(stretches))
    table = values[stretches]
    chosen = [known[[0, -1]], stretches[rows, table.argmin(1)], stretches[rows, table.argmax(1)]]
    return np.unique(np.concatenate(chosen))
