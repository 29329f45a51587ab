"""A sweep's result: one row for each setting, with its mean and interval over seeds."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from etude.core.intervals import t_interval
from etude.runs.best import recent_means, values_of
from etude.runs.evaluated import measures_of_run
from etude.runs.folder import RunFolder
from etude.runs.measures import REWARD, Measure, measure_between
from etude.runs.sweep_grid import SEED, Point
from etude.system import files
from etude.system.text import cell

CSV, JSON, PLOT = "sweep.csv", "sweep.json", "sweep.png"


def tabulate(points: Sequence[Point], out: Path, errors: Mapping[str, str]) -> list[dict[str, Any]]:
    """docs/experiments.md describes the rows. A point in `errors` has no score."""
    by_setting = defaultdict(list)
    for point in points:
        setting = tuple(o for o in point.overrides if o.partition("=")[0] != SEED)
        by_setting[setting].append(point)
    runs = {
        p.name: measures_of_run(RunFolder(out / p.name)) for p in points if p.name not in errors
    }

    def measure_among(chosen: Sequence[Point]) -> Measure | None:
        return measure_between([runs[point.name] for point in chosen if runs.get(point.name)])

    common = measure_among(points)  # None in a sweep across kinds of run
    return [
        _row(seeds, out, errors, common or measure_among(seeds) or REWARD)
        for seeds in by_setting.values()
    ]


def label_of(row: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in row["settings"].items()) or "the recipe"


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    figures = ["measure", "mean", "low", "high", "start", "seeds", "failed", "errors"]
    with (
        files.atomic_write(path) as partial,
        partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        table = csv.writer(file)
        table.writerow([*map(cell, rows[0]["settings"]), *figures])
        for row in rows:
            low, high = row["interval"] or (None, None)
            errors = "\n".join(dict.fromkeys(run["error"] for run in row["runs"] if run["error"]))
            cells = {**row, "low": low, "high": high, "errors": cell(errors)}
            table.writerow([*map(cell, row["settings"].values()), *(cells[key] for key in figures)])


def _row(
    points: Sequence[Point], out: Path, errors: Mapping[str, str], measure: Measure
) -> dict[str, Any]:
    runs, curves, label = [], [], None
    for point in points:
        folder = out / point.name
        error = errors.get(point.name)
        score = None
        if error is None:
            name, curve = _curve(RunFolder(folder), measure)
            if curve:
                label, score = name, curve[max(curve)]
                curves.append(curve)
            else:
                error = "It finished with no score."
        seed = point.settings.get(SEED)
        state = "failed" if error else "finished"
        runs.append(
            {"seed": seed, "folder": str(folder), "state": state, "score": score, "error": error}
        )
    scores = [curve[max(curve)] for curve in curves]
    steps = sorted(set.intersection(*map(set, curves))) if curves else []
    over_seeds = {step: [curve[step] for curve in curves] for step in steps}
    return {
        "settings": {key: value for key, value in points[0].settings.items() if key != SEED},
        "measure": label,
        "note": measure.caution if curves else None,
        "mean": fmean(scores) if scores else None,
        "interval": t_interval(scores),
        "start": fmean(over_seeds[0]) if 0 in over_seeds and len(steps) > 1 else None,
        "seeds": len(scores),
        "failed": len(runs) - len(scores),
        "runs": runs,
        "curve": [
            {"step": step, "mean": fmean(values), "interval": t_interval(values)}
            for step, values in over_seeds.items()
        ],
    }


def _curve(folder: RunFolder, measure: Measure) -> tuple[str, dict[int, float]]:
    """A name for the curve, and the measure by step: in evaluations, or else in training."""
    key = measure.key
    if evals := folder.evals():
        return key, {row["step"]: row[key] for row in evals if row.get(key) is not None}
    values = values_of(folder.metrics(), measure)
    return f"training {key}", recent_means(values, values)
