"""The top-level commands, and the turning of errors into one message and an exit status."""

import io
import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

import etude
from etude.cli import compare, control, env, jobs, plan, service, skills, sweep
from etude.cli.common import (
    AsJson,
    Overrides,
    RecipeName,
    is_override,
    parsed,
    prints_to_stderr,
    recipe_from,
)
from etude.core.paths import expanded
from etude.system.files import to_json
from etude.system.text import printable

app = typer.Typer(
    help="Train language-model agents by reinforcement learning.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(env.app, name="env")
app.add_typer(skills.app, name="skills")
app.add_typer(control.app, name="control")
app.add_typer(compare.app)
app.add_typer(sweep.app)
app.add_typer(plan.app)
app.add_typer(jobs.app)
app.add_typer(service.app)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"etude {etude.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    recipe: RecipeName,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="The run folder. Default: runs/RECIPE.")] = None,
) -> None:
    """Train a model, or carry on an unfinished run."""
    from etude.runs.folder import default_out
    from etude.training.launch import run_training
    from etude.training.recipe import load_stages
    from etude.training.staged_run import run_stages

    if stages := load_stages(recipe, parsed(overrides)):
        run_stages(stages, out or default_out(recipe))
    else:
        run_training(recipe_from(recipe, overrides), out or default_out(recipe))


@app.command("eval")
def evaluate(
    recipe: RecipeName,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(help="Keep it as a run, or carry on an unfinished one.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on a recipe's evaluation tasks. For a trained one, add model.name=RUN."""

    from etude.training.display import show_evaluation
    from etude.training.launch import workload_of
    from etude.training.offline import evaluate_into, run_evaluation

    checked = recipe_from(recipe, overrides)
    with prints_to_stderr():
        if out:
            summary = evaluate_into(expanded(out), checked, workload_of(checked))
        else:
            summary, _ = run_evaluation(checked, workload_of(checked), matches=True)
    print(to_json(summary) if as_json else show_evaluation(summary))


@app.command()
def tournament(
    recipe: RecipeName,
    players: Annotated[
        list[str],
        typer.Argument(
            metavar="PLAYER... [KEY=VALUE]...",
            help="The recipe's policies, models, runs as RUN@STEP:POLICY, or scripts.",
        ),
    ],
    as_json: AsJson = False,
) -> None:
    """Play each pair of players, and give their win rates."""

    from etude.tools.tournament import run_tournament
    from etude.training.display import show_tournament
    from etude.training.launch import workload_of

    overrides = [word for word in players if is_override(word)]
    named = [player for player in players if player not in overrides]
    checked = recipe_from(recipe, overrides)
    with prints_to_stderr():
        result = run_tournament(checked, workload_of(checked), named)
    print(to_json(result) if as_json else show_tournament(result))


@app.command()
def export(
    run: Annotated[str, typer.Argument(help="RUN, RUN@best, RUN@STEP or an adapter's folder.")],
    dest: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a peft adapter.")] = False,
    policy: Annotated[str, typer.Option(help="Which of the run's policies.")] = "default",
) -> None:
    """Write a run's model as a folder that transformers loads."""
    from etude.model.source import Source
    from etude.runs.folder import split_run_name
    from etude.training.run import Run

    path, which = split_run_name(run)
    if Source(str(path)).adapter and not which:
        from etude.training.export import export as export_folder

        written = export_folder(path, dest, adapter)
    else:
        written = Run(path).export(dest, checkpoint=which, adapter=adapter, policy=policy)
    print(f"Wrote {written}")


@app.command()
def episodes(
    run: Annotated[Path, typer.Argument(help="A run's or an evaluation's folder.")],
    dest: Annotated[Path, typer.Argument(help="A new .jsonl file.")],
    min_reward: Annotated[
        float | None, typer.Option(help="Default: the mean reward; for pairs, any.")
    ] = None,
    per_task: Annotated[int, typer.Option(help="The most to take from one task.")] = 1,
    pairs: Annotated[bool, typer.Option("--pairs", help="Write preference pairs.")] = False,
    min_margin: Annotated[
        float, typer.Option(help="The least by which a pair's rewards differ.")
    ] = 0.0,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Take evaluation tasks, which spoils their score.")
    ] = False,
) -> None:
    """Write a run's episodes as SFT data or preference pairs."""
    from etude.training.run import Run

    count = Run(run).export_episodes(
        dest,
        min_reward=min_reward,
        per_task=per_task,
        pairs=pairs,
        min_margin=min_margin,
        held_out=held_out,
    )
    print(f"Wrote {count:,} {'pairs' if pairs else 'conversations'} to {dest}")


@app.command()
def view(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="A run, or a folder of them. Default: here."),
    ] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8400, or any that is free.")] = None,
    export: Annotated[Path | None, typer.Option(help="Write one HTML file instead.")] = None,
    opens: Annotated[bool, typer.Option("--open", help="Also open it in a browser.")] = False,
) -> None:
    """Show runs, their episodes and skill libraries in a browser."""
    folder = expanded(folder or Path.cwd())
    if not folder.is_dir():
        raise etude.InputError(f"There is no folder {folder}.")
    if export:
        from etude.dashboard.report import write_report

        write_report(folder, export)
        print(f"Wrote {export}")
    else:
        from etude.dashboard import viewer

        viewer.view(folder, port, opens)


@app.command()
def doctor(
    recipe: Annotated[str | None, typer.Argument(help="Also check its cluster and memory.")] = None,
    overrides: Overrides = None,
) -> None:
    """Say what this machine, and a recipe's cluster, can do."""
    from itertools import chain

    from etude.cli.doctor import findings, recipe_findings

    if recipe and is_override(recipe):
        recipe, overrides = "calculator", [recipe, *(overrides or ())]
    more = recipe_findings(recipe_from(recipe, overrides)) if recipe else ()
    for name, finding in chain(findings(), more):
        print(f"{name:<14}{finding}", flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(f"Note: {record.getMessage()}")


def _tell(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write any character
    logging.getLogger("etude").addHandler(_Notices())
    logging.getLogger("etude").propagate = False
    try:
        app(prog_name="etude")
    except etude.EtudeError as error:
        _tell(f"Error: {error}")
        sys.exit(2 if isinstance(error, etude.InputError) else 1)
