"""`etude control`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(help="Vectorised PPO, for scheduling and robots.", no_args_is_help=True)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe settings, as in rollout.envs=64."),
]


def table_from(overrides: list[str] | None) -> dict[str, Any]:
    from etude.control.config import ControlRecipe
    from etude.core.errors import InputError, suggest
    from etude.runs.recipes import parse_overrides

    table = parse_overrides(overrides or (), ControlRecipe)
    for key in table.keys() - ControlRecipe.model_fields.keys():
        raise InputError(f"Unknown setting {key}. {suggest(key, ControlRecipe.model_fields)}")
    return table


@app.command()
def train(
    recipe: Annotated[
        str,
        typer.Argument(
            help="A TOML or YAML file; cartpole, pendulum, maintenance or quadruped; a Gymnasium "
            "id; or file.py:Name."
        ),
    ],
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: runs/RECIPE.")] = None,
) -> None:
    """Train a policy, or carry on an unfinished run."""
    from etude.control.recipe import load_recipe
    from etude.runs.folder import default_out

    checked = load_recipe(recipe, table_from(overrides))
    from etude.control.loop import run_training

    run_training(checked, out or default_out(recipe))


@app.command("eval")
def evaluate(
    run: Annotated[str, typer.Argument(help="RUN, RUN@best or RUN@STEP; or a recipe, untrained.")],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the schedule and its plot, or the GIF.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print every figure, as JSON.")] = False,
) -> None:
    """Score a policy, beside the environment's baselines."""
    from etude.control import api
    from etude.control.evaluation import show_evaluation
    from etude.system.files import to_json

    with redirect_stdout(sys.stderr):  # what an environment prints is not the result
        row = api.evaluate(run, out=out, **table_from(overrides))
        for path in sorted(out.iterdir()) if out else ():
            print(f"See {path}")
    print(to_json(row) if json else show_evaluation(row))


@app.command()
def export(
    run: Annotated[str, typer.Argument(help="RUN, RUN@best or RUN@STEP.")],
    dest: Annotated[Path, typer.Argument(help="A new .onnx file.")],
) -> None:
    """Write a run's policy as ONNX."""
    from etude.control.api import Run
    from etude.runs.folder import split_run_name

    path, which = split_run_name(run)
    print(f"Wrote {Run(path).export(dest, checkpoint=which)}")
