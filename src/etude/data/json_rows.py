"""Rows from JSON and JSON Lines. Either may stand under either ending."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.data import limits
from etude.data.cells import plain
from etude.data.encoding import read_text

GAP = re.compile(r"[\s\ufeff]*")
WRAPPERS = ("data", "tasks", "rows", "examples", "items", "records", "questions", "problems")


def read_json(path: Path, encoding: str | None = None) -> Iterator[tuple[str, Any]]:
    """Each row, and where it is."""
    values = _values(read_text(path, encoding), path)
    first, second = next(values, None), next(values, None)
    rows = _unwrap(first[1]) if first is not None and second is None else None
    if rows is not None:
        yield from ((f"{path}, item {number}", row) for number, row in enumerate(rows, 1))
        return
    yield from (value for value in (first, second) if value is not None)
    yield from values


def _unwrap(document: Any) -> list[Any] | None:
    """The rows of a file that holds one value: a list, or an object around one."""
    if isinstance(document, dict):
        lists = [
            v for key, v in document.items() if key.lower() in WRAPPERS and isinstance(v, list)
        ]
        is_row = any(
            plain(key) in ("prompt", "question", "messages", "problem", "query") for key in document
        )
        if len(lists) == 1 and not is_row and all(isinstance(row, dict) for row in lists[0]):
            return lists[0]
    return document if isinstance(document, list) else None


def _values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    position, line = 0, 1
    while (start := GAP.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        where = f"{path}, line {line}"
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f" in the value that begins on line {line}" if error.lineno != line else ""
            raise InputError(
                f"{path}, line {error.lineno}, column {error.colno}: not valid JSON{begun} "
                f"({error.msg})."
            ) from error
        except RecursionError:
            raise limits.too_deep(where) from None
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
        line += text.count("\n", start, position)
        yield where, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if fields[key] is not value and fields[key] != value:
                raise ValueError(f"the key {key!r} is given twice, with different values")
    return fields
