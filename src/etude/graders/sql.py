"""Comparing the results of two queries. Nothing here needs a particular database."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

Rows = Iterable[Sequence[Any]]
QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.S)
DIGITS = 9


def same_rows(gold: Rows, found: Rows, *, ordered: bool = False, as_sets: bool = False) -> bool:
    """Whether they are equal as multisets; with `ordered`, as lists.

    `as_sets` ignores repeats. Columns count by place, not by name. 2 equals 2.0 and not "2", and
    fractions are compared to nine significant digits.
    """
    sides = [[tuple(map(_value, row)) for row in rows] for rows in (gold, found)]
    if as_sets:
        sides = [list(dict.fromkeys(rows)) for rows in sides]
    return sides[0] == sides[1] if ordered else Counter(sides[0]) == Counter(sides[1])


def orders_rows(query: str) -> bool:
    """Whether the outermost query has an ORDER BY."""
    depth = 0
    for token in re.finditer(r"[()]|\border\s+by\b", QUOTED.sub(" ", query), re.I):
        if token[0] in "()":
            depth += 1 if token[0] == "(" else -1
        elif depth == 0:
            return True
    return False


def _value(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        if math.isnan(value):
            return "NaN", None
        whole = math.isfinite(value) and value == int(value)
        return int(value) if whole else float(f"{float(value):.{DIGITS}g}")
    return repr(value) if isinstance(value, list | dict) else value
