"""The options of a multiple-choice question, and the right one. A fault is a ValueError."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from etude.data.cells import Row, find, nested

LISTS = ("choices", "options", "answer_choices")
SERIES = ("{}", "option_{}", "choice_{}", "op{}")
"""The names of columns that each hold one option, by its letter."""
COLUMNS = (*LISTS, *(name.format(letter) for name in SERIES for letter in ascii_uppercase))


def choices_of(row: Row) -> dict[str, str]:
    """A row's options by letter: from a list, ARC's object, or columns called A, B and so on."""
    listed = nested(find(row, LISTS)) or _in_columns(row)
    if isinstance(listed, Mapping):
        listed = listed.get("text") or [item for item in listed.values() if item is not None]
    if not isinstance(listed, list | tuple):
        raise ValueError(f"its choices are not a list: {listed!r:.60}")
    return lettered(
        [item.get("text", item) if isinstance(item, Mapping) else item for item in listed]
    )


def _in_columns(row: Row) -> list[Any]:
    for name in SERIES:
        values = (find(row, [name.format(letter)]) for letter in ascii_uppercase)
        if found := list(takewhile(lambda value: value is not None, values)):
            return found
    return []


def lettered(choices: Sequence[object]) -> dict[str, str]:
    """Options by letter. Those that each begin with their own letter, as AQuA's do, lose it."""
    if len(choices) > len(ascii_uppercase):
        raise ValueError("it has more choices than there are letters")
    by_letter = {ascii_uppercase[i]: str(choice).strip() for i, choice in enumerate(choices)}
    bare = {k: re.sub(rf"^\(?{k}[).:]\s*(?=\S)", "", text) for k, text in by_letter.items()}
    return bare if all(bare[letter] != by_letter[letter] for letter in by_letter) else by_letter


def shown(choices: Mapping[str, str]) -> str:
    return "\n".join(f"{letter}. {choice}" for letter, choice in choices.items())


def right_letter(row: Row, choices: Mapping[str, str], gold: Any) -> str:
    """The letter that `gold` means: a letter, a row's own label, an index or an option's text."""
    answer = str(gold).strip()
    labels = list(map(str, find(row, ["choices.label"]) or choices))
    if answer.upper() in labels:
        return ascii_uppercase[labels.index(answer.upper())]
    meant = {
        letter
        for letter, choice in choices.items()
        if choice == answer or re.fullmatch(rf"\(?{letter}[).:]\s*{re.escape(choice)}", answer)
    }
    if answer.isdecimal() and int(answer) < len(choices):
        if isinstance(gold, int):
            meant.clear()
        meant.add(ascii_uppercase[int(answer)])
    if len(meant) != 1:
        raise ValueError(
            f"its answer {answer!r} is not clearly one of its choices. Give the letter"
        )
    return meant.pop()
