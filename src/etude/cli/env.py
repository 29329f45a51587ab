"""`etude env`: writing, installing, checking, playing and serving environments."""

import inspect
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from etude._version import __version__
from etude.cli.common import (
    Overrides,
    is_override,
    prints_to_stderr,
    recipe_from,
)
from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.system.files import to_json
from etude.system.text import printable

if TYPE_CHECKING:
    from etude.training.config import Recipe

app = typer.Typer(help="Write, install, check, play and serve environments.", no_args_is_help=True)

EnvName = Annotated[
    str, typer.Argument(help="An environment's name, file.py:Name or ws://..., or a recipe file.")
]
TaskFile = Annotated[str | None, typer.Argument(help="Default: the environment's own tasks.")]
SHOWN = 10


@app.command("list")
def list_envs(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all of them.")] = None,
) -> None:
    """Show each environment, with its version and settings."""
    from etude.envs.packages.installed import installed
    from etude.envs.registry import BUILT_IN, find

    found: list[tuple[str, str, Any]]
    found = [(name, f"etude {__version__}", partial(find, name)) for name in BUILT_IN]
    found += [(package.entry.name, package.version, package.load) for package in installed()]
    for name in set(names or ()) - {name for name, _, _ in found}:
        found.append((name, "", partial(find, name)))
    for name, version, load in found:
        if names and name not in names:
            continue
        try:
            with prints_to_stderr():
                lines = _described(load())
        except InputError as error:
            if names:
                raise
            lines = [str(error)]
        if name in BUILT_IN and version != f"etude {__version__}":
            lines.append("The built-in one of this name hides it. Name it as MODULE:NAME.")
        print(printable("\n    ".join([f"{name} ({version})" if version else name, *lines])))


def _described(definition: Any) -> list[str]:
    from etude.envs.registry import settings_of

    docstring = (
        vars(definition).get("__doc__") if isinstance(definition, type) else definition.__doc__
    )
    lines = inspect.cleandoc(docstring or "").splitlines()[:1]
    for field in settings_of(definition).model_fields.values():
        lines.append(
            f"env.{field.alias} = {'(required)' if field.is_required() else to_json(field.default)}"
        )
    return lines


@app.command()
def new(
    name: Annotated[Path, typer.Argument(help="A new folder, which names the package.")],
) -> None:
    """Write a small working environment package, with a test."""
    from etude.envs.packages.scaffold import write_package
    from etude.envs.registry import BUILT_IN
    from etude.training.recipe import BUILT_IN as RECIPES

    write_package(expanded(name).absolute(), {*BUILT_IN, *RECIPES, "mix"})
    print(f"Wrote {name}. Next:\n  etude env install --editable {name}")
    print(f"  etude env check {name.name}\n  etude train {name.name}")


@app.command()
def install(
    package: Annotated[str, typer.Argument(help="A path, a git URL, NAME or NAME==VERSION.")],
    index_url: Annotated[
        str | None, typer.Option(help="Use this index in place of pip's own.")
    ] = None,
    extra_index_url: Annotated[str | None, typer.Option(help="Use this one too.")] = None,
    editable: Annotated[
        bool, typer.Option("--editable", "-e", help="Use a folder in place.")
    ] = False,
    upgrade: Annotated[bool, typer.Option("--upgrade", help="Take the newest version.")] = False,
    verifiers: Annotated[
        Path | None,
        typer.Option(
            metavar="VENV", help="It is a verifiers task set: install it here, with verifiers."
        ),
    ] = None,
) -> None:
    """Install an environment package."""
    from etude.envs.packages import install as installer
    from etude.system.process import python_module

    indexes = {"--index-url": index_url, "--extra-index-url": extra_index_url}
    options = [f"{flag}={url}" for flag, url in indexes.items() if url]
    if upgrade:
        options.append("--upgrade")
    print(f"Installing {printable(package)} ...", file=sys.stderr, flush=True)
    if verifiers:
        installer.install_for_verifiers(package, expanded(verifiers).absolute(), options, editable)
        print(f"Installed. Use it with: etude train verifiers env.venv={verifiers} env.id=NAME")
    elif names := installer.install(package, options, editable):
        # A new process sees the new paths, and imports the package as a run would.
        listing = subprocess.run(python_module("etude", "env", "list", *names))
        raise typer.Exit(listing.returncode)
    else:
        print("It is already installed. `etude env list` shows it.")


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
    from etude.tools.preview import preview

    out = sys.stdout
    with prints_to_stderr():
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
    from etude.training.replay import grade_file

    with prints_to_stderr():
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
    if model:
        overrides.append(f"model.name={model}")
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
    from etude.tools.audit import KINDS, audit

    with prints_to_stderr():
        result = audit(_recipe(env, _with_file(file, overrides)), tasks)
    lines = []
    for kind, title in KINDS.items():
        found = [finding for finding in result.findings if finding["kind"] == kind]
        if found:
            lines.append(f"{title}.")
        for finding in found[:SHOWN]:
            where = " ".join(filter(None, [finding.get("part"), finding["split"]]))
            lines.append(f"  task {finding['task']} ({where}): {finding['seen']}")
        if len(found) > SHOWN:
            lines.append(f"  and {len(found) - SHOWN:,} more, which --json lists")
    lines += [f"Note: {note}" for note in result.notes]
    count = len(result.findings)
    tried = f"{result.tried:,} of {result.tasks:,} tasks"
    lines.append(f"{count or 'No'} {'finding' if count == 1 else 'findings'} in {tried}.")
    print(to_json(vars(result)) if json else printable("\n".join(lines)))
    raise typer.Exit(1 if count else 0)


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
    from_environment = os.environ.get(TOKEN_NAME, "").strip()
    secret = None if no_token else from_environment or secrets.token_urlsafe(24)

    def announce(url: str, part: EnvPart) -> None:
        print(
            f"Serving {len(part.train):,} training and {len(part.eval):,} evaluation tasks at {url}"
        )
        if secret and not from_environment:
            print(f"Clients need: export {TOKEN_NAME}={secret}")
        if not tls_cert and not is_loopback(host):
            print("The token and the episodes are not encrypted. Use --tls-cert, or a tunnel.")
        sys.stdout.flush()

    hosting = HostedEnv(
        host, port, secret, max_episodes, idle_seconds, message_mb, tls_cert, tls_key
    )
    serve_env(_recipe(env, _with_file(file, overrides)), hosting, announce)


def _recipe(env: str, overrides: list[str]) -> "Recipe":
    """The recipe that ENV names, a package's own included, or else one for that environment."""
    from etude.envs.packages.installed import find_installed
    from etude.envs.registry import is_name
    from etude.runs.recipes import ENDINGS
    from etude.training.recipe import BUILT_IN

    recipe = env.rpartition("@")[0]  # of RECIPE@STAGE
    is_recipe = env.lower().endswith(ENDINGS) or (env in BUILT_IN and not is_name(env))
    is_recipe = is_recipe or recipe.lower().endswith(ENDINGS) or recipe in BUILT_IN
    if is_recipe or find_installed(env):
        return recipe_from(env, overrides)
    return recipe_from(None, overrides, name=env)


def _with_file(file: str | None, overrides: list[str] | None) -> list[str]:
    """All the overrides. FILE may be left out, and then what stands in its place is one."""
    if file is None:
        return []
    return [file if is_override(file) else f"env.data={file}", *(overrides or ())]
