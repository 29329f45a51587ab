"""`etude env install`: pip or uv, and then a check that what it brought can be imported."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import invalidate_caches
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from etude.core.errors import InputError
from etude.core.paths import expanded
from etude.envs.packages.installed import GROUP
from etude.system.extras import need

SECONDS = 3600.0
KEPT = ("etude", "torch", "transformers")
"""An environment's requirements must not change these under a run that is to carry on."""
VERIFIERS = "verifiers>=0.4,<0.5"
SURVEY = f"""
import json, sys
from importlib.metadata import distributions
found = {{}}
for d in distributions():
    record = next((f.locate() for f in d.files or () if f.name == "RECORD"), None)
    found.setdefault(d.name, {{
        "stamp": [d.version, record and record.stat().st_mtime_ns],
        "environments": [e.name for e in d.entry_points if e.group == {GROUP!r}],
    }})
json.dump(found, sys.stdout)
"""
"""Runs in a new process, which sees an editable install's path."""


def requirement(given: str) -> str:
    """What pip calls a path, a git URL, or `NAME`, `NAME==VERSION` or `NAME@VERSION`."""
    path = expanded(given)
    is_path = given.startswith((".", "/", "~")) or given.endswith((".whl", ".tar.gz"))
    if given.startswith("-") or not given.strip():
        raise InputError(f"{given!r} is not a path, a git URL or a package's name.")
    if (path / "pyproject.toml").is_file() or (path / "setup.py").is_file() or path.is_file():
        return str(path.absolute())
    if found := re.fullmatch(r"([\w.-]+@[\w.-]+):(?!//)(.+)", given):
        return f"git+ssh://{found[1]}/{found[2].lstrip('/')}"
    if re.match(r"(https?|ssh|git|file)://", given):
        return given if re.search(r"\.(whl|zip|tar\.gz)([?#].*)?$", given) else f"git+{given}"
    if is_path and "://" not in given:
        raise InputError(f"There is no package at {path}: no pyproject.toml, and no wheel.")
    return re.sub(r"^([\w.-]+)@v?(\d[\w.+!-]*)$", r"\1==\2", given)


def install(given: str, options: Sequence[str], editable: bool = False) -> list[str]:
    """The names of the environments that it declares."""
    wanted, before = requirement(given), _survey()
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        pins.write("".join(f"{name}=={version(name)}\n" for name in KEPT))
        pins.flush()
        command = [*_installer(sys.executable), "--constraint", pins.name, *options]
        _run([*command, *["--editable"] * editable, wanted], given)
    invalidate_caches()
    after, named = _survey(), _plain(re.split(r"[^\w.-]", wanted)[0])
    changed = [k for k, facts in after.items() if facts != before.get(k) or _plain(k) == named]
    names = [name for package in changed for name in after[package]["environments"]]
    if changed and not names:
        raise InputError(
            f"{given} is installed, but declares no environment. Its pyproject.toml needs a table "
            f'[project.entry-points."{GROUP}"]. A verifiers task set needs --verifiers VENV.'
        )
    return names


def install_for_verifiers(given: str, venv: Path, options: Sequence[str], editable: bool) -> None:
    uv, python, wanted = (
        need("uv", "verifiers").find_uv_bin(),
        venv / "bin" / "python",
        requirement(given),
    )
    if not python.exists():
        if venv.exists() and (not venv.is_dir() or any(venv.iterdir())):
            raise InputError(f"{venv} is in use, and is not a virtual environment.")
        _run([uv, "venv", "--quiet", "--python", sys.executable, str(venv)], given)
    command = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", str(python)]
    _run([*command, *options, VERIFIERS, *["--editable"] * editable, wanted], given)


def _installer(python: str) -> list[str]:
    if find_spec("pip"):
        return [python, "-m", "pip", "install", "--quiet", "--no-input"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--quiet", "--python", python]
    raise InputError(f"This Python has neither pip nor uv. Run: {python} -m ensurepip")


def _run(command: Sequence[str], given: str) -> None:
    settings = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=SECONDS, env=settings
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"Installing {given} took over {SECONDS:g} s.") from None
    if done.returncode:
        noise = ("WARNING", "[notice]", "note:", "hint:")
        lines = [line for line in (done.stdout + done.stderr).splitlines() if line.strip()]
        said = [line for line in lines if not line.strip().startswith(noise)][-12:]
        raise InputError(
            "\n  ".join([f"{given} could not be installed. The installer said:", *said])
        )


def _survey() -> dict[str, dict[str, list[str]]]:
    done = subprocess.run(
        [sys.executable, "-P", "-c", SURVEY], capture_output=True, check=True, timeout=SECONDS
    )
    found: dict[str, dict[str, list[str]]] = json.loads(done.stdout)
    return found


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
