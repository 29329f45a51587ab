"""`etude control`."""

from pathlib import Path
from typing import Annotated

import typer

from etude.cli.common import AsJson, control_table_from, prints_to_stderr
from etude.system.files import to_json

app = typer.Typer(help="Vectorised PPO, for scheduling and robots.", no_args_is_help=True)

Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe settings, as in rollout.envs=64."),
]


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

    checked = load_recipe(recipe, control_table_from(overrides))
    from etude.control.loop import run_training

    run_training(checked, out or default_out(recipe))


@app.command("eval")
def evaluate(
    run: Annotated[str, typer.Argument(help="RUN, RUN@best or RUN@STEP; or a recipe, untrained.")],
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="A folder for the schedule and its plot, or the GIF.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a policy, beside the environment's baselines."""
    from etude.control import api
    from etude.control.evaluation import show_evaluation

    with prints_to_stderr():
        row = api.evaluate(run, out=out, **control_table_from(overrides))
        if out:
            for path in sorted(out.iterdir()):
                print(f"See {path}")
    print(to_json(row) if as_json else show_evaluation(row))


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
