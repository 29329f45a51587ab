"""What each page asks for, as plain data. The viewer, the service and a report all use it."""

import threading
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from etude.core.errors import InputError
from etude.dashboard import episode, exports, library, records, tree, videos
from etude.dashboard.filters import Filter
from etude.dashboard.index import EpisodeIndex, remove_index
from etude.dashboard.logs import RunLogs, is_evaluation
from etude.dashboard.registry import Missing, RunLocation, RunRegistry
from etude.runs.compare import compare

PAGE = 50
MAX_VISITS = 400


class PageCache:
    """Each run's logs and index, kept from one request to the next. Any thread may call it."""

    def __init__(self) -> None:
        self._logs: dict[Path, RunLogs] = {}
        self._indexes: dict[Path, EpisodeIndex] = {}
        self._used: set[Path] = set()
        self._lock = threading.Lock()

    def logs(self, location: RunLocation) -> RunLogs:
        with self._lock:
            self._used.add(location.path)
            return self._logs.get(location.path) or self._logs.setdefault(location.path, RunLogs())

    def index(self, location: RunLocation) -> EpisodeIndex:
        with self._lock:
            self._used.add(location.path)
            if location.path not in self._indexes:
                self._indexes[location.path] = EpisodeIndex(location)
            return self._indexes[location.path]

    def sweep(self) -> None:
        """Let go of the runs that nobody has asked about since the last sweep."""
        with self._lock:
            used, self._used = self._used, set()
            self._logs = {path: cached for path, cached in self._logs.items() if path in used}
            self._indexes = {path: cached for path, cached in self._indexes.items() if path in used}

    def forget(self, path: Path) -> None:
        """Drop a run that has been deleted, with its index, which holds its episodes' words."""
        with self._lock:
            self._logs.pop(path, None)
            self._indexes.pop(path, None)
        remove_index(path)


@dataclass
class Pages:
    """One method for each request that the page makes."""

    registry: RunRegistry
    cache: PageCache

    def home(self) -> dict[str, Any]:
        registry = self.registry
        runs: list[dict[str, Any]] = [
            self.cache.logs(p).summary(p) | {"run": name} for name, p in registry.runs.items()
        ]
        runs.sort(key=lambda run: -(run["updated"] or 0))
        return {
            "title": registry.title,
            "runs": runs,
            "libraries": [*registry.libraries],
            "notes": registry.notes,
        }

    def run(self, run: str) -> dict[str, Any]:
        location = self.registry.run(run)
        detail = self.cache.logs(location).detail(location)
        return detail | {"run": run, "videos": videos.steps(location)}

    def comparison(
        self, a: str, b: str, a_step: int | None = None, b_step: int | None = None
    ) -> dict[str, Any]:
        """Two runs' evaluations, task by task. By default each run's last."""
        locations = [self.registry.run(name) for name in (a, b)]
        names = []
        for location, step in zip(locations, (a_step, b_step), strict=True):
            location.check_links("", records.FOLDERS[1])
            names.append(str(location.path) if step is None else f"{location.path}@{step}")
        try:
            result = compare(*names)
        except InputError as error:  # a service's users are not shown its paths
            message = str(error)
            for location in sorted(locations, key=lambda location: -len(str(location.path))):
                message = message.replace(str(location.path), location.title)
            raise InputError(message) from None
        result["a"]["folder"], result["b"]["folder"] = a, b
        return result

    def episodes(self, run: str, wanted: Filter) -> dict[str, Any]:
        location = self.registry.run(run)
        index = self.cache.index(location)
        index.refresh()
        found = index.find(wanted, PAGE + 1)
        rows = [
            address | record.row(wanted.role)
            for address, record in records.read(location, found[:PAGE])
            if record
        ]
        facts = index.facts()
        before = offset = None
        if len(found) > PAGE and wanted.newest_first:
            before = found[PAGE - 1]["id"]
        elif len(found) > PAGE:
            before = wanted.before or facts["newest"] + 1
            offset = wanted.offset + PAGE
        return facts | {
            "title": location.title,
            "evaluation": is_evaluation(location),
            "rows": rows,
            "before": before,
            "offset": offset,
        }

    def matches(self, run: str, wanted: Filter) -> dict[str, Any]:
        """Count the episodes that match. In a long run, that takes longer than listing a page."""
        index = self.cache.index(self.registry.run(run))
        return {"matching": index.count(wanted), "total": index.count(Filter())}

    def episode(self, run: str, step: int, evaluation: bool, line: int) -> dict[str, Any]:
        location = self.registry.run(run)
        record = records.record_at(location, step, evaluation, line)
        return episode.describe(location, record) | {"title": location.title}

    def group(
        self, run: str, step: int, evaluation: bool, group: int, role: str | None = None
    ) -> dict[str, Any]:
        location = self.registry.run(run)
        members = list(records.group_at(location, step, evaluation, group))
        if not members:
            raise Missing(f"Step {step} has no group {group}.")
        return tree.describe(location, members, role) | {"title": location.title}

    def task(self, run: str, task: str, evaluation: bool) -> dict[str, Any]:
        """Each time that a task was played. A task of the other split may have the same id."""
        location = self.registry.run(run)
        index = self.cache.index(location)
        index.refresh()
        visits = [
            records.address_of(row) | {"reward": row["reward"], "unscored": row["unscored"]}
            for row in index.history(task)
        ]
        visits = [visit for visit in visits if visit["evaluation"] == evaluation]
        thinned = visits[: -1 : len(visits) // MAX_VISITS + 1] + visits[-1:]
        return index.facts() | {"title": location.title, "visits": thinned}

    def image(self, run: str, name: str) -> dict[str, Any]:
        return {"source": episode.image(self.registry.run(run), name)}

    def video(self, run: str, step: int) -> dict[str, Any]:
        return {"source": videos.source(self.registry.run(run), step)}

    def library(self, name: str, text: str = "", before: int | None = None) -> dict[str, Any]:
        return library.describe(self.registry.library(name), text, before)

    def metrics_csv(self, run: str, out: IO[bytes]) -> None:
        exports.write_metrics(self.registry.run(run), out)

    def episodes_csv(self, run: str, wanted: Filter, out: IO[bytes]) -> None:
        location = self.registry.run(run)
        exports.write_episodes(location, self.cache.index(location), wanted, out)
