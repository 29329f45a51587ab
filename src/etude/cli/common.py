"""What several commands share: their arguments, and how they print results."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from etude.core.errors import InputError, suggest
from etude.system.text import printable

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
AsJson = Annotated[bool, typer.Option("--json", help="Print every figure, as JSON.")]


def is_override(word: str) -> bool:
    """Whether a word is a KEY=VALUE, where a file's name could stand too."""
    return "=" in word and not Path(word).exists()


def recipe_from(name: str | None, overrides: list[str] | None, /, **env: Any) -> "Recipe":
    """The named recipe, with the keys of `env` and then the overrides applied."""
    from etude.runs.recipes import merge
    from etude.training.recipe import load_recipe

    table = parsed(overrides)
    return load_recipe(name, merge({"env": env}, table) if env else table)


def table_from(overrides: list[str] | None, checked: str | None) -> dict[str, Any]:
    """Overrides as keyword arguments, once they are known to be keys of the recipe `checked`."""
    if overrides:
        recipe_from(checked, overrides)
    return parsed(overrides)


def parsed(overrides: Sequence[str] | None) -> dict[str, Any]:
    """A language model's overrides, as a table."""
    from etude.runs.recipes import parse_overrides
    from etude.training.stages import RecipeKeys

    return parse_overrides(overrides or (), RecipeKeys)


def control_table_from(overrides: list[str] | None) -> dict[str, Any]:
    """`table_from` for a control recipe."""
    from etude.control.config import ControlRecipe
    from etude.runs.recipes import parse_overrides

    table = parse_overrides(overrides or (), ControlRecipe)
    for key in table:
        if key not in ControlRecipe.model_fields:
            raise InputError(f"Unknown setting {key}. {suggest(key, ControlRecipe.model_fields)}")
    return table


def prints_to_stderr() -> AbstractContextManager[object]:
    """Keep what an environment prints out of a command's result."""
    return redirect_stdout(sys.stderr)


def show_table(rows: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> None:
    cells = [[key.upper() for key in keys]]
    cells += [
        [" ".join(printable(str("" if r[k] is None else r[k])).split()) for k in keys] for r in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
