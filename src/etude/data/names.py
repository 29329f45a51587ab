"""Looking a column up as people spell it."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from etude.data import cells

Row = Mapping[str, Any]


@lru_cache(maxsize=4096)
def plain(name: object) -> str:
    """A column's name without regard to case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list):
        return not value
    if getattr(value, "ndim", 0):  # an array compares item by item
        return 0 in value.shape
    return value is None or bool(value != value)


def find(row: Row, names: Iterable[str]) -> Any:
    """The first value under one of `names` that is not blank. A dot reaches into an object."""
    return _first(row, names)[1]


def key_of(row: Row, names: Iterable[str]) -> str | None:
    """The row's own key for the value that `find` gives."""
    return _first(row, names)[0]


def _first(row: Row, names: Iterable[str]) -> tuple[str | None, Any]:
    keys = {plain(key): key for key in reversed(list(row))}
    for name in names:
        key = name if name in row else keys.get(plain(name))
        value = None if key is None else row[key]
        outer, _, inner = name.partition(".")
        if key is None and inner and (key := keys.get(plain(outer))) is not None:
            within = cells.nested(row[key])
            value = find(within, [inner]) if isinstance(within, Mapping) else None
        if not is_blank(value):
            return key, value
    return None, None
