"""A skill library and its edits. `Folder` is not used, since it mends and follows links."""

import difflib
import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from etude.core.errors import InputError
from etude.dashboard.registry import Missing, RunLocation, subfolders
from etude.dashboard.series import extremes
from etude.data.encoding import read_text
from etude.skills.folder import DEPTH, OWN
from etude.skills.history import Edit
from etude.skills.skill import FILE, MOST_BYTES

PAGE = 100


def describe(
    place: RunLocation, text: str = "", before: int | None = None, most: int | None = PAGE
) -> dict[str, Any]:
    """The skills whose names hold `text`, and their newest edits before that number.

    It gives at most `most` of each, or all if that is None.
    """
    notes: list[str] = []
    names = dict(_skills(place))
    wanted = [name for name in sorted(names) if text.lower() in name.lower()]
    edits, sizes, size = deque[Edit](maxlen=most), [], 0
    matching = 0
    for edit in _history(place, notes):
        size += (edit.before is None) - (edit.after is None)
        sizes.append(size)
        if text.lower() in edit.name.lower() and (before is None or edit.number < before):
            edits.append(edit)
            matching += 1
    shown = list(reversed(edits))
    return {
        "title": place.title,
        "count": len(names),
        "matching": len(wanted),
        "skills": [{"name": name, "text": _text(place, names[name])} for name in wanted[:most]],
        # Skills that were not made by an edit are counted from the start.
        "sizes": [
            (i + 1, len(names) - size + sizes[i]) for i in extremes(np.array(sizes)).tolist()
        ],
        "edits": [
            {
                key: getattr(edit, key)
                for key in ("number", "time", "by", "name", "action", "undoes")
            }
            | {"lines": changes(edit.before, edit.after)}
            for edit in shown
        ],
        "before": shown[-1].number if matching > len(shown) else None,
        "notes": notes[:3],
    }


def changes(before: str | None, after: str | None) -> list[str]:
    """Lines that begin with +, - or a space."""
    lines = difflib.unified_diff(
        (before or "").splitlines(), (after or "").splitlines(), lineterm=""
    )
    return [" …" if line.startswith("@@") else line for line in islice(lines, 3, None)]


def _skills(place: RunLocation) -> Iterator[tuple[str, str]]:
    level = [place.path]
    for _ in range(DEPTH):
        folders, level = [inner for folder in level for inner in subfolders(folder)], []
        for folder in folders:
            if (folder / FILE).is_symlink() or (folder / FILE).is_file():
                yield folder.name, str(folder.relative_to(place.path) / FILE)
            else:
                level.append(folder)


def _text(place: RunLocation, name: str) -> str:
    try:
        place.read(name, MOST_BYTES)
        return read_text(place.path / name)
    except InputError as error:
        return f"({error})"


def _history(place: RunLocation, notes: list[str]) -> Iterator[Edit]:
    with suppress(Missing), place.open(f"{OWN}/history.jsonl") as file:
        for number, line in enumerate(file, 1):
            try:
                edit = Edit(**json.loads(line))
                texts = edit.name, edit.before or "", edit.after or ""
                if type(edit.number) is not int or not all(isinstance(t, str) for t in texts):
                    raise TypeError
                yield edit
            except (ValueError, TypeError):
                notes.append(
                    f"Line {number} of the history is unfinished or damaged, and left out."
                )
