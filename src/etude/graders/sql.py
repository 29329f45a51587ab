"""Comparing the results of two queries. Nothing here needs a particular database."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

Rows = Iterable[Sequence[Any]]
QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?(?:\*/|\Z)""", re.S)
DIGITS = 9
MAX_ARRANGEMENTS = 2000


def same_rows(
    gold: Rows,
    found: Rows,
    *,
    ordered: bool = False,
    as_sets: bool = False,
    also: Rows | None = None,
    any_column_order: bool = False,
) -> bool:
    """Whether they are equal as multisets; with `ordered`, as lists.

    `also` is the gold result in another right order: where the two differ, rows are tied, and any
    order will do. `as_sets` ignores repeats. Columns count by place, unless `any_column_order`, and
    never by name. 2 equals 2.0 and not "2", and fractions are compared to nine significant digits.
    """
    sides = [[tuple(map(_value, row)) for row in rows] for rows in (gold, found, also or ())]
    first, second, other = [list(dict.fromkeys(rows)) for rows in sides] if as_sets else sides
    other = other if Counter(other) == Counter(first) else first
    fixed = _agreements(first, other) if ordered else set()
    return any(
        Counter(first) == Counter(rows) and (not fixed or fixed <= _agreements(first, rows))
        for rows in chain([second], _rearranged(first, second) if any_column_order else ())
    )


def _rearranged(gold: list[Any], found: list[Any]) -> Iterator[list[Any]]:
    """`found`, with its columns in each order that gives it the rows of `gold`."""
    if not gold or len(gold) != len(found) or len(gold[0]) != len(found[0]):
        return
    wanted, columns = list(zip(*gold, strict=True)), list(zip(*found, strict=True))
    partial: list[tuple[list[Any], list[Any]]] = [([], columns)]
    for _ in range(MAX_ARRANGEMENTS):
        if not partial:
            return
        placed, left = partial.pop()
        if not left:
            yield list(zip(*placed, strict=True))
        rows = Counter(zip(*wanted[: len(placed) + 1], strict=True))
        for column in dict.fromkeys(left):  # equal columns are tried once
            if Counter(zip(*placed, column, strict=True)) == rows:
                place = left.index(column)
                partial.append(([*placed, column], left[:place] + left[place + 1 :]))


def _agreements(first: list[Any], second: list[Any]) -> set[int]:
    """The places up to which both have had the same rows."""
    owed: Counter[Any] = Counter()
    places = set()
    for place, pair in enumerate(zip(first, second, strict=True)):
        for row, change in zip(pair, (1, -1), strict=True):
            owed[row] += change
            if not owed[row]:
                del owed[row]
        if not owed:
            places.add(place)
    return places


def orders_rows(query: str) -> bool:
    """Whether the outermost query has an ORDER BY."""
    return _end_of_order(query) is not None


def breaking_ties(query: str, columns: int, direction: str) -> str:
    """An ordered query that also orders its tied rows, by every column: ASC or DESC."""
    end = _end_of_order(query)
    keys = "".join(f", {column} {direction}" for column in range(1, columns + 1))
    return f"{query[:end]}\n{keys} {query[end:]}"


def _end_of_order(query: str) -> int | None:
    bare = QUOTED.sub(lambda found: " " * len(found[0]), query)
    depth = 0
    ordered = False
    for token in re.finditer(r"[();]|\border\s+by\b|\blimit\b", bare, re.I):
        if token[0] in "()":
            depth += 1 if token[0] == "(" else -1
        elif depth == 0 and token[0][0] in "oO":
            ordered = True
        elif depth == 0 and ordered:
            return token.start()
    return len(query) if ordered else None


def _value(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        if math.isnan(value):
            return "NaN", None
        whole = math.isfinite(value) and math.isclose(value, round(value), rel_tol=1e-14)
        return round(value) if whole else float(f"{float(value):.{DIGITS}g}")
    return repr(value) if isinstance(value, list | dict) else value
