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
from etude.data.encoding import read_text
from etude.runs.series import extremes
from etude.skills.folder import DEPTH, OWN
from etude.skills.history import Edit
from etude.skills.skill import FILE, MAX_BYTES

PAGE = 100


def describe(
    location: RunLocation, text: str = "", before: int | None = None, most: int | None = PAGE
) -> dict[str, Any]:
    """The skills whose names hold `text`, and their newest edits before that number.

    It gives at most `most` of each, or all if that is None.
    """
    notes: list[str] = []
    names = dict(_skills(location))
    wanted = [name for name in sorted(names) if text.lower() in name.lower()]
    edits = deque[Edit](maxlen=most)
    sizes = []
    size = matching = 0
    for edit in _history(location, notes):
        if edit.before is None:
            size += 1
        if edit.after is None:
            size -= 1
        sizes.append(size)
        if text.lower() in edit.name.lower() and (before is None or edit.number < before):
            edits.append(edit)
            matching += 1
    shown = list(reversed(edits))
    return {
        "title": location.title,
        "count": len(names),
        "matching": len(wanted),
        "skills": [{"name": name, "text": _text(location, names[name])} for name in wanted[:most]],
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
    """A diff, as lines that begin with +, - or a space."""
    lines = difflib.unified_diff(
        (before or "").splitlines(), (after or "").splitlines(), lineterm=""
    )
    return [" …" if line.startswith("@@") else line for line in islice(lines, 3, None)]


def _skills(location: RunLocation) -> Iterator[tuple[str, str]]:
    level = [location.path]
    for _ in range(DEPTH):
        folders = [inner for folder in level for inner in subfolders(folder)]
        level = []
        for folder in folders:
            if (folder / FILE).is_symlink() or (folder / FILE).is_file():
                yield folder.name, str(folder.relative_to(location.path) / FILE)
            else:
                level.append(folder)


def _text(location: RunLocation, name: str) -> str:
    try:
        location.read(name, MAX_BYTES)
        return read_text(location.path / name)
    except InputError as error:
        return f"({error})"


def _history(location: RunLocation, notes: list[str]) -> Iterator[Edit]:
    with suppress(Missing), location.open(f"{OWN}/history.jsonl") as file:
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
