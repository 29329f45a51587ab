"""From a recipe's name and its overrides to checked settings, with every path made absolute."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.algorithms.config import renamed
from etude.core.errors import InputError, suggest
from etude.core.paths import expanded
from etude.core.settings import Refers
from etude.envs.packages.installed import find_installed, installed
from etude.envs.registry import BUILT_IN as ENVIRONMENTS
from etude.envs.registry import is_name
from etude.runs.recipes import Table, merge, read_table, validate
from etude.runs.references import Reference, make_absolute, map_items, rewrite
from etude.system import user_code
from etude.training.config import Recipe

BUILT_IN = {
    path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.toml"))
}
ADAPTER_CODE_KEYS = (".id", ".functions")
"""The adapters' own keys that may name the user's code."""


def load_recipe(name: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Recipe:
    """Loads a recipe file, a built-in recipe or an environment's recipe, and applies overrides.

    Paths are relative to the recipe's folder; in an override, to the working directory.
    """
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
    algorithm, override = table.get("algorithm"), overrides.get("algorithm")
    if isinstance(algorithm, dict) and isinstance(override, Mapping) and "name" in override:
        table["algorithm"] = renamed(algorithm, override["name"])
    return validate(merge({"env": {}} | table, anchored(overrides)), Recipe)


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
