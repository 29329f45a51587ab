"""A run's own files, followed as they grow. What is damaged becomes a note."""

import fcntl
import json
import os
import threading
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from etude.core.errors import InputError, describe
from etude.dashboard.shelf import Missing, Place
from etude.runs.columns import Columns, Numbers, number
from etude.runs.folder import CONTROL, FORMAT, INTERVALS, LOCK, measure_of
from etude.runs.health import Checkup
from etude.runs.masking import masked

MOST_POINTS = 500


class Tail:
    def __init__(self, name: str, keeps_rows: bool) -> None:
        self._name, self._keeps_rows = name, keeps_rows
        self._begin()

    def follow(self, place: Place) -> list[str]:
        """Read what is new. Returns notes."""
        try:
            file = place.open(self._name)
        except Missing as error:
            self._begin()
            return [str(error)] if os.path.lexists(place.path / self._name) else []
        with file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:  # a resume has cut it back
                self._begin()
                file.seek(0)
            notes = []
            for line in file:
                if not line.endswith(b"\n"):
                    notes.append(f"The last line of {self._name} is unfinished, and is left out.")
                    break
                self._add(line)
        if bad := self._damaged:
            more = f" and {len(bad) - 1:,} more are" if len(bad) > 1 else " is"
            notes.append(f"Line {bad[0]:,} of {self._name}{more} damaged, and left out.")
        return notes

    def _begin(self) -> None:
        self.columns, self._offset, self._last, self._lines = Columns(), 0, b"", 0
        self.rows: list[dict[str, Any]] = []
        self._damaged: list[int] = []

    def _add(self, line: bytes) -> None:
        self._offset, self._last, self._lines = self._offset + len(line), line, self._lines + 1
        try:
            row = json.loads(line)
            if type(row["step"]) is not int:
                raise TypeError
        except (ValueError, LookupError, TypeError, RecursionError):
            self._damaged += [self._lines] * bool(line.strip())
            return
        self.columns.add(row)
        if self._keeps_rows:
            self.rows.append(row)


class Logs:
    def __init__(self) -> None:
        self._metrics, self._evals = Tail("metrics.jsonl", False), Tail("evals.jsonl", True)
        self._lock = threading.Lock()

    def summary(self, place: Place) -> dict[str, Any]:
        with self._lock:
            return self._read(place)[0]

    def detail(self, place: Place) -> dict[str, Any]:
        with self._lock:
            summary, about, recipe = self._read(place)
            metrics, evals = self._metrics.columns, self._evals.columns
            columns = {key: metrics[key] for key in metrics.keys()}  # noqa: SIM118
            scored = {key: evals[key] for key in evals.keys()}  # noqa: SIM118
            for ends in INTERVALS.values():
                pairs = np.array([_pair(row.get(ends)) for row in self._evals.rows]).reshape(-1, 2)
                scored |= {f"{ends}/low": pairs[:, 0], f"{ends}/high": pairs[:, 1]}
        columns |= _derived(columns)
        return summary | {
            "recipe": dict(_flat(recipe)),
            "versions": about.get("versions"),
            "metrics": _thinned(columns),
            "evals": _thinned(scored),
            "thinned": -(-len(columns.get("step", ())) // MOST_POINTS),
        }

    def table(self, place: Place) -> tuple[list[str], Iterator[list[float]]]:
        with self._lock:
            self._metrics.follow(place)
            keys = self._metrics.columns.keys()
            return keys, map(
                list, zip(*(self._metrics.columns[k].tolist() for k in keys), strict=True)
            )

    def _read(self, place: Place) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        notes = [*self._metrics.follow(place), *self._evals.follow(place)]
        about, recipe = (_table(place, name, notes) for name in ("run.json", "recipe.toml"))
        recipe = masked(recipe)
        if (number(about.get("format")) or 0) > FORMAT:
            notes.append("A newer Etude wrote this run, so some of it may not show.")
        metrics, evals, settings = self._metrics.columns, self._evals.rows, dict(_flat(recipe))
        judged = self._evals.columns
        try:
            checkup = Checkup(metrics, evals, about, recipe)
            judged = Columns(checkup.comparable())
            signs = [sign._asdict() for sign in checkup.signs()]
        except (TypeError, ValueError, AttributeError) as error:
            signs, notes = [], [*notes, f"Its health could not be checked: {describe(error)}."]
        state = place.state or str(about.get("state", "damaged"))
        if state == "running" and not (place.state or _is_locked(place)):
            state = "interrupted"
        keys = metrics.keys()
        measure = measure_of(evals or [dict.fromkeys(keys, 0)])
        steps, log = metrics["step"], place.find("metrics.jsonl") or place.path
        summary = {
            "title": place.title,
            "control": about.get("kind") == CONTROL,
            "state": state,
            "error": about.get("error") and masked(str(about["error"])),
            "environment": _last_part(settings.get("env.name")),
            "model": _last_part(settings.get("model.name")),
            "step": int(steps[-1]) if len(steps) else 0,
            "steps": number(recipe.get("steps")),
            "measure": measure,
            "best": _best(judged if evals else metrics, measure, bool(evals)),
            "spark": _means(metrics[measure], 40),
            "updated": os.path.getmtime(log) if os.path.exists(log) else None,
            "health": signs,
            "notes": notes,
        }
        return summary, about, recipe


def _table(place: Place, name: str, notes: list[str]) -> dict[str, Any]:
    try:
        text = place.read(name).decode("utf-8-sig")
        return dict(json.loads(text) if name.endswith(".json") else tomllib.loads(text))
    except InputError as error:
        notes.append(str(error))
    except (ValueError, TypeError, RecursionError):
        notes.append(f"{name} is damaged.")
    return {}


def _is_locked(place: Place) -> bool:
    """A killed run cannot say so, but the system drops its lock."""
    try:
        with place.open(LOCK) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except Missing:
        return False
    except OSError:
        return True
    return False


def _best(columns: Columns, measure: str, evaluated: bool) -> dict[str, Any] | None:
    values = columns[measure]
    if not np.isfinite(values).any():
        return None
    at = (np.nanargmax if measure == "reward" else np.nanargmin)(values[::-1])
    return {"value": values[~at], "step": int(columns["step"][~at]), "evaluated": evaluated}


def _derived(columns: Mapping[str, Numbers]) -> dict[str, Numbers]:
    def of(key: str) -> Numbers:
        return columns.get(key, np.full(len(columns.get("step", ())), np.nan))

    with np.errstate(all="ignore"):
        made = {f"share/{key}": of(key) / of("episodes") for key in ("truncated", "unscored")}
        made["time/learning"] = of("seconds") - of("learner_wait")
        made["time/sampling"] = of("learner_wait") - np.nan_to_num(of("env_seconds"))
        for key in (key for key in columns if key.partition("/")[0] == "tokens_flat"):
            own = key.removeprefix("tokens_flat")
            saved = of(key) - of("tokens_skipped" + own) - of("tokens_computed" + own)
            made["tokens_saved" + own] = saved
    return made


def _thinned(columns: Mapping[str, Numbers]) -> dict[str, list[float | None]]:
    kept = (key for key, values in columns.items() if key == "step" or np.isfinite(values).any())
    return {key: _means(columns[key], MOST_POINTS) for key in kept}


def _means(values: Numbers, most: int) -> list[float | None]:
    """Of equal stretches, each over the values that it has."""
    if not len(values):
        return []
    starts, known = np.arange(0, len(values), -(-len(values) // most)), np.isfinite(values)
    sums, counts = (np.add.reduceat(x, starts) for x in (np.where(known, values, 0), known * 1))
    return [
        float(f"{s / n:.7g}") if n else None
        for s, n in zip(sums.tolist(), counts.tolist(), strict=True)
    ]


def _pair(ends: Any) -> list[float]:
    whole = isinstance(ends, list) and len(ends) == 2 and None not in map(number, ends)
    return ends if whole else [np.nan, np.nan]


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            plain = isinstance(value, str)
            yield (
                prefix + key,
                value if plain else json.dumps(value, ensure_ascii=False, default=str),
            )


def _last_part(name: str | None) -> str:
    return (name or "").rstrip("/").rpartition("/")[2]
