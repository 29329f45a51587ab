"""What each page asks for, as plain data. The viewer, the service and a report all use it."""

import csv
import io
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from etude.core.text import cell
from etude.dashboard import episode, library, records, tree
from etude.dashboard.index import Filter, Index, remove_index
from etude.dashboard.logs import Logs
from etude.dashboard.shelf import Missing, Place, Shelf

PAGE, MOST_EXPORTED, MOST_VISITS = 50, 10_000, 400


class Memory:
    """What is kept about each run from one request to the next."""

    def __init__(self) -> None:
        self._logs: dict[Path, Logs] = {}
        self._indexes: dict[Path, Index] = {}
        self._asked: set[Path] = set()
        self._lock = threading.Lock()

    def logs(self, place: Place) -> Logs:
        with self._lock:
            self._asked.add(place.path)
            return self._logs.get(place.path) or self._logs.setdefault(place.path, Logs())

    def index(self, place: Place) -> Index:
        with self._lock:
            self._asked.add(place.path)
            if place.path not in self._indexes:
                self._indexes[place.path] = Index(place)
            return self._indexes[place.path]

    def sweep(self) -> None:
        """Let go of the runs that nobody has asked about since the last sweep."""
        with self._lock:
            asked, self._asked = self._asked, set()
            self._logs = {path: kept for path, kept in self._logs.items() if path in asked}
            self._indexes = {path: kept for path, kept in self._indexes.items() if path in asked}

    def forget(self, path: Path) -> None:
        """Of a run that has been deleted. Its index holds its episodes' words."""
        with self._lock:
            self._logs.pop(path, None)
            self._indexes.pop(path, None)
        remove_index(path)


@dataclass
class Pages:
    shelf: Shelf
    memory: Memory

    def home(self) -> dict[str, Any]:
        shelf = self.shelf
        runs: list[dict[str, Any]] = [
            self.memory.logs(p).summary(p) | {"run": name} for name, p in shelf.runs.items()
        ]
        runs.sort(key=lambda run: -(run["updated"] or 0))
        return {
            "title": shelf.title,
            "runs": runs,
            "libraries": [*shelf.libraries],
            "notes": shelf.notes,
        }

    def run(self, run: str) -> dict[str, Any]:
        return self.memory.logs(place := self.shelf.run(run)).detail(place) | {"run": run}

    def episodes(self, run: str, wanted: Filter) -> dict[str, Any]:
        (index := self.memory.index(place := self.shelf.run(run))).refresh()
        found = index.find(wanted, PAGE + 1)
        rows = [where | record.row(wanted.role) for where, record in _read(place, found[:PAGE])]
        before = found[PAGE - 1]["id"] if len(found) > PAGE else None
        return index.facts() | {"title": place.title, "rows": rows, "before": before}

    def episode(self, run: str, step: int, evaluation: bool, line: int) -> dict[str, Any]:
        record = records.record_at(place := self.shelf.run(run), step, evaluation, line)
        return episode.describe(place, record) | {"title": place.title}

    def group(
        self, run: str, step: int, evaluation: bool, group: int, role: str | None = None
    ) -> dict[str, Any]:
        place = self.shelf.run(run)
        if not (members := list(records.group_at(place, step, evaluation, group))):
            raise Missing(f"Step {step} has no group {group}.")
        return tree.grow(place, members, role) | {"title": place.title}

    def task(self, run: str, task: str, evaluation: bool) -> dict[str, Any]:
        """Each time that it was played. A task of the other split may have the same id."""
        (index := self.memory.index(place := self.shelf.run(run))).refresh()
        visits = [_address(row) | {"reward": row["reward"]} for row in index.history(task)]
        visits = [visit for visit in visits if visit["evaluation"] == evaluation]
        thinned = visits[: -1 : len(visits) // MOST_VISITS + 1] + visits[-1:]
        return index.facts() | {"title": place.title, "visits": thinned}

    def image(self, run: str, name: str) -> dict[str, Any]:
        return {"source": episode.image(self.shelf.run(run), name)}

    def library(self, name: str, text: str = "", before: int | None = None) -> dict[str, Any]:
        return library.describe(self.shelf.library(name), text, before)

    def metrics_csv(self, run: str) -> bytes:
        return _csv(*self.memory.logs(place := self.shelf.run(run)).table(place))

    def episodes_csv(self, run: str, wanted: Filter) -> bytes:
        (index := self.memory.index(place := self.shelf.run(run))).refresh()
        if index.busy:
            raise Missing("The episodes are still being indexed, so the file would lack some.")
        keys = ["step", "evaluation", "group", "task", "reward", "advantage", "truncated", "error"]
        rows = (
            [*map((where | record.row(wanted.role)).get, keys), record.text().rstrip()]
            for where, record in _read(place, index.find(wanted, MOST_EXPORTED))
        )
        return _csv([*keys, "text"], rows)


def _address(row: Any) -> dict[str, Any]:
    return {"step": row["place"] // 2, "evaluation": row["place"] % 2, "line": row["line"]}


def _read(place: Place, rows: Iterable[Any]) -> Iterator[tuple[dict[str, Any], records.Record]]:
    """A file may have changed since it was indexed. Its rows are then left out for now."""
    for at, own in groupby(rows, lambda row: row["place"]):
        try:
            file = place.open(records.file_of(at // 2, at % 2))
        except Missing:
            continue
        with file:
            for row in own:
                file.seek(row["offset"])
                try:
                    yield _address(row), records.parse(file.readline())
                except records.DAMAGE:
                    continue


def _csv(keys: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, float):
            return "" if math.isnan(value) else int(value) if value.is_integer() else value
        return cell(value) if isinstance(value, str) else value

    table = csv.writer(text := io.StringIO())
    table.writerow(map(plain, keys))
    table.writerows(map(plain, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")
