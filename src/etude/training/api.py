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
from etude.runs.compare import compare
from etude.runs.folder import default_out
from etude.system.user_code import name_of
from etude.training.config import Recipe
from etude.training.launch import run_training, workload_of
from etude.training.offline import evaluate_into, run_evaluation
from etude.training.recipe import load_recipe, load_stages, refuse_stages
from etude.training.run import Run
from etude.training.staged_run import run_stages
from etude.training.stages import COMMON_EVAL, STAGES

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
        settings: Any other key or table of a recipe, as in `rollout={"group_size": 8}`. With
            `stages={"sft": {...}, "rl": {...}}`, each stage takes these same arguments.
    """
    table, overrides, by_stage = _named(model, env, data, eval_data, settings)
    if stages := load_stages(recipe, table):
        folder = expanded(out) if out else default_out(recipe or stages.final.settings.env.name)
        objects = {
            name: _inherited(stage.table, by_stage.get(name), overrides)
            for name, stage in stages.by_name.items()
        }
        final = objects[stages.final.name]
        common = _inherited(stages.evaluation().table, by_stage.get(COMMON_EVAL), final)
        run_stages(stages, folder, objects | {COMMON_EVAL: common}, quiet)
    else:
        checked = load_recipe(recipe, table)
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
    table, overrides, _ = _named(model, env, data, eval_data, settings)
    checked = load_recipe(recipe, table)
    if out:
        return evaluate_into(expanded(out), checked, workload_of(checked, overrides), quiet=quiet)
    return run_evaluation(checked, workload_of(checked, overrides), quiet, matches=True)[0]


def recipe_of(
    recipe: PathName | None,
    model: Any,
    env: Any,
    data: Any,
    eval_data: Any,
    settings: dict[str, Any],
) -> tuple[Recipe, Overrides]:
    """One recipe with no stages, as a job of the service is."""
    table, overrides, _ = _named(model, env, data, eval_data, settings)
    refuse_stages(recipe, table, "The service")
    return load_recipe(recipe, table), overrides


def _named(
    model: Any, env: Any, data: Any, eval_data: Any, settings: Mapping[str, Any]
) -> tuple[dict[str, Any], Overrides, dict[str, Overrides]]:
    """The arguments as a table of names; the objects that they stand for; and each stage's own."""
    settings, by_stage = dict(settings), {}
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

    def of_stage(name: str, arguments: Any) -> Any:
        if not isinstance(arguments, Mapping):
            return arguments
        rest = dict(arguments)
        named = [rest.pop(key, None) for key in ("model", "env", "data", "eval_data")]
        stage, by_stage[name], _ = _named(*named, rest)  # type: ignore[call-arg]
        return {key: value for key, value in stage.items() if value != {}}

    if isinstance(stages := settings.get(STAGES), Mapping):
        settings[STAGES] = {name: of_stage(name, stage) for name, stage in stages.items()}
    if COMMON_EVAL in settings:
        settings[COMMON_EVAL] = of_stage(COMMON_EVAL, settings[COMMON_EVAL])
    return settings, replace(overrides, algorithm=functions), by_stage


def _inherited(table: Mapping[str, Any], own: Overrides | None, shared: Overrides) -> Overrides:
    """A stage's own objects, and the shared ones whose names its table still has."""
    own, env = own or Overrides(), table["env"]
    objects = {
        key: getattr(shared, key)
        for key in ("data", "eval_data")
        if getattr(own, key) is None and env.get(key, "") is None
    }
    if own.env is None and env.get("name") == _name(shared.env):
        objects["env"] = shared.env
    objects["parts"] = {
        name: _inherited({"env": part}, own.of_part(name), shared.of_part(name))
        for name, part in env.get("parts", {}).items()
    }
    algorithm = table.get("algorithm", {})
    functions = {k: f for k, f in shared.algorithm.items() if algorithm.get(k) == name_of(f)}
    return replace(own, algorithm=functions | dict(own.algorithm), **objects)


def _name(env: Definition | None) -> str | None:
    """What a recipe calls an environment that was given as an object."""
    if isinstance(env, Rubric):
        return recipe_name(env)
    return name_of(env) if env else None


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
