"""`etude.train`, `etude.evaluate` and `etude.compare`: recipes as keyword arguments."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from etude.core.paths import expanded
from etude.data.sources import Data
from etude.envs.registry import Definition
from etude.envs.rubric import Rubric, recipe_name
from etude.envs.workload import Overrides
from etude.runs import compare as comparing
from etude.runs.folder import default_out
from etude.runs.reader import Reader
from etude.system.user_code import name_of
from etude.training.config import Recipe
from etude.training.launch import run_training, workload_of
from etude.training.offline import evaluate_into, run_evaluation
from etude.training.recipe import load_recipe
from etude.training.run import Run

__all__ = ["Run", "compare", "evaluate", "train"]

PathName = str | os.PathLike[str]


def train(
    recipe: PathName | None = None,
    *,
    model: PathName | Run | Mapping[str, Any] | None = None,
    env: str | Definition | list[Any] | Mapping[str, Any] | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    out: PathName | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train, or carry on the unfinished run in `out`.

    Args:
        recipe: A recipe file or a built-in recipe's name, which the other arguments override.
        model: A hub id, a folder, a run, or the whole `[model]` table.
        env: An Env class, a function, a name, or the `[env]` table with one of those.
        data: A file, a folder, a hub data set, a `datasets.Dataset` or a list of dicts.
        eval_data: The same, for evaluation.
        out: The run folder. By default `runs/NAME`, after the recipe or the environment.
        quiet: Show no progress.
        settings: Any other key or table of a recipe, as in `rollout={"group_size": 8}`.
    """
    checked, overrides = recipe_of(recipe, model, env, data, eval_data, settings)
    folder = expanded(out) if out else default_out(recipe or checked.env.name)
    run_training(checked, folder, overrides, quiet)
    return Run(folder)


def evaluate(
    recipe: PathName | None = None,
    *,
    model: PathName | Run | Mapping[str, Any] | None = None,
    env: str | Definition | list[Any] | Mapping[str, Any] | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    out: PathName | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Score a model, with the arguments of `train`. Returns a row like those of evals.jsonl.

    With `out`, the evaluation is kept in that folder as a run, and an unfinished one carries on.
    """
    checked, overrides = recipe_of(recipe, model, env, data, eval_data, settings)
    if out:
        return evaluate_into(expanded(out), checked, workload_of(checked, overrides), quiet=quiet)
    return run_evaluation(checked, workload_of(checked, overrides), quiet)[0]


def compare(a: PathName | Reader, b: PathName | Reader) -> dict[str, Any]:
    """B minus A, task by task. Each is an evaluation's folder, RUN, RUN@STEP or RUN@best."""
    first, second = (os.fspath(run.path if isinstance(run, Reader) else run) for run in (a, b))
    return comparing.compare(first, second)


def recipe_of(
    recipe: PathName | None,
    model: Any,
    env: Any,
    data: Any,
    eval_data: Any,
    settings: dict[str, Any],
) -> tuple[Recipe, Overrides]:
    if model is not None:
        table = settings["model"] = _table(model)
        if isinstance(table.get("name"), Run):
            table["name"] = table["name"].path
    settings["env"], overrides = _env({} if env is None else _table(env), data, eval_data)
    functions = {}
    if isinstance(algorithm := settings.get("algorithm"), str | Mapping):
        table = settings["algorithm"] = _table(algorithm)
        functions = {key: table[key] for key in ("advantage", "loss") if callable(table.get(key))}
        table |= {key: name_of(function) for key, function in functions.items()}
    return load_recipe(recipe, settings), replace(overrides, algorithm=functions)


def _env(
    table: dict[str, Any], data: Any = None, eval_data: Any = None
) -> tuple[dict[str, Any], Overrides]:
    """The table with only names in it, and the objects that stood in their place."""
    objects: dict[str, Any] = {}
    if isinstance(table.get("name"), Rubric):
        objects["env"], table["name"] = table["name"], recipe_name(table["name"])
    elif callable(table.get("name")):
        objects["env"] = table["name"]
        table["name"] = name_of(table["name"])
    for key, source in (("data", data), ("eval_data", eval_data)):
        source = table.get(key) if source is None else source
        if isinstance(source, str | os.PathLike):
            table[key] = source
        elif source is not None:
            objects[key], table[key] = source, None
    if isinstance(table.get("parts"), Mapping):
        parts = {name: _env(_table(part)) for name, part in table["parts"].items()}
        table["parts"] = {name: part for name, (part, _) in parts.items()}
        objects["parts"] = {name: overrides for name, (_, overrides) in parts.items()}
    return table, Overrides(**objects)


def _table(overrides: Any) -> dict[str, Any]:
    if isinstance(overrides, list):  # of reward functions, as TRL takes them
        return {"name": "trl", "functions": overrides}
    return dict(overrides) if isinstance(overrides, Mapping) else {"name": overrides}
