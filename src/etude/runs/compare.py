"""Comparing two evaluations: B minus A, the tasks that changed, and how the two were set up."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from etude.core.errors import InputError, suggest
from etude.core.intervals import (
    Z,
    interval,
    paired_interval,
    t_quantile,
    unpaired_interval,
    with_seeds,
)
from etude.runs import versions
from etude.runs.evaluated import METRIC, Evaluated
from etude.runs.folder import CONTROL, EVALUATION, RunFolder, split_run_name
from etude.runs.masking import masked
from etude.runs.pairing import ScoredTask, pair_tasks
from etude.runs.recipes import flatten, read_table
from etude.runs.stages import common_evaluation

OF_A_SEED = ("seed", "model.name", "weights.", "data.train")
"""How the settings begin that may differ between the seeds of one side."""

Table = Sequence[Sequence[float]]
"""A value for each task, and in it for each seed."""


def compare(
    a: str | Sequence[str], b: str | Sequence[str], measure: str | None = None
) -> dict[str, Any]:
    """Compare two of: a folder, RUN@STEP, RUN@best, or a list of those with one for each seed.

    docs/experiments.md describes the result.
    """
    a_names, b_names = ([side] if isinstance(side, str) else list(side) for side in (a, b))
    if not (a_names and b_names):
        raise InputError("Each side of a comparison needs at least one run or evaluation.")
    names = [*a_names, *b_names]
    opened = [_scored_by(Evaluated.open(name), measure) for name in _common_evaluations(names)]
    for name, other in zip(names[1:], opened[1:], strict=True):
        _check_alike(opened[0], other, names[0], name)
    a_side, b_side = opened[: len(a_names)], opened[len(a_names) :]
    first, second = a_side[0], b_side[0]
    if not (reason := _why_unpaired(opened)):
        result = _paired(a_side, b_side)
    elif len(opened) == 2:
        result = _unpaired(first, second, reason)
    else:
        raise InputError(f"{reason}, so seeds cannot be paired. `etude sweep` gives their mean.")
    differs = _differs(first, second)
    result["notes"] += _cautions(first, second, {row["key"] for row in differs})
    result["notes"] += [*_check_seeds("A", a_side), *_check_seeds("B", b_side)]
    return {"measure": first.measure, **result, "differs": differs}


def _scored_by(evaluated: Evaluated, measure: str | None) -> Evaluated:
    if measure is None:
        return evaluated
    known = [key for key in evaluated.row if key == "reward" or key.startswith(METRIC)]
    known = [key for key in known if not key.endswith("_interval")]
    if evaluated.about and measure not in (*known, evaluated.measure):
        raise InputError(
            f"{evaluated.folder.path} has no measure {measure!r}. {suggest(measure, known)}"
        )
    return replace(evaluated, chosen=measure)


def _check_alike(a: Evaluated, b: Evaluated, a_name: str, b_name: str) -> None:
    if (a.about.get("kind") == CONTROL) != (b.about.get("kind") == CONTROL):
        raise InputError(
            f"Only one of {a_name} and {b_name} is a control run, so they share no tasks."
        )
    if a.measure != b.measure:
        raise InputError(
            f"{a_name} was judged by {a.measure}, and {b_name} by {b.measure}. Score both on the "
            "same tasks with `etude eval RECIPE model.name=RUN --out DIR`, and compare those."
        )


def _check_seeds(label: str, side: Sequence[Evaluated]) -> list[str]:
    """Refuse a run that is named twice, and note seeds that differ in more than their seed."""
    if len({evaluated.folder.path.resolve() for evaluated in side}) < len(side):
        raise InputError(f"{label} names one run twice. Each seed must be a run of its own.")
    keys = {row["key"] for other in side[1:] for row in _differs(side[0], other)}
    if others := sorted(key for key in keys if not key.startswith(OF_A_SEED)):
        return [f"The seeds of {label} also differ in {', '.join(others)}."]
    return []


def _why_unpaired(opened: Sequence[Evaluated]) -> str | None:
    measure = opened[0].measure
    if opened[0].about.get("kind") == CONTROL:
        return "A control run keeps only the mean of its episodes"
    if not measure.startswith(("reward", "accuracy", METRIC)):
        return f"A run keeps only the mean {measure}"
    if not all(evaluated.episodes_file.exists() for evaluated in opened):
        return "An evaluation's episodes are gone"
    return None


def _common_evaluations(names: Sequence[str]) -> Sequence[str]:
    """The names, or the common evaluation of each that is a stage and meets an evaluation."""
    found = []
    for name in names:
        path, which = split_run_name(name)
        is_evaluation = (
            RunFolder(path).exists() and RunFolder(path).about().get("kind") == EVALUATION
        )
        found.append(None if which else path if is_evaluation else common_evaluation(path))
    return list(map(str, found)) if all(found) else names


def _paired(a: Sequence[Evaluated], b: Sequence[Evaluated]) -> dict[str, Any]:
    opened, split = [*a, *b], len(a)
    read = [own.tasks(beside=[o for o in opened if o is not own]) for own in opened]
    shared = _shared(opened, [tasks for tasks, _ in read])
    scored = [tasks for tasks in shared if all(task.score is not None for task in tasks)]
    if not scored:
        raise InputError(f"No task was scored in both {a[0].folder.path} and {b[0].folder.path}.")
    scores = [[task.score or 0.0 for task in tasks] for tasks in scored]
    before, after = [own[:split] for own in scores], [own[split:] for own in scores]
    rows: list[dict[str, Any]] = [
        {
            "task_id": tasks[0].task_id,
            "part": tasks[0].part,
            "a": fmean(own[:split]),
            "b": fmean(own[split:]),
            "a_episodes": tasks[0].lines,
            "b_episodes": tasks[split].lines,
        }
        for tasks, own in zip(scored, scores, strict=True)
    ]
    changed = [row for row in rows if not math.isclose(row["a"], row["b"], abs_tol=1e-12)]
    changed.sort(key=lambda row: -abs(row["b"] - row["a"]))
    counts = [len(tasks) - len(shared) for tasks, _ in read]
    only_a, only_b, unscored = max(counts[:split]), max(counts[split:]), len(shared) - len(rows)
    notes = []
    if only_a or only_b:
        notes.append(f"{only_a:,} tasks are only in A and {only_b:,} only in B, and are left out.")
    if unscored:
        notes.append(f"{unscored:,} shared tasks have no score in A or in B, and are left out.")
    return _difference(before, after) | {
        "paired": True,
        "tasks": len(rows),
        "only_a": only_a,
        "only_b": only_b,
        "unscored": unscored,
        "a": _paired_side(a, before, [counts for _, counts in read[:split]]),
        "b": _paired_side(b, after, [counts for _, counts in read[split:]]),
        "steps": _steps(scored, split),
        "won": [row for row in changed if row["b"] > row["a"]],
        "lost": [row for row in changed if row["b"] < row["a"]],
        "notes": notes,
    }


def _shared(
    opened: Sequence[Evaluated], tasks: Sequence[Sequence[ScoredTask]]
) -> list[list[ScoredTask]]:
    """Each task that all the evaluations have, as each of them scored it."""
    first, shared = opened[0], [[task] for task in tasks[0]]
    for other, own in zip(opened[1:], tasks[1:], strict=True):
        same_data = first.data is not None and first.data == other.data
        partners = dict(pair_tasks(tasks[0], own, same_data))
        shared = [[*row, partners[row[0]]] for row in shared if row[0] in partners]
        if not shared:
            raise InputError(
                f"{first.folder.path} and {other.folder.path} have no task in common, of "
                f"{len(tasks[0]):,} and {len(own):,}. Evaluate both on the same data."
            )
    return shared


def _difference(a: Table, b: Table) -> dict[str, Any]:
    before, after = list(map(fmean, a)), list(map(fmean, b))
    difference, ends = fmean(after) - fmean(before), paired_interval(before, after)
    return {
        "difference": difference,
        "interval": with_seeds(difference, ends, _by_seed(a), _by_seed(b)),
    }


def _by_seed(table: Table) -> list[float]:
    return [fmean(column) for column in zip(*table, strict=True)]


def _paired_side(
    side: Sequence[Evaluated], table: Table, counts: Sequence[dict[str, int]]
) -> dict[str, Any]:
    by_task, by_seed = list(map(fmean, table)), _by_seed(table)
    score, ends = fmean(by_task), interval(by_task)
    return (
        _side(side[0], score)
        | {key: sum(own[key] for own in counts) for key in counts[0]}
        | {"interval": ends and with_seeds(score, ends, by_seed), "seeds": by_seed}
    )


def _steps(shared: Sequence[Sequence[ScoredTask]], split: int) -> dict[str, Any] | None:
    """Each side's steps at a task, over the tasks that every evaluation played to the end."""
    known = [[task.steps for task in tasks if task.steps is not None] for tasks in shared]
    if not (steps := [own for own in known if len(own) == len(shared[0])]):
        return None
    a, b = [own[:split] for own in steps], [own[split:] for own in steps]
    return {"a": fmean(_by_seed(a)), "b": fmean(_by_seed(b))} | _difference(a, b)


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
        "a": _side(a, before) | {"episodes": a.row["episodes"], "interval": a_ends},
        "b": _side(b, after) | {"episodes": b.row["episodes"], "interval": b_ends},
        "steps": None,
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
    folder = str(evaluated.folder.path)
    return {"folder": folder, "step": evaluated.step, "score": score, "seeds": [score]}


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
