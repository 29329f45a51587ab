"""A row's cells: finding a column as people spell it, and reading a list or an object in one."""

import ast
import io
import json
import re
import tokenize
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from etude.system.user_code import parse_python

Row = Mapping[str, Any]


def nested(value: Any) -> Any:
    """The list or object that text spells, as JSON, Python or numpy writes it; else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    faults = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError)
    with suppress(*faults):
        return ast.literal_eval(parse_python(_with_commas(value.strip()), "eval"))
    return value


def _with_commas(literal: str) -> str:
    """numpy puts no commas between items, and Python would join the strings."""
    parts = []
    after_item = False
    for token in tokenize.generate_tokens(io.StringIO(literal).readline):
        if token.string.strip():
            is_text = token.type == tokenize.STRING
            if after_item and (is_text or token.string == "{"):
                parts.append(",")
            parts.append(token.string)
            after_item = is_text or token.string == "}"
    return " ".join(parts)


def listed(value: Any) -> list[Any]:
    """A cell as a list: a single value is a list of one, and an object, of its values."""
    value = nested(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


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
        if key is None and inner and plain(outer) in keys:
            key = keys[plain(outer)]
            within = nested(row[key])
            value = find(within, [inner]) if isinstance(within, Mapping) else None
        if not is_blank(value):
            return key, value
    return None, None
