"""From a control recipe's name and its overrides to checked settings."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from etude.control.config import ControlRecipe
from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.runs.recipes import ENDINGS, Table, merge, read_table, validate
from etude.runs.references import make_absolute, rewrite

BUILT_IN = {
    path.stem: path
    for path in sorted((Path(__file__).parents[1] / "recipes/control").glob("*.toml"))
}


def load_recipe(name: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> ControlRecipe:
    """Load a recipe file, a built-in recipe or an environment's name, and apply `overrides`.

    Paths are relative to the recipe's folder; in an override, to the working directory.
    """
    table: Table = {"env": {}}
    if name is not None:
        path = expanded(name)
        if path.is_file() and path.suffix != ".py":
            table |= _anchored(read_table(path), path.parent)
        elif path.suffix.lower() in ENDINGS:
            raise InputError(f"There is no recipe file {path}.")
        elif str(name) in BUILT_IN:
            table = read_table(BUILT_IN[str(name)])
        else:
            table = _anchored({"env": {"name": str(name)}})
    if "model" in table:
        raise InputError(f"{name} has a [model], so it is for `etude train`.")
    return validate(merge(table, _anchored(overrides)), ControlRecipe)


def _anchored(table: Mapping[str, Any], base: Path = Path()) -> Table:
    return dict(rewrite(table, ControlRecipe, partial(make_absolute, base=base)))
