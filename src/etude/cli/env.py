"""`etude env`: working on environments, mostly without a model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from etude.cli.arguments import Overrides, recipe_from

app = typer.Typer(help="List, inspect, grade and play environments.", no_args_is_help=True)

EnvName = Annotated[str, typer.Argument(help="A built-in environment, or file.py:Name.")]


@app.command("list")
def list_() -> None:
    """Show the built-in environments and their settings."""
    from etude.envs.registry import BUILT_IN, settings_of
    from etude.runs.files import to_json

    for name, cls in BUILT_IN.items():
        print(f"{name:<12}{cls.__doc__}")
        for field in settings_of(cls).model_fields.values():
            default = "(required)" if field.is_required() else to_json(field.default)
            print(f"{'':<14}env.{field.alias} = {default}")


@app.command()
def tasks(
    env: EnvName,
    file: Annotated[
        str | None, typer.Argument(help="Default: the environment's own tasks.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Print the tasks as they are read, one JSON object a line."""
    from etude.envs.workload import Given, load_workload
    from etude.runs.files import to_json

    with redirect_stdout(sys.stderr):
        workload = load_workload(
            recipe_from(None, _with_file(file, overrides), name=env).env, Given(plays=False)
        )
    for task in workload.train:
        images = {"images": [image.name for image in task.images]} if task.images else {}
        print(to_json({"id": task.id, "prompt": task.prompt, "answer": task.answer, **images}))


@app.command()
def grade(
    env: EnvName,
    file: Annotated[
        str, typer.Argument(help="Tasks, each with `reply`, or `replies` (one a turn).")
    ],
    overrides: Overrides = None,
) -> None:
    """Score recorded replies with no model: one JSON line each, null if unscored."""
    from etude.runs.files import to_json
    from etude.training.replay import grade_file

    with redirect_stdout(sys.stderr):  # what an environment prints is not the result
        episodes = grade_file(recipe_from(None, overrides, name=env, data=file))
    for episode in episodes:
        print(to_json({"id": episode.task_id, "reward": episode.reward}))


@app.command()
def play(
    env: EnvName,
    file: Annotated[
        str | None, typer.Argument(help="Default: the environment's own tasks.")
    ] = None,
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(help="The task's id. Default: the first.")] = None,
    model: Annotated[str | None, typer.Option(help="Let this model play, in your place.")] = None,
) -> None:
    """Play one episode yourself, or watch a model play it."""
    from etude.cli.play import play_episode

    overrides = _with_file(file, overrides)
    overrides += [f"model.name={model}"] if model else []
    play_episode(recipe_from(None, overrides, name=env), task)


def _with_file(file: str | None, overrides: list[str] | None) -> list[str]:
    """All the overrides. FILE may be left out, and then what stands in its place is one."""
    if file is None:
        return []
    is_override = "=" in file and not Path(file).exists()
    return [file if is_override else f"env.data={file}", *(overrides or ())]
