"""A run's logs, followed as they grow. What is damaged becomes a note on the page."""

import fcntl
import json
import os
import threading
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etude.core.errors import InputError, describe
from etude.dashboard.registry import Missing, RunLocation
from etude.runs.best import best_evaluation, bests_of, recent_means, recent_steps, values_of
from etude.runs.folder import CHANGES, CONTROL, EVALUATION, FORMAT, LOCK, RunFolder
from etude.runs.health import health_check
from etude.runs.masking import masked
from etude.runs.measures import REWARD, SUCCESS, Measure, Rows, measure_of, training_measure
from etude.runs.recipes import flatten
from etude.runs.series import MAX_POINTS, MetricColumns, Numbers, extremes, number
from etude.system.files import JsonLine, scan_lines

SPARK_POINTS = 96
INTERVAL = "_interval"
POLICY_FACTS = ("revision", "digest", "device", "dtype")


class LogFollower:
    """Follows metrics.jsonl or evals.jsonl as it grows, reading each line once."""

    def __init__(self, name: str, keeps_rows: bool) -> None:
        self._name, self._keeps_rows = name, keeps_rows
        self._restart()

    def follow(self, location: RunLocation) -> list[str]:
        """Read what is new. Returns notes for the page, about what could not be read."""
        try:
            file = location.open(self._name)
        except Missing as error:
            self._restart()
            return [str(error)] if os.path.lexists(location.path / self._name) else []
        notes = []
        with file:
            file.seek(self._last.end - len(self._last.raw))
            if file.read(len(self._last.raw)) != self._last.raw:  # a resume has cut it back
                self._restart()
            for line in scan_lines(file, self._last.end):
                self._add(line)
            if file.tell() > self._last.end:
                notes.append(f"The last line of {self._name} is unfinished, and is left out.")
        if damaged := self._damaged:
            more = f" and {len(damaged) - 1:,} more are" if len(damaged) > 1 else " is"
            notes.append(f"Line {damaged[0]:,} of {self._name}{more} damaged, and left out.")
        return notes

    def _restart(self) -> None:
        self.columns = MetricColumns()
        self.rows: list[dict[str, Any]] = []
        self._last = JsonLine(b"", 0)
        self._line_count = 0
        self._damaged: list[int] = []

    def _add(self, line: JsonLine) -> None:
        self._last = line
        self._line_count += 1
        row = line.parse()
        if row and type(row.get("step")) is int:
            self.columns.add(row)
            if self._keeps_rows:
                self.rows.append(row)
        elif line.raw.strip():
            self._damaged.append(self._line_count)


class RunLogs:
    """A run's summary and its charts' data. Any request's thread may call it."""

    def __init__(self) -> None:
        self._metrics = LogFollower("metrics.jsonl", False)
        self._evals = LogFollower("evals.jsonl", True)
        self._lock = threading.Lock()

    def summary(self, location: RunLocation) -> dict[str, Any]:
        with self._lock:
            return self._read(location)[0]

    def detail(self, location: RunLocation) -> dict[str, Any]:
        with self._lock:
            summary, about, recipe = self._read(location)
            metrics, evals = self._metrics.columns, self._evals.columns
            columns = {key: metrics[key] for key in metrics}
            eval_columns = {key: evals[key] for key in evals}
            for ends in {key for row in self._evals.rows for key in row if key.endswith(INTERVAL)}:
                pairs = np.array([_pair(row.get(ends)) for row in self._evals.rows]).reshape(-1, 2)
                eval_columns |= {f"{ends}/low": pairs[:, 0], f"{ends}/high": pairs[:, 1]}
            measure = measure_of(self._evals.rows)
            scores = [_score(row, measure) for row in self._evals.rows]
        columns |= _derived(columns)
        drawn, steps = _thinned(columns)
        return summary | {
            "recipe": _as_text(recipe),
            "facts": _as_text(_facts(about)),
            "metrics": drawn,
            "metric_steps": steps,
            "evals": _as_lists(eval_columns),
            "scores": scores,
        }

    def _read(self, location: RunLocation) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        notes = [*self._metrics.follow(location), *self._evals.follow(location)]
        about, recipe = (_table(location, name, notes) for name in ("run.json", "recipe.toml"))
        recipe = masked(recipe)
        if (number(about.get("format")) or 0) > FORMAT:
            notes.append("A newer Etude wrote this run, so some of it may not show.")
        metrics, evals = self._metrics.columns, self._evals.rows
        settings = _as_text(recipe)
        try:
            health = health_check(metrics, evals, about, recipe)
            warnings = health.warnings()
            line = health.line(warnings)
        except (TypeError, ValueError, AttributeError) as error:
            warnings, line = [], "not checked"
            notes.append(f"Its health could not be checked: {describe(error)}.")
        state = location.state or str(about.get("state", "damaged"))
        if state == "running" and not (location.state or _is_locked(location)):
            state = "interrupted"
        if state in ("failed", "damaged") and not warnings:
            line = f"the run is {state}" if state == "damaged" else "the run failed"
        failure = location.error or about.get("error")
        is_stored = about.get("kind") == EVALUATION
        rows = evals or [dict.fromkeys(metrics, 1)]
        measure, drawn = measure_of(rows), training_measure(rows)
        best = None
        try:
            if measure.sign or is_stored:
                best = _best(location, evals, metrics, about.get(CHANGES, ()), measure)
        except (TypeError, ValueError, KeyError, ArithmeticError) as error:
            notes.append(f"Its best step could not be found: {describe(error)}.")
        steps = metrics["step"]
        log = location.find("metrics.jsonl") or location.path
        trained = metrics[drawn.key]
        summary = {
            "title": location.title,
            "control": about.get("kind") == CONTROL,
            "evaluation": is_stored,
            "state": state,
            "error": failure and masked(str(failure)),
            "environment": _last_part(settings.get("env.name")),
            "model": _last_part(settings.get("model.name")),
            "step": int(steps[-1]) if len(steps) else 0,
            "steps": number(recipe.get("steps")),
            "measure": measure.key,
            "measure_title": measure.title,
            "headlines": [
                {"key": own.key, "title": own.title, "ends": own.interval_key}
                for own in ([drawn, REWARD] if drawn == SUCCESS else [drawn])
            ],
            "best": best,
            "spark": [(i, trained[i]) for i in extremes(trained, SPARK_POINTS).tolist()],
            "updated": os.path.getmtime(log) if os.path.exists(log) else None,
            "health": [warning._asdict() for warning in warnings],
            "health_line": line,
            "notes": notes,
        }
        return summary, about, recipe


def is_evaluation(location: RunLocation) -> bool:
    """Whether it is a stored evaluation, which has no steps."""
    return bool(_table(location, "run.json", []).get("kind") == EVALUATION)


def _table(location: RunLocation, name: str, notes: list[str]) -> dict[str, Any]:
    try:
        text = location.read(name).decode("utf-8-sig")
        return dict(json.loads(text) if name.endswith(".json") else tomllib.loads(text))
    except InputError as error:
        notes.append(str(error))
    except (ValueError, TypeError, RecursionError):
        notes.append(f"{name} is damaged.")
    return {}


def _is_locked(location: RunLocation) -> bool:
    """Whether a process holds the run's lock. A killed run still says "running" in run.json."""
    try:
        with location.open(LOCK) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except Missing:
        return False
    except OSError:
        return True
    return False


def _best(
    location: RunLocation,
    evals: Rows,
    metrics: MetricColumns,
    changes: Sequence[int],
    measure: Measure,
) -> dict[str, Any] | None:
    """The score of the step that `RUN@best` names. With no checkpoint yet, of the latest."""
    saved = list(RunFolder(location.path).checkpoints()) if location.find("checkpoints") else []
    if evals:
        if (step := best_evaluation(evals, changes, saved)) is None:
            return None
        values = {} if changes else values_of(evals, measure)
        below_start = 0 in values and measure.sign * (values[0] - values[step]) > 0
        row = next(row for row in reversed(evals) if row["step"] == step)
        return _score(row, measure) | {"evaluated": True, "below_start": below_start}
    steps = metrics["step"]
    saved = saved or [int(step) for step in steps[-1:]]
    needed = np.isin(steps, recent_steps(*saved))
    rows = [metrics.row(index) for index in np.flatnonzero(needed).tolist()]
    if (step := max(bests_of(saved, [], lambda: rows, changes), default=None)) is None:
        return None
    value = recent_means(values_of(rows, measure), [step])[step]
    return {"value": value, "step": step, "evaluated": False}


def _score(row: Mapping[str, Any], measure: Measure) -> dict[str, Any]:
    """An evaluation's score, and what must be shown beside it."""
    ends = _pair(row.get(measure.interval_key))
    counts = ("tasks", "episodes", "failed", "missing", "unscored", "truncated")
    return {
        "step": row["step"],
        "value": number(row.get(measure.key)),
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
    if isinstance(policies, dict):
        for name, policy in policies.items():
            if isinstance(policy, dict):
                facts[f"policy {name}"] = {k: policy[k] for k in POLICY_FACTS if policy.get(k)}
    return {key: value for key, value in facts.items() if value}


def _derived(columns: Mapping[str, Numbers]) -> dict[str, Numbers]:
    """The series that are computed from the logged ones."""

    def of(key: str) -> Numbers:
        return columns.get(key, np.full(len(columns.get("step", ())), np.nan))

    with np.errstate(all="ignore"):
        derived = {f"share/{key}": of(key) / of("episodes") for key in ("truncated", "unscored")}
        derived["time/learning"] = of("seconds") - of("learner_wait")
        derived["time/sampling"] = of("learner_wait") - np.nan_to_num(of("env_seconds"))
        for key in (key for key in columns if key.partition("/")[0] == "tokens_flat"):
            suffix = key.removeprefix("tokens_flat")
            saved = of(key) - of("tokens_skipped" + suffix) - of("tokens_computed" + suffix)
            derived["tokens_saved" + suffix] = saved
    return derived


def _as_lists(columns: Mapping[str, Numbers]) -> dict[str, list[float | None]]:
    return {
        key: np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]
        for key, values in columns.items()
        if key == "step" or np.isfinite(values).any()
    }


def _thinned(columns: Mapping[str, Numbers]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values to draw. In a long run each key keeps steps of its own, which come second."""
    if len(columns.get("step", ())) <= MAX_POINTS:
        return _as_lists(columns), {}
    indices = {key: extremes(values) for key, values in columns.items()}
    indices = {key: at for key, at in indices.items() if len(at)}
    steps = columns["step"].astype(int)
    return (
        {key: columns[key][at].tolist() for key, at in indices.items()},
        {key: steps[at].tolist() for key, at in indices.items()},
    )


def _pair(ends: Any) -> list[float]:
    whole = isinstance(ends, list) and len(ends) == 2 and None not in map(number, ends)
    return ends if whole else [np.nan, np.nan]


def _as_text(table: Mapping[str, Any]) -> dict[str, str]:
    """A nested table's values as text, by their dotted keys."""
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for key, value in flatten(table).items()
    }


def _last_part(name: str | None) -> str:
    return (name or "").rstrip("/").rpartition("/")[2]
