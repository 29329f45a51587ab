"""Comparing two evaluations: B minus A, the tasks that changed, and how the two were set up."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from etude.core.errors import InputError
from etude.core.intervals import Z, paired_interval, t_quantile, unpaired_interval
from etude.runs import versions
from etude.runs.evaluated import Evaluated
from etude.runs.folder import CONTROL, EVALUATION, RunFolder, split_run_name
from etude.runs.masking import masked
from etude.runs.pairing import pair_tasks
from etude.runs.recipes import flatten, read_table
from etude.runs.stages import common_evaluation


def compare(a: str, b: str) -> dict[str, Any]:
    """Compare two of: a folder, RUN@STEP or RUN@best. docs/experiments.md describes the result."""
    first, second = map(Evaluated.open, _common_evaluations(a, b))
    is_control = first.about.get("kind") == CONTROL
    if is_control != (second.about.get("kind") == CONTROL):
        raise InputError(f"Only one of {a} and {b} is a control run, so they share no tasks.")
    if first.measure != second.measure:
        raise InputError(
            f"{a} was judged by {first.measure}, and {b} by {second.measure}. Score both on the "
            "same tasks with `etude eval RECIPE model.name=RUN --out DIR`, and compare those."
        )
    if is_control:
        result = _unpaired(first, second, "A control run keeps only the mean of its episodes")
    elif first.measure not in ("reward", "accuracy"):
        result = _unpaired(first, second, f"A run keeps only the mean {first.measure}")
    elif not (first.episodes_file.exists() and second.episodes_file.exists()):
        result = _unpaired(first, second, "An evaluation's episodes are gone")
    else:
        result = _paired(first, second)
    differs = _differs(first, second)
    result["notes"] += _cautions(first, second, {row["key"] for row in differs})
    return {"measure": first.measure, **result, "differs": differs}


def _common_evaluations(a: str, b: str) -> tuple[str, str]:
    """The names, or the common evaluation of each that is a stage and meets an evaluation."""
    found = []
    for name in (a, b):
        path, which = split_run_name(name)
        is_evaluation = (
            RunFolder(path).exists() and RunFolder(path).about().get("kind") == EVALUATION
        )
        found.append(None if which else path if is_evaluation else common_evaluation(path))
    return (str(found[0]), str(found[1])) if all(found) else (a, b)


def _paired(a: Evaluated, b: Evaluated) -> dict[str, Any]:
    (a_tasks, a_counts), (b_tasks, b_counts) = a.tasks(beside=b), b.tasks(beside=a)
    shared = pair_tasks(a_tasks, b_tasks, same_data=a.data is not None and a.data == b.data)
    if not shared:
        raise InputError(
            f"{a.folder.path} and {b.folder.path} have no task in common, of {len(a_tasks):,} and "
            f"{len(b_tasks):,}. Evaluate both on the same data."
        )
    rows: list[dict[str, Any]] = [
        {
            "task_id": first.task_id,
            "part": first.part,
            "a": first.score,
            "b": second.score,
            "a_episodes": first.lines,
            "b_episodes": second.lines,
        }
        for first, second in shared
        if first.score is not None and second.score is not None
    ]
    if not rows:
        raise InputError(f"No task was scored in both {a.folder.path} and {b.folder.path}.")
    before, after = [row["a"] for row in rows], [row["b"] for row in rows]
    changed = [row for row in rows if not math.isclose(row["a"], row["b"], abs_tol=1e-12)]
    changed.sort(key=lambda row: -abs(row["b"] - row["a"]))
    only_a, only_b = len(a_tasks) - len(shared), len(b_tasks) - len(shared)
    unscored = len(shared) - len(rows)
    notes = []
    if only_a or only_b:
        notes.append(f"{only_a:,} tasks are only in A and {only_b:,} only in B, and are left out.")
    if unscored:
        notes.append(f"{unscored:,} shared tasks have no score in A or in B, and are left out.")
    return {
        "difference": fmean(after) - fmean(before),
        "interval": paired_interval(before, after),
        "paired": True,
        "tasks": len(rows),
        "only_a": only_a,
        "only_b": only_b,
        "unscored": unscored,
        "a": _side(a, fmean(before)) | a_counts,
        "b": _side(b, fmean(after)) | b_counts,
        "won": [row for row in changed if row["b"] > row["a"]],
        "lost": [row for row in changed if row["b"] < row["a"]],
        "notes": notes,
    }


def _unpaired(a: Evaluated, b: Evaluated, reason: str) -> dict[str, Any]:
    name = a.measure
    if a.data != b.data:
        raise InputError(
            f"{a.folder.path} and {b.folder.path} were evaluated on different data. {reason}, so "
            "the tasks that they share cannot be picked out. Evaluate both on the same data."
        )
    before, after = a.row[name], b.row[name]
    a_ends, b_ends = _student_interval(a), _student_interval(b)
    notes = [f"{reason}, so the two are compared as independent samples."]
    if a.row.get("tasks") != b.row.get("tasks"):
        notes.append(f"A's mean is over {a.row['tasks']:,} tasks, and B's over {b.row['tasks']:,}.")
    return {
        "difference": after - before,
        "interval": unpaired_interval(before, a_ends, after, b_ends) if a_ends and b_ends else None,
        "paired": False,
        "tasks": 0,
        "only_a": 0,
        "only_b": 0,
        "unscored": 0,
        "a": _side(a, before) | {"episodes": a.row["episodes"]},
        "b": _side(b, after) | {"episodes": b.row["episodes"]},
        "won": [],
        "lost": [],
        "notes": notes,
    }


def _student_interval(evaluated: Evaluated) -> list[float] | None:
    """The stored normal interval, widened to Student's, which holds for few tasks too."""
    row, name = evaluated.row, evaluated.measure
    if not (ends := row.get(f"{name}_interval")):
        return None
    scale = t_quantile(row.get("tasks", row["episodes"]) - 1) / Z
    return [row[name] + scale * (end - row[name]) for end in ends]


def _side(evaluated: Evaluated, score: float) -> dict[str, Any]:
    return {"folder": str(evaluated.folder.path), "step": evaluated.step, "score": score}


def _differs(a: Evaluated, b: Evaluated) -> list[dict[str, Any]]:
    if not (a.about and b.about):
        return []
    before, after = _setup(a), _setup(b)
    if versions.same(a.about.get("environment"), b.about.get("environment")):
        del before["environment"], after["environment"]
    # Where only one recorded a hash, the other may well have had the same.
    unknown = {k for k in before.keys() ^ after.keys() if k.startswith(("weights.", "contents."))}
    return [
        {"key": key, "a": masked(before.get(key), key), "b": masked(after.get(key), key)}
        for key in before | after
        if before.get(key) != after.get(key) and key not in unknown and _bears_on(key, a, b)
    ]


def _bears_on(key: str, a: Evaluated, b: Evaluated) -> bool:
    """Whether a setting matters here. Training data plays no part in an evaluation alone."""
    return key != "data.train" or EVALUATION not in (a.about.get("kind"), b.about.get("kind"))


def _setup(evaluated: Evaluated) -> dict[str, Any]:
    """Its recipe by dotted keys, and the hashes of its data, code and starting weights."""
    about, recipe = evaluated.about, evaluated.folder.recipe_file
    setup = flatten(read_table(recipe)) if recipe.exists() else {}
    setup |= flatten({"data": about.get("data", {}), "code": about.get("algorithm", {})})
    for name, facts in about.get("policies", {}).items():
        if weights := facts.get("digest") or facts.get("revision"):
            setup[f"weights.{name}"] = weights
    setup |= {f"contents.{key}": value for key, value in about.get("contents", {}).items()}
    return setup | {"environment": about.get("environment")}


def _cautions(a: Evaluated, b: Evaluated, differing: set[str]) -> Sequence[str]:
    notes = []
    if "environment" in differing:
        notes.append("The environment's version differs, so the same reply may score differently.")
    for label, side in (("A", a), ("B", b)):
        if not side.about:
            notes.append(f"{label} holds only episodes, so its recipe is unknown.")
        elif any(side.step <= change for change in side.folder.changes()):
            notes.append(f"{label} was scored by earlier code than its run now records.")
    return notes
