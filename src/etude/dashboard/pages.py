"""What each page asks for, as plain data. The viewer, the service and a report all use it."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from etude.core.errors import InputError
from etude.dashboard import episode, exports, library, records, tree
from etude.dashboard.filters import Filter
from etude.dashboard.index import EpisodeIndex, remove_index
from etude.dashboard.logs import Logs, is_evaluation
from etude.dashboard.registry import Missing, RunLocation, RunRegistry
from etude.runs.compare import compare

PAGE, MOST_VISITS = 50, 400


class Memory:
    """What is kept about each run from one request to the next."""

    def __init__(self) -> None:
        self._logs: dict[Path, Logs] = {}
        self._indexes: dict[Path, EpisodeIndex] = {}
        self._asked: set[Path] = set()
        self._lock = threading.Lock()

    def logs(self, place: RunLocation) -> Logs:
        with self._lock:
            self._asked.add(place.path)
            return self._logs.get(place.path) or self._logs.setdefault(place.path, Logs())

    def index(self, place: RunLocation) -> EpisodeIndex:
        with self._lock:
            self._asked.add(place.path)
            if place.path not in self._indexes:
                self._indexes[place.path] = EpisodeIndex(place)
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
    registry: RunRegistry
    memory: Memory

    def home(self) -> dict[str, Any]:
        registry = self.registry
        runs: list[dict[str, Any]] = [
            self.memory.logs(p).summary(p) | {"run": name} for name, p in registry.runs.items()
        ]
        runs.sort(key=lambda run: -(run["updated"] or 0))
        return {
            "title": registry.title,
            "runs": runs,
            "libraries": [*registry.libraries],
            "notes": registry.notes,
        }

    def run(self, run: str) -> dict[str, Any]:
        return self.memory.logs(place := self.registry.run(run)).detail(place) | {"run": run}

    def comparison(
        self, a: str, b: str, a_step: int | None = None, b_step: int | None = None
    ) -> dict[str, Any]:
        """Two runs' evaluations, task by task. By default each run's last."""
        places = [self.registry.run(name) for name in (a, b)]
        names = []
        for place, step in zip(places, (a_step, b_step), strict=True):
            place.check_links("", records.FOLDERS[1])
            names.append(str(place.path) if step is None else f"{place.path}@{step}")
        try:
            result = compare(*names)
        except InputError as error:  # a service's users are not shown its paths
            said = str(error)
            for place in sorted(places, key=lambda place: -len(str(place.path))):
                said = said.replace(str(place.path), place.title)
            raise InputError(said) from None
        result["a"]["folder"], result["b"]["folder"] = a, b
        return result

    def episodes(self, run: str, wanted: Filter) -> dict[str, Any]:
        (index := self.memory.index(place := self.registry.run(run))).refresh()
        found = index.find(wanted, PAGE + 1)
        rows = [
            where | record.row(wanted.role)
            for where, record in records.read(place, found[:PAGE])
            if record
        ]
        facts, before, offset = index.facts(), None, None
        if len(found) > PAGE and wanted.newest_first:
            before = found[PAGE - 1]["id"]
        elif len(found) > PAGE:
            before, offset = wanted.before or facts["newest"] + 1, wanted.offset + PAGE
        return facts | {
            "title": place.title,
            "evaluation": is_evaluation(place),
            "rows": rows,
            "before": before,
            "offset": offset,
        }

    def matches(self, run: str, wanted: Filter) -> dict[str, Any]:
        """It is asked apart from the list, since counting a long run takes longer than a page."""
        index = self.memory.index(self.registry.run(run))
        return {"matching": index.count(wanted), "total": index.count(Filter())}

    def episode(self, run: str, step: int, evaluation: bool, line: int) -> dict[str, Any]:
        record = records.record_at(place := self.registry.run(run), step, evaluation, line)
        return episode.describe(place, record) | {"title": place.title}

    def group(
        self, run: str, step: int, evaluation: bool, group: int, role: str | None = None
    ) -> dict[str, Any]:
        place = self.registry.run(run)
        if not (members := list(records.group_at(place, step, evaluation, group))):
            raise Missing(f"Step {step} has no group {group}.")
        return tree.grow(place, members, role) | {"title": place.title}

    def task(self, run: str, task: str, evaluation: bool) -> dict[str, Any]:
        """Each time that it was played. A task of the other split may have the same id."""
        (index := self.memory.index(place := self.registry.run(run))).refresh()
        visits = [
            records.address_of(row) | {"reward": row["reward"], "unscored": row["unscored"]}
            for row in index.history(task)
        ]
        visits = [visit for visit in visits if visit["evaluation"] == evaluation]
        thinned = visits[: -1 : len(visits) // MOST_VISITS + 1] + visits[-1:]
        return index.facts() | {"title": place.title, "visits": thinned}

    def image(self, run: str, name: str) -> dict[str, Any]:
        return {"source": episode.image(self.registry.run(run), name)}

    def library(self, name: str, text: str = "", before: int | None = None) -> dict[str, Any]:
        return library.describe(self.registry.library(name), text, before)

    def metrics_csv(self, run: str, out: IO[bytes]) -> None:
        exports.write_metrics(self.registry.run(run), out)

    def episodes_csv(self, run: str, wanted: Filter, out: IO[bytes]) -> None:
        place = self.registry.run(run)
        exports.write_episodes(place, self.memory.index(place), wanted, out)
