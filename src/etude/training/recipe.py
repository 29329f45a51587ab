"""From a recipe's name and its overrides to checked settings, with every path made absolute."""

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, suggest
from etude.core.paths import expanded
from etude.core.settings import Refers
from etude.envs.packages.installed import find_installed, installed
from etude.envs.registry import BUILT_IN as ENVIRONMENTS
from etude.envs.registry import is_name
from etude.runs.folder import split_selector
from etude.runs.recipes import ENDINGS, Table, merge, read_table, validate
from etude.runs.references import Reference, make_absolute, map_items, rewrite
from etude.runs.stages import PREFIX, START, StagedFolder
from etude.system import user_code
from etude.training.config import Recipe
from etude.training.stages import (
    COMMON_EVAL,
    STAGE_NAME,
    STAGES,
    Stages,
    is_staged,
    overridden,
    replaced,
    split_stages,
)

log = logging.getLogger(__name__)

Name = str | os.PathLike[str] | None
BUILT_IN = {
    path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.toml"))
}
ADAPTER_CODE_KEYS = (".id", ".functions", ".tools")
"""The adapters' own keys that may name the user's code."""


def load_recipe(name: Name, overrides: Mapping[str, Any]) -> Recipe:
    """Loads a recipe file, a built-in recipe or an environment's recipe, and applies overrides.

    Paths are relative to the recipe's folder; in an override, to the working directory. A recipe
    with stages gives its common evaluation, and `RECIPE@STAGE` gives that stage alone.
    """
    name, stage = _split_stage(name)
    table, overrides = _read(name), anchored(overrides)
    if is_staged(table, overrides):
        table, overrides = _one_stage(name, table, overrides, stage)
        replaced(merge(table, overrides), _refuse_reference)
    elif stage:
        raise InputError(f"{name} has no stages, so it has no @{stage}.")
    return validate(overridden({"env": {}} | table, overrides), Recipe)


def load_stages(name: Name, overrides: Mapping[str, Any]) -> Stages | None:
    """The stages of a recipe, or None if it has none or only one of them is named."""
    name, stage = _split_stage(name)
    table = _read(name)
    if stage or not is_staged(table, overrides):
        return None
    return split_stages(table, anchored(overrides))


def refuse_stages(name: Name, overrides: Mapping[str, Any], who: str) -> None:
    """For what runs one recipe at a time."""
    if stages := load_stages(name, overrides):
        raise InputError(
            f"{who} takes one stage at a time, and this recipe has: {', '.join(stages.by_name)}. "
            f"Name one, as in {name or 'RECIPE'}@{next(iter(stages.by_name))}, and give each later "
            "one the model before it as model.name. `etude train` runs them all."
        )


def _split_stage(name: Name) -> tuple[Name, str | None]:
    recipe, _, stage = os.fspath(name or "").rpartition("@")
    if recipe in BUILT_IN or (recipe.lower().endswith(ENDINGS) and STAGE_NAME.fullmatch(stage)):
        return recipe, stage
    return name, None


def _one_stage(
    name: Name, table: Table, overrides: Table, which: str | None
) -> tuple[Table, Table]:
    """The table of a stage or of the common evaluation, and the overrides that remain for it.

    Earlier stages are looked for in the run that the recipe or `model.name` is from.
    """
    own = {key: overrides[key] for key in (STAGES, COMMON_EVAL) if key in overrides}
    stages, rest = split_stages(table, own), {k: overrides[k] for k in overrides if k not in own}
    if which and which not in stages.by_name:
        raise InputError(f"{name} has no stage {which!r}. {suggest(which, stages.by_name)}")
    stage = stages.by_name[which] if which else stages.evaluation()
    model = rest["model"].get("name") if isinstance(rest.get("model"), Mapping) else None
    near = [expanded(name).absolute().parent] if name else []
    if isinstance(model, str):
        near += [split_selector(model)[0], split_selector(model)[0].parent]
        stage = stage.with_keys({"model": {"name": model}})
    if out := next((path for path in near if StagedFolder(path).exists()), None):
        return stages.located(stage, out), rest
    if not model and (first := stages.as_at_start(stage).model).name != stage.settings.model.name:
        if stage.settings.model.name != PREFIX + START:
            log.warning(
                "Alone, the stage %s starts from %s. Set model.name for another.", which, first.name
            )
        stage = stage.with_keys({"model": {"name": first.name, "revision": first.revision}})
    start = stages.start["name"]
    return replaced(stage.table, lambda _, n, at: start if n == START else PREFIX + n + at), rest


def _refuse_reference(key: str, name: str, which: str) -> None:
    raise InputError(
        f"{key} = '{PREFIX}{name}{which}' names a stage, and there is no run in stages here. Give "
        "it a path, or use that run's own recipe.toml."
    )


def _read(name: Name) -> Table:
    table: Table = {}
    if name is not None:
        path = expanded(name)
        if path.is_file():
            table = anchored(read_table(path), path.parent)
        elif str(name) in BUILT_IN:
            table = read_table(BUILT_IN[str(name)])
        elif is_name(str(name)):
            package = find_installed(str(name))
            if package and (recipe_file := package.recipe()):
                table = anchored(read_table(recipe_file), recipe_file.parent)
            table = merge(anchored({"env": {"name": str(name)}}), table)
        else:
            known = {*BUILT_IN, *ENVIRONMENTS, *(package.entry.name for package in installed())}
            raise InputError(
                f"{name} is not a recipe file, a built-in recipe or an environment. "
                + suggest(str(name), known)
            )
    return table


def anchored(table: Mapping[str, Any], base: Path = Path()) -> Table:
    """Returns a recipe's table with its paths resolved against `base`."""

    def anchor_code(name: Any) -> Any:
        return user_code.anchored(name, base) if isinstance(name, str) else name

    def anchor(reference: Reference) -> Any:
        value = reference.value
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if reference.kind is Refers.ARGUMENT and reference.key.endswith(ADAPTER_CODE_KEYS):
            value = map_items(anchor_code, value)
        return make_absolute(replace(reference, value=value), base)

    result: Table = rewrite(table, Recipe, anchor)
    if isinstance(stages := result.get(STAGES), Mapping):
        result[STAGES] = {
            k: anchored(v, base) if isinstance(v, Mapping) else v for k, v in stages.items()
        }
    if isinstance(result.get(COMMON_EVAL), Mapping):
        result[COMMON_EVAL] = anchored(result[COMMON_EVAL], base)
    env = result.get("env")
    for section in (env, *_subtables(env, "parts")):
        for server in _subtables(section, "mcp"):
            if "command" in server:
                server.setdefault("cwd", os.path.abspath(base))
    return result


def _subtables(section: Any, key: str) -> list[Table]:
    """The tables `[section.key.NAME]` of a recipe that has not been validated yet."""
    tables = section.get(key) if isinstance(section, dict) else None
    if not isinstance(tables, dict):
        return []
    return [table for table in tables.values() if isinstance(table, dict)]
