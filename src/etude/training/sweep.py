"""Refusing a sweep's points before any of them runs. No model is loaded."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from etude.algorithms.custom import Function, find_custom
from etude.envs.workload import Workload
from etude.runs.folder import RunFolder
from etude.runs.sweep import naming
from etude.runs.sweep_grid import Point
from etude.training import checks, resume, stored_evaluation
from etude.training.config import Recipe
from etude.training.launch import workload_of
from etude.training.offline import to_score


def workloads_of(
    points: Sequence[Point], recipes: Sequence[Recipe], trains: bool
) -> list[Workload]:
    """Each point's tasks, checked against its recipe. Points with the same `[env]` share them."""
    loaded: dict[tuple[str, str], Workload] = {}
    workloads = []
    for point, recipe in zip(points, recipes, strict=True):
        with naming(point):
            if (key := (repr(recipe.env), recipe.algorithm.learns_from)) not in loaded:
                loaded[key] = workload_of(recipe)
            workloads.append(loaded[key])
            if trains:
                checks.check_training(recipe, loaded[key])
                checks.trained_policies(recipe, loaded[key])
    return workloads


def check_point(
    path: Path,
    recipe: Recipe,
    workload: Workload,
    trains: bool,
    functions: Mapping[str, Function] | None = None,
) -> None:
    """Refuse what cannot be played on this machine, or carried on from the folder `path`."""
    checks.check_playing(recipe, workload)
    folder, recipe = RunFolder(path), resume.resolved(recipe, workload)
    if trains:
        custom = find_custom(recipe.algorithm, functions or {})
        if folder.exists():
            resume.carries_on(folder, recipe, resume.describe_work(recipe, workload, custom))
    elif folder.exists():
        work = resume.describe_work(recipe, to_score(workload), {})
        stored_evaluation.check_work(folder, recipe, work)
