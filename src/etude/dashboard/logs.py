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
from etude.dashboard.registry import Missing, RunLocation
from etude.dashboard.series import MOST_POINTS, extremes
from etude.runs.columns import MetricColumns, Numbers, number
from etude.runs.folder import CONTROL, EVALUATION, FORMAT, INTERVALS, LOCK, Rows, measure_of
from etude.runs.health import HealthCheck
from etude.runs.masking import masked

SPARK_POINTS = 96
POLICY_FACTS = ("revision", "digest", "device", "dtype")


class Tail:
    def __init__(self, name: str, keeps_rows: bool) -> None:
        self._name, self._keeps_rows = name, keeps_rows
        self._begin()

    def follow(self, place: RunLocation) -> list[str]:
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
        self.columns, self._offset, self._last, self._lines = MetricColumns(), 0, b"", 0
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

    def summary(self, place: RunLocation) -> dict[str, Any]:
        with self._lock:
            return self._read(place)[0]

    def detail(self, place: RunLocation) -> dict[str, Any]:
        with self._lock:
            summary, about, recipe = self._read(place)
            metrics, evals = self._metrics.columns, self._evals.columns
            columns = {key: metrics[key] for key in metrics.keys()}  # noqa: SIM118
            scored = {key: evals[key] for key in evals.keys()}  # noqa: SIM118
            for ends in INTERVALS.values():
                pairs = np.array([_pair(row.get(ends)) for row in self._evals.rows]).reshape(-1, 2)
                scored |= {f"{ends}/low": pairs[:, 0], f"{ends}/high": pairs[:, 1]}
            scores = [_score(row, summary["measure"]) for row in self._evals.rows]
        columns |= _derived(columns)
        drawn, steps = _thinned(columns)
        return summary | {
            "recipe": dict(_flat(recipe)),
            "facts": dict(_flat(_facts(about))),
            "metrics": drawn,
            "metric_steps": steps,
            "evals": _known(scored),
            "scores": scores,
        }

    def _read(self, place: RunLocation) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        notes = [*self._metrics.follow(place), *self._evals.follow(place)]
        about, recipe = (_table(place, name, notes) for name in ("run.json", "recipe.toml"))
        recipe = masked(recipe)
        if (number(about.get("format")) or 0) > FORMAT:
            notes.append("A newer Etude wrote this run, so some of it may not show.")
        metrics, evals, settings = self._metrics.columns, self._evals.rows, dict(_flat(recipe))
        judged: Rows = evals
        try:
            checkup = HealthCheck(metrics, evals, about, recipe)
            judged = checkup.comparable()
            line = checkup.line(signs := checkup.signs())
        except (TypeError, ValueError, AttributeError) as error:
            signs, line = [], "not checked"
            notes.append(f"Its health could not be checked: {describe(error)}.")
        state = place.state or str(about.get("state", "damaged"))
        if state == "running" and not (place.state or _is_locked(place)):
            state = "interrupted"
        if state in ("failed", "damaged") and not signs:
            line = f"the run is {state}" if state == "damaged" else "the run failed"
        failure = place.error or about.get("error")
        keys = metrics.keys()
        measure = measure_of(evals or [dict.fromkeys(keys, 0)])
        steps, log = metrics["step"], place.find("metrics.jsonl") or place.path
        trained = metrics[measure]
        summary = {
            "title": place.title,
            "control": about.get("kind") == CONTROL,
            "evaluation": about.get("kind") == EVALUATION,
            "state": state,
            "error": failure and masked(str(failure)),
            "environment": _last_part(settings.get("env.name")),
            "model": _last_part(settings.get("model.name")),
            "step": int(steps[-1]) if len(steps) else 0,
            "steps": number(recipe.get("steps")),
            "measure": measure,
            "best": _best_evaluation(judged, measure) if evals else _best_step(metrics, measure),
            "spark": [(i, trained[i]) for i in extremes(trained, SPARK_POINTS).tolist()],
            "updated": os.path.getmtime(log) if os.path.exists(log) else None,
            "health": [sign._asdict() for sign in signs],
            "health_line": line,
            "notes": notes,
        }
        return summary, about, recipe


def is_evaluation(place: RunLocation) -> bool:
    """Whether it is a kept evaluation, which has no steps."""
    return bool(_table(place, "run.json", []).get("kind") == EVALUATION)


def _table(place: RunLocation, name: str, notes: list[str]) -> dict[str, Any]:
    try:
        text = place.read(name).decode("utf-8-sig")
        return dict(json.loads(text) if name.endswith(".json") else tomllib.loads(text))
    except InputError as error:
        notes.append(str(error))
    except (ValueError, TypeError, RecursionError):
        notes.append(f"{name} is damaged.")
    return {}


def _is_locked(place: RunLocation) -> bool:
    """A killed run cannot say so, but the system drops its lock."""
    try:
        with place.open(LOCK) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except Missing:
        return False
    except OSError:
        return True
    return False


def _best_at(values: Numbers, measure: str) -> int | None:
    """The latest of equals."""
    if not np.isfinite(values).any():
        return None
    pick = np.nanargmax if measure == "reward" else np.nanargmin
    return len(values) - 1 - int(pick(values[::-1]))


def _best_evaluation(evals: Rows, measure: str) -> dict[str, Any] | None:
    at = _best_at(np.array([number(row.get(measure)) for row in evals], float), measure)
    return None if at is None else _score(evals[at], measure) | {"evaluated": True}


def _best_step(metrics: MetricColumns, measure: str) -> dict[str, Any] | None:
    if (at := _best_at(metrics[measure], measure)) is None:
        return None
    return {"value": metrics[measure][at], "step": int(metrics["step"][at]), "evaluated": False}


def _score(row: Mapping[str, Any], measure: str) -> dict[str, Any]:
    """An evaluation's score, and what must be shown beside it."""
    ends = _pair(row.get(INTERVALS[measure]))
    counts = ("tasks", "episodes", "failed", "missing", "unscored", "truncated")
    return {
        "step": row["step"],
        "value": number(row.get(measure)),
        "interval": ends if np.isfinite(ends).all() else None,
        **{key: number(row.get(key)) for key in counts},
    }


def _facts(about: Mapping[str, Any]) -> dict[str, Any]:
    """What sets runs apart besides their recipes."""
    facts = {
        "hash of the data": about.get("data"),
        "version of the environment": about.get("environment"),
        "version of the algorithm": about.get("algorithm"),
        "version": about.get("versions"),
    }
    policies = about.get("policies")
    for name, own in policies.items() if isinstance(policies, dict) else ():
        if isinstance(own, dict):
            facts[f"policy {name}"] = {k: own[k] for k in POLICY_FACTS if own.get(k)}
    return {key: value for key, value in facts.items() if value}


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


def _known(columns: Mapping[str, Numbers]) -> dict[str, list[float | None]]:
    return {
        key: np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]
        for key, values in columns.items()
        if key == "step" or np.isfinite(values).any()
    }


def _thinned(columns: Mapping[str, Numbers]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values to draw. In a long run each key keeps steps of its own, which come second."""
    if len(columns.get("step", ())) <= MOST_POINTS:
        return _known(columns), {}
    kept = {key: at for key, values in columns.items() if len(at := extremes(values))}
    steps = columns["step"].astype(int)
    return (
        {key: columns[key][at].tolist() for key, at in kept.items()},
        {key: steps[at].tolist() for key, at in kept.items()},
    )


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
