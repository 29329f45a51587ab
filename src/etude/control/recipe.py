"""From a control recipe's name and its overrides to checked settings."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.control.config import ControlRecipe
from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.runs.recipes import ENDINGS, Table, merge, read_table, validate
from etude.system import user_code
from etude.system.signatures import located

BUILT_IN = {
    path.stem: path
    for path in sorted((Path(__file__).parents[1] / "recipes/control").glob("*.toml"))
}


def load_recipe(name: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> ControlRecipe:
    """Paths are relative to the recipe's folder; in an override, to the working directory."""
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
    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: anchor(f"{key}.{name}", inner) for name, inner in value.items()}
        if not isinstance(value, str):
            return value
        if key in ("env.name", "policy.actor", "policy.critic"):
            return user_code.anchored(value, base)
        return located(value, base) if key.startswith(("env.", "eval.env.")) else value

    return {key: anchor(key, value) for key, value in table.items()}
