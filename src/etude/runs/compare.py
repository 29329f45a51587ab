"""Comparing two evaluations: B minus A, the tasks that changed, and how the two were set up."""

import math
import os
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
from etude.runs.evaluated import Evaluated, measures_of_run
from etude.runs.folder import CONTROL, EVALUATION, RunFolder, split_run_name
from etude.runs.masking import masked
from etude.runs.measures import (
    ACCURACY,
    MATCH_SCORE,
    METRIC,
    RATING,
    REWARD,
    Measure,
    measure_between,
    measures_in,
)
from etude.runs.pairing import ScoredTask, pair_tasks
from etude.runs.reader import Reader
from etude.runs.recipes import flatten, read_table
from etude.runs.stages import common_evaluation

OF_A_SEED = ("seed", "model.name", "weights.", "data.train")
"""How the settings begin that may differ between the seeds of one side."""

Named = str | os.PathLike[str] | Reader
Table = Sequence[Sequence[float]]
"""A value for each task, and in it for each seed."""


def compare(
    a: Named | Sequence[Named], b: Named | Sequence[Named], measure: str | None = None
) -> dict[str, Any]:
    """B minus A, task by task. Each is an evaluation's folder, RUN, RUN@STEP or RUN@best.

    A list of those has one for each seed. `measure` is a key of evals.jsonl, such as `reward` or
    `env/NAME`. docs/experiments.md describes the result.
    """
    a_names, b_names = _names(a), _names(b)
    if not (a_names and b_names):
        raise InputError("Each side of a comparison needs at least one run or evaluation.")
    opened = [Evaluated.open(name) for name in _common_evaluations([*a_names, *b_names])]
    for other in opened[1:]:
        if (opened[0].about.get("kind") == CONTROL) != (other.about.get("kind") == CONTROL):
            raise InputError(
                f"Only one of {opened[0].folder.path} and {other.folder.path} is a control run, "
                "so they share no tasks."
            )
    chosen = _named_measure(opened, measure) if measure else _usual_measure(opened)
    opened = [replace(evaluated, measure=chosen) for evaluated in opened]
    a_side, b_side = opened[: len(a_names)], opened[len(a_names) :]
    first, second = a_side[0], b_side[0]
    reason = _why_unpaired(opened)
    result = _unpaired(a_side, b_side, reason) if reason else _paired(a_side, b_side)
    differs = _differs(first, second)
    result["notes"] += _cautions(first, second, {row["key"] for row in differs})
    result["notes"] += [*_check_seeds("A", a_side), *_check_seeds("B", b_side)]
    return {
        "measure": chosen.key,
        "higher_is_better": chosen.sign > 0 if chosen.sign else None,
        **result,
        "differs": differs,
    }


def _names(side: Named | Sequence[Named]) -> list[str]:
    runs = [side] if isinstance(side, str | os.PathLike | Reader) else side
    return [os.fspath(run.path if isinstance(run, Reader) else run) for run in runs]


def _usual_measure(opened: Sequence[Evaluated]) -> Measure:
    runs = {own.folder.path: measures_of_run(own.folder) for own in opened if own.about}
    if measure := measure_between([*runs.values()]):
        return measure
    judged = (f"{path} was judged by {next(iter(own), REWARD).key}" for path, own in runs.items())
    raise InputError(
        f"{', and '.join(judged)}. Score each on the same tasks with `etude eval RECIPE "
        "model.name=RUN --out DIR`, and compare those."
    )


def _named_measure(opened: Sequence[Evaluated], key: str) -> Measure:
    """A folder that holds only episodes has no rows, so it is taken to have any measure."""
    for evaluated in opened:
        if evaluated.about and key not in (known := measures_in([evaluated.row])):
            raise InputError(
                f"{evaluated.folder.path} has no measure {key!r}. {suggest(key, known)}"
            )
    rows = [row for evaluated in opened for row in evaluated.folder.evals()]
    return measures_in([*rows, {key: 0}]).get(key) or Measure(key, 0, key)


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
    if not measure.key.startswith((REWARD.key, ACCURACY.key, METRIC)):
        return f"A run keeps its {measure.key} only as a whole"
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


def _unpaired(a: Sequence[Evaluated], b: Sequence[Evaluated], reason: str) -> dict[str, Any]:
    first, second = a[0], b[0]
    for other in (*a, *b):
        if other.data != first.data:
            raise InputError(
                f"{first.folder.path} and {other.folder.path} were evaluated on different data. "
                f"{reason}, so the tasks that they share cannot be picked out. Evaluate both on "
                "the same data."
            )
        if other.row.get(other.measure.key) is None:
            raise InputError(
                f"{other.folder.path} has no {other.measure.key} at step {other.step}."
            )
    before, after = _unpaired_side(a), _unpaired_side(b)
    notes = [f"{reason}, so the two are compared as independent samples."]
    if first.row.get("tasks") != second.row.get("tasks"):
        notes.append(
            f"A's mean is over {first.row['tasks']:,} tasks, and B's over {second.row['tasks']:,}."
        )
    ends = None
    if before["interval"] and after["interval"]:
        ends = unpaired_interval(
            before["score"], before["interval"], after["score"], after["interval"]
        )
    return {
        "difference": after["score"] - before["score"],
        "interval": ends,
        "paired": False,
        "tasks": 0,
        "only_a": 0,
        "only_b": 0,
        "unscored": 0,
        "a": before,
        "b": after,
        "steps": None,
        "won": [],
        "lost": [],
        "notes": notes,
    }


def _unpaired_side(side: Sequence[Evaluated]) -> dict[str, Any]:
    """The seeds share their tasks, so more of them do not narrow the interval over tasks."""
    seeds = [evaluated.row[evaluated.measure.key] for evaluated in side]
    score, known = fmean(seeds), [own for own in map(_student_interval, side) if own]
    ends = with_seeds(score, _by_seed(known), seeds) if len(known) == len(side) else None
    episodes = sum(evaluated.episodes for evaluated in side)
    return _side(side[0], score) | {"episodes": episodes, "interval": ends, "seeds": seeds}


def _student_interval(evaluated: Evaluated) -> list[float] | None:
    """The stored normal interval, widened to Student's, which holds for few tasks too."""
    row, measure = evaluated.row, evaluated.measure
    ends: list[float] | None = row.get(measure.interval_key)
    if not ends or measure in (RATING, MATCH_SCORE):  # those are over games
        return ends
    scale = t_quantile(row.get("tasks", row["episodes"]) - 1) / Z
    return [row[measure.key] + scale * (end - row[measure.key]) for end in ends]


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
    notes = [a.measure.caution] if a.measure.caution else []
    if "environment" in differing:
        notes.append("The environment's version differs, so the same reply may score differently.")
    for label, side in (("A", a), ("B", b)):
        if not side.about:
            notes.append(f"{label} holds only episodes, so its recipe is unknown.")
        elif any(side.step <= change for change in side.folder.changes()):
            notes.append(f"{label} was scored by earlier code than its run now records.")
    return notes
