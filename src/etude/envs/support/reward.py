"""What a support episode is judged on: the database's state, and what the customer was told."""

import re
from collections import Counter
from itertools import chain
from typing import Any

from etude.envs.support.case import SupportCase

Row = dict[str, Any]
Database = dict[str, list[Row]]


def same_state(first: Database, second: Database) -> bool:
    """Whether two databases hold the same rows, in any order."""
    for table in {*first, *second}:
        first_rows, second_rows = first.get(table, []), second.get(table, [])
        if len(first_rows) != len(second_rows):
            return False
        unequal = [(a, b) for a, b in zip(first_rows, second_rows, strict=True) if a != b]
        if Counter(canonical(a) for a, _ in unequal) != Counter(canonical(b) for _, b in unequal):
            return False
    return True


def was_told(fact: str, replies: list[str], case: SupportCase, db: Database) -> bool:
    """Whether the agent gave the fact, with no rival in that message or a later one.

    A rival differs from the fact only in its numbers, or shares a database column with it. The
    task's other facts, and what the customer already knows, are not rivals.
    """
    indices = [i for i, text in enumerate(replies) if mentions(text, fact)]
    if not indices:
        return False
    since = " ".join(replies[indices[-1] :])
    shape = r"[\d.]+".join(map(re.escape, re.split(r"\d+(?:\.\d+)?", plain(fact))))
    values = set(re.findall(rf"(?<!\S){shape}(?!\S)", plain(since)))
    lowered = since.casefold()
    for rows in db.values():
        for field in fields(rows):
            column = [row.get(field) for row in rows]
            if fact in column:
                cells = {cell for cell in column if isinstance(cell, str)}
                values |= {c for c in cells if c.casefold() in lowered and mentions(since, c)}
    allowed = " ".join([case.known, *case.tell])
    return all(mentions(allowed, value) for value in values)


def mentions(text: str, fact: str) -> bool:
    """Whether the text holds the fact as whole words, whatever the case and punctuation."""
    return f" {plain(fact)} " in f" {plain(text)} "


def plain(text: str) -> str:
    """A text's words, numbers and currency signs, spaced: "Pay $1,200.50!" is "pay $ 1200.5"."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", text)
    words = re.findall(r"[$€£¥]|\d+(?:[-.:/]\d+)+\b|[^\W_]+", text)
    return " ".join(map(canonical, words))


def canonical(value: Any) -> str:
    """A row or a cell as text, without regard to letter case, spacing, or 70 against "70.00"."""
    if isinstance(value, dict):
        return repr(sorted((field, canonical(cell)) for field, cell in value.items()))
    text = " ".join(str(value).casefold().split())
    return text.rstrip("0").rstrip(".") if re.fullmatch(r"-?\d+\.\d+", text) else text


def fields(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))
