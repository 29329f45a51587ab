"""A log's numbers by key, in arrays, so that a long run takes little memory."""

import math
from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]


def number(value: Any) -> float | None:
    """What a log holds may be anything."""
    is_one = type(value) in (int, float) and abs(value) < 1e300
    return float(value) if is_one else None


class MetricColumns:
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

    def keys(self) -> list[str]:
        return list(self._columns)

    def __getitem__(self, key: str) -> Numbers:
        """NaN where a row has no such number."""
        return np.array(self._filled(key)) if key in self._columns else np.full(self.count, np.nan)

    def _filled(self, key: str) -> "array[float]":
        if (column := self._columns.get(key)) is None:
            column = self._columns[key] = array("d")
        if len(column) < self.count:
            column.extend([math.nan] * (self.count - len(column)))
        return column
