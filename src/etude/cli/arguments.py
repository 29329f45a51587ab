"""Arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from etude.training.config import Recipe

RecipeName = Annotated[
    str,
    typer.Argument(help="A TOML or YAML file, a built-in recipe such as gsm8k, or an environment."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe settings, as in rollout.group_size=16."),
]


def is_override(word: str) -> bool:
    """Where a file's name could stand too."""
    return "=" in word and not Path(word).exists()


def recipe_from(name: str | None, overrides: list[str] | None, /, **env: Any) -> "Recipe":
    from etude.runs.recipes import merge, parse_overrides
    from etude.training.config import Recipe
    from etude.training.recipe import load_recipe

    table = parse_overrides(overrides or (), Recipe)
    return load_recipe(name, merge({"env": env}, table) if env else table)


def table_from(overrides: list[str] | None, checked: str | None) -> dict[str, Any]:
    """As keyword arguments, once they are known to be keys of the recipe `checked`."""
    from etude.runs.recipes import parse_overrides
    from etude.training.config import Recipe

    if overrides:
        recipe_from(checked, overrides)
    return parse_overrides(overrides or (), Recipe)
