"""The commands for running a service, and for its users and keys."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import typer

from etude.cli.common import show_table
from etude.core.errors import InputError
from etude.core.paths import expanded

app = typer.Typer()
users = typer.Typer(help="A service's users and their rights.", no_args_is_help=True)
keys = typer.Typer(help="A service's keys.", no_args_is_help=True)
app.add_typer(users, name="users")
app.add_typer(keys, name="keys")

RightsSettings = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As in gpus=2 runs_code=true.")
]


@app.command()
def serve(
    settings: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="As in models=NAME,NAME or cpus=16."),
    ] = None,
    data: Annotated[Path, typer.Option(help="Where it keeps everything.")] = Path("etude-data"),
    host: Annotated[str, typer.Option(help="Others can reach it on 0.0.0.0.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any that is free.")] = 8000,
    tls_cert: Annotated[Path | None, typer.Option(help="A PEM certificate, for HTTPS.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its key, if that is apart.")] = None,
    new_admin_key: Annotated[bool, typer.Option("--new-admin-key", help="Print another.")] = False,
) -> None:
    """Run the shared service: jobs, and Tinker's and OpenAI's APIs."""
    from etude.service import server

    if tls_key and not tls_cert:
        raise InputError("--tls-key needs --tls-cert.")
    tls = (tls_cert, tls_key) if tls_cert else None
    server.serve(expanded(data), host, port, settings or (), tls, new_admin_key)


@users.command("list")
def list_users() -> None:
    """List the users. For admins."""
    rows = [{"name": name} | rights for name, rights in _ask("GET", "/api/users").items()]
    show_table(rows, list(rows[0]))


@users.command("add")
def add_user(name: str, rights: RightsSettings = None) -> None:
    """Make a user, and print its first key. For admins."""
    if name in _ask("GET", "/api/users"):
        raise InputError(f"There is already a user {name}. For a key: etude keys new {name}")
    _change(name, rights)
    new_key(name)


@users.command("set")
def set_user(name: str, rights: RightsSettings = None) -> None:
    """Change a user's rights or quotas. For admins."""
    if name not in _ask("GET", "/api/users"):
        raise InputError(f"There is no user {name}. See `etude users list`.")
    row = {"name": name} | _change(name, rights)
    show_table([row], list(row))


@keys.command("list")
def list_keys() -> None:
    """List your keys; for an admin, everyone's."""
    show_table(_ask("GET", "/api/keys"), ("id", "user", "revoked"))


@keys.command("new")
def new_key(user: str) -> None:
    """Print a new key for a user. For admins."""
    print(_ask("POST", "/api/keys", params={"user": user})["key"])


@keys.command()
def revoke(id: str) -> None:
    """Refuse a key from now on. Its id is in `etude keys list`."""
    _ask("DELETE", f"/api/keys/{quote(id, safe='')}")


def _change(name: str, rights: list[str] | None) -> Any:
    from etude.runs.recipes import parse_overrides, validate
    from etude.service.schemas import Rights

    changes = validate(parse_overrides(rights or (), Rights), Rights).model_dump(exclude_unset=True)
    return _ask("PATCH", f"/api/users/{quote(name, safe='')}", json=changes)


def _ask(method: str, path: str, **options: Any) -> Any:
    from etude.service.client.connection import ServiceConnection

    return ServiceConnection(None, None).request(method, path, **options)
