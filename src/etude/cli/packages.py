"""`etude env list`, `new` and `install`."""

import inspect
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from etude._version import __version__
from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.system.text import printable


def list_(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all of them.")] = None,
) -> None:
    """Show each environment, with its version and settings."""
    from contextlib import redirect_stdout
    from functools import partial

    from etude.envs.packages.installed import installed
    from etude.envs.registry import BUILT_IN, find

    found: list[tuple[str, str, Any]]
    found = [(name, f"etude {__version__}", partial(find, name)) for name in BUILT_IN]
    found += [(one.entry.name, one.version, one.load) for one in installed()]
    for name in set(names or ()) - {name for name, _, _ in found}:
        found.append((name, "", partial(find, name)))
    for name, version, load in found:
        if names and name not in names:
            continue
        try:
            with redirect_stdout(sys.stderr):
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
    from etude.system.files import to_json

    own = vars(definition).get("__doc__") if isinstance(definition, type) else definition.__doc__
    lines = inspect.cleandoc(own or "").splitlines()[:1]
    for field in settings_of(definition).model_fields.values():
        lines.append(
            f"env.{field.alias} = {'(required)' if field.is_required() else to_json(field.default)}"
        )
    return lines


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

    indexes = {"--index-url": index_url, "--extra-index-url": extra_index_url}
    options = [f"{flag}={url}" for flag, url in indexes.items() if url] + ["--upgrade"] * upgrade
    print(f"Installing {printable(package)} ...", file=sys.stderr, flush=True)
    if verifiers:
        installer.install_for_verifiers(package, expanded(verifiers).absolute(), options, editable)
        print(f"Installed. Use it with: etude train verifiers env.venv={verifiers} env.id=NAME")
    elif names := installer.install(package, options, editable):
        # A new process sees the new paths, and imports the package as a run would.
        listing = subprocess.run([sys.executable, "-P", "-m", "etude", "env", "list", *names])
        raise typer.Exit(listing.returncode)
    else:
        print("It is already installed. `etude env list` shows it.")
