"""The components of a system, and how each one's hazard spreads to the others."""

import logging
import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.errors import InputError, suggest
from etude.data.encoding import read_text
from etude.data.sources import open_splits

log = logging.getLogger(__name__)

MAX_COMPONENTS, MAX_EDGES = 5000, 50_000
STRENGTH = 0.3
COLUMNS = {"component", "weight", "depends_on", "strength"}
GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
"""1,400 and 1.400 are each a whole number in some countries, and a fraction in the others."""
GROUPED_WITH_FRACTION = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<group>[., '’])\d{3}((?P=group)\d{3})*)"
    r"(?P<fraction>(?!(?P=group))[.,]\d+)?"
)


@dataclass(frozen=True)
class Graph:
    """Weighted components and the dependencies between them."""

    names: list[str]
    weights: list[float]
    edges: dict[tuple[int, int], float]
    """For (a component, one that it depends on), the share of that one's hazard it bears."""

    def spread(self) -> Tensor:
        """[i, j] is the share of j's hazard that i bears: the product along the strongest path.

        Unlike a sum over paths, that is finite on a graph with cycles.
        """
        shares = np.eye(len(self.names), dtype=np.float32)
        changed = set(range(len(self.names)))
        edges = sorted(self.edges.items())
        while changed:
            before, changed = changed, set()
            for (child, parent), strength in edges:
                if parent in before or parent in changed:
                    through = strength * shares[parent]
                    if (through > shares[child]).any():
                        np.maximum(shares[child], through, out=shares[child])
                        changed.add(child)
            edges.reverse()  # so that a chain takes two passes, whichever way it was written
        return torch.from_numpy(shares)


def seeded_graph(components: int, seed: int) -> Graph:
    """A random graph. Each component depends on up to two earlier ones, often popular ones."""
    random, edges, drawn_from = np.random.default_rng(seed), {}, [0]
    for child in range(1, components):
        for place in random.integers(len(drawn_from), size=random.integers(3)):
            edges[child, drawn_from[place]] = random.uniform(0.1, 0.5)
            drawn_from.append(drawn_from[place])
        drawn_from.append(child)
    weights = random.lognormal(0, 0.5, components).tolist()
    return Graph([f"C{i + 1:03}" for i in range(components)], weights, edges)


def read_graph(path: Path) -> Graph:
    """Read a table with a row for each dependency. A component with none needs one row too."""
    weights: dict[str, float | None] = {}
    edges: dict[tuple[str, str], tuple[float, str]] = {}
    unread: set[str] = set()
    rows = [(where, _named(found, where)) for where, found in open_splits(path, COLUMNS)[0]]
    mark = _decimal_mark(path, [row for _, row in rows])
    for where, row in rows:
        for key in row.keys() - COLUMNS - unread:  # the user's own, unless mistyped
            unread.add(key)
            hint = suggest(key, COLUMNS - row.keys())
            if hint.startswith("Did"):
                raise InputError(f"{where} has the column {key!r}. {hint}")
        if not (name := _text(row.get("component"))):
            raise InputError(f"{where} has no `component`. Its columns are {list(row)}.")
        weight = _number(row, "weight", math.inf, mark, where)
        if None not in (weight, weights.get(name)) and weight != weights[name]:
            raise InputError(f"{where} gives {name!r} a second, different weight.")
        weights[name] = weights.get(name) if weight is None else weight
        strength = _number(row, "strength", 1, mark, where)
        named = row.get("depends_on")
        for parent in filter(None, map(_text, named if isinstance(named, list) else [named])):
            if parent == name or (name, parent) in edges:
                raise InputError(f"{where}: {name!r} depends on {parent!r} twice, or on itself.")
            edges[name, parent] = STRENGTH if strength is None else strength, where
        if len(weights) > MAX_COMPONENTS or len(edges) > MAX_EDGES:
            raise InputError(
                f"{path} is over the limit of {MAX_COMPONENTS:,} components and "
                f"{MAX_EDGES:,} dependencies."
            )
    index = {name: i for i, name in enumerate(weights)}
    for (_, parent), (_, where) in edges.items():
        if parent not in index:
            hint = suggest(parent, index) if len(index) < 20 else ""
            raise InputError(f"{where} depends on {parent!r}, which has no row. {hint}".rstrip())
    filled = [1.0 if weight is None else weight for weight in weights.values()]
    if not any(filled):
        raise InputError(f"{path} has no component with a weight above 0.")
    if unread:
        log.warning("%s: these columns are not read: %s.", path, ", ".join(sorted(unread)))
    _warn_of_strays(path, index, {name for pair in edges for name in pair})
    return Graph(list(index), filled, {(index[a], index[b]): s for (a, b), (s, _) in edges.items()})


def _warn_of_strays(path: Path, names: Collection[str], linked: Collection[str]) -> None:
    """Warn of a row of totals, or a name typed two ways: each reads as one more component."""
    if not linked:
        log.warning("%s has no `depends_on`, so no risk spreads.", path)
    elif alone := [name for name in names if name not in linked]:
        shown = ", ".join(map(repr, alone[-5:]))
        if len(alone) > 5:
            shown += f" and {len(alone) - 5} more"
        log.warning("%s: nothing links to %s. Each still counts as a component.", path, shown)
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            log.warning("%s: %r and %r are read as two components.", path, first, name)


def _text(value: Any) -> str:
    whole = isinstance(value, float) and value.is_integer()  # a column of ids with gaps
    text = "" if value is None else str(int(value) if whole else value)
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _named(row: Any, where: str) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise InputError(f"{where} is not a row with named columns.")
    return {"_".join(str(key).lower().split()): value for key, value in row.items()}


def _decimal_mark(path: Path, rows: Sequence[Mapping[str, Any]]) -> str | None:
    """The mark before a fraction, going by the numbers that can be read in only one way."""
    cells = (row.get(key) for row in rows for key in ("weight", "strength"))
    texts = [_text(cell) for cell in cells if isinstance(cell, str)]
    fractions = (re.search(r"([.,])\d+$", text) for text in texts if not GROUPED.fullmatch(text))
    if marks := {fraction[1] for fraction in fractions if fraction}:
        return marks.pop() if len(marks) == 1 else None
    # Spreadsheets separate cells by semicolons where the comma is the decimal mark.
    has_semicolons = ".csv" in path.name.lower() and path.is_file() and ";" in read_text(path)
    return None if has_semicolons or any("," in text for text in texts) else "."


def _number(
    row: Mapping[str, Any], key: str, most: float, mark: str | None, where: str
) -> float | None:
    if not (text := _text(row.get(key))):
        return None
    written = text
    if isinstance(row[key], str) and GROUPED.fullmatch(text):
        if mark is None and text.count(".") + text.count(",") == 1:
            raise InputError(
                f"{where}: the {key} {text!r} may have thousands or a fraction. Write a plain "
                "number, such as 1400 or 1.4."
            )
        if mark is None or mark not in text or text.count(mark) > 1:
            written = re.sub(r"[.,]", "", text)
    elif parts := GROUPED_WITH_FRACTION.fullmatch(text):
        written = re.sub(r"\D", "", parts["whole"]) + (parts["fraction"] or "")
    try:
        value = float(written.replace(",", "."))
    except ValueError:
        value = math.nan
    if not (0 <= value <= most and math.isfinite(value)):
        span = "from 0 to 1" if most == 1 else "of 0 or more"
        raise InputError(f"{where}: the {key} {text!r:.50} should be a plain number {span}.")
    return value
