"""`etude env`: working on environments, mostly without a model."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from etude.cli import packages
from etude.cli.arguments import Overrides, is_override, recipe_from
from etude.core.errors import InputError
from etude.system.text import printable

if TYPE_CHECKING:
    from etude.training.config import Recipe

app = typer.Typer(help="Write, install, check, play and serve environments.", no_args_is_help=True)

EnvName = Annotated[
    str, typer.Argument(help="An environment's name, file.py:Name or ws://..., or a recipe file.")
]
TaskFile = Annotated[str | None, typer.Argument(help="Default: the environment's own tasks.")]
SHOWN = 10


app.command("list")(packages.list_)
app.command()(packages.new)
app.command()(packages.install)


@app.command()
def tasks(
    env: EnvName,
    file: TaskFile = None,
    overrides: Overrides = None,
    opened: Annotated[
        bool, typer.Option("--opened", help="Also run the environment's reset, and show its text.")
    ] = False,
) -> None:
    """Print the tasks as RL or SFT reads them, as JSON lines."""
    from etude.system.files import to_json
    from etude.tools.preview import preview

    out = sys.stdout
    with redirect_stdout(sys.stderr):  # what an environment prints is not the result
        for record in preview(_recipe(env, _with_file(file, overrides)), opened):
            print(to_json(record), file=out)


@app.command()
def grade(
    env: EnvName,
    file: Annotated[
        str, typer.Argument(help="Tasks, each with `reply`, or `replies` (one a turn).")
    ],
    overrides: Overrides = None,
) -> None:
    """Score recorded replies, with no model. Each gets a JSON line, with null if unscored."""
    from etude.system.files import to_json
    from etude.training.replay import grade_file

    with redirect_stdout(sys.stderr):  # what an environment prints is not the result
        episodes = grade_file(_recipe(env, [f"env.data={file}", *(overrides or ())]))
    for episode in episodes:
        print(to_json({"id": episode.task_id, "reward": episode.reward}))


@app.command()
def play(
    env: EnvName,
    file: TaskFile = None,
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(help="The task's id. Default: the first.")] = None,
    model: Annotated[str | None, typer.Option(help="Let this model play, in your place.")] = None,
) -> None:
    """Play one episode yourself, or watch a model play it."""
    from etude.cli.play import play_episode

    overrides = _with_file(file, overrides)
    overrides += [f"model.name={model}"] if model else []
    play_episode(
        _recipe(env, overrides), task, by_model=any(o.startswith("model.name=") for o in overrides)
    )


@app.command()
def check(
    env: EnvName,
    file: TaskFile = None,
    overrides: Overrides = None,
    tasks: Annotated[int, typer.Option(min=1, help="Play a sample of this many.")] = 1000,
    json: Annotated[bool, typer.Option("--json", help="Print every finding, as JSON.")] = False,
) -> None:
    """Find, with no model, what would waste a run. The exit status is 1 if anything is found."""
    from etude.system.files import to_json
    from etude.tools.audit import KINDS, audit

    with redirect_stdout(sys.stderr):
        result = audit(_recipe(env, _with_file(file, overrides)), tasks)
    lines = []
    for kind, title in KINDS.items():
        found = [finding for finding in result.findings if finding["kind"] == kind]
        lines += [f"{title}."] * bool(found)
        for finding in found[:SHOWN]:
            where = " ".join(filter(None, [finding.get("part"), finding["split"]]))
            lines.append(f"  task {finding['task']} ({where}): {finding['seen']}")
        lines += [f"  and {len(found) - SHOWN:,} more, which --json lists"] * (len(found) > SHOWN)
    lines += [f"Note: {note}" for note in result.notes]
    count = len(result.findings)
    tried = f"{result.tried:,} of {result.tasks:,} tasks"
    lines.append(f"{count or 'No'} finding{'s' * (count != 1)} in {tried}.")
    print(to_json(vars(result)) if json else printable("\n".join(lines)))
    raise typer.Exit(int(bool(count)))


@app.command()
def serve(
    env: EnvName,
    file: TaskFile = None,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8100,
    no_token: Annotated[
        bool,
        typer.Option("--no-token", help="By default it asks for ETUDE_ENV_TOKEN, or a new one."),
    ] = False,
    max_episodes: Annotated[int, typer.Option(min=1, help="Connections at once.")] = 1024,
    idle_seconds: Annotated[
        float, typer.Option(min=0.1, help="Then a silent episode expires.")
    ] = 600,
    message_mb: Annotated[int, typer.Option(min=1, help="The largest message that is taken.")] = 16,
    tls_cert: Annotated[Path | None, typer.Option(help="A certificate, for wss://.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, if that is apart.")] = None,
) -> None:
    """Serve episodes over OpenEnv's WebSocket protocol."""
    import os
    import secrets

    from etude.envs.remote.wire import TOKEN_NAME
    from etude.envs.workload import EnvPart
    from etude.system.http import is_loopback
    from etude.tools.env_server import HostedEnv, serve_env

    if no_token and not is_loopback(host):
        raise InputError(f"--no-token is only for loopback, and {host} can be reached by others.")
    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert.")
    given = os.environ.get(TOKEN_NAME, "").strip()
    secret = None if no_token else given or secrets.token_urlsafe(24)

    def announce(url: str, part: EnvPart) -> None:
        print(
            f"Serving {len(part.train):,} training and {len(part.eval):,} evaluation tasks at {url}"
        )
        if secret and not given:
            print(f"Clients need: export {TOKEN_NAME}={secret}")
        if not tls_cert and not is_loopback(host):
            print("The token and the episodes are not encrypted. Use --tls-cert, or a tunnel.")
        sys.stdout.flush()

    hosting = HostedEnv(
        host, port, secret, max_episodes, idle_seconds, message_mb, tls_cert, tls_key
    )
    serve_env(_recipe(env, _with_file(file, overrides)), hosting, announce)


def _recipe(env: str, overrides: list[str]) -> "Recipe":
    """A package's own recipe is read too."""
    from etude.envs.packages.installed import find_installed
    from etude.envs.registry import is_name
    from etude.runs.recipes import ENDINGS
    from etude.training.recipe import BUILT_IN

    is_recipe = env.lower().endswith(ENDINGS) or (env in BUILT_IN and not is_name(env))
    if is_recipe or find_installed(env):
        return recipe_from(env, overrides)
    return recipe_from(None, overrides, name=env)


def _with_file(file: str | None, overrides: list[str] | None) -> list[str]:
    """All the overrides. FILE may be left out, and then what stands in its place is one."""
    if file is None:
        return []
    return [file if is_override(file) else f"env.data={file}", *(overrides or ())]
