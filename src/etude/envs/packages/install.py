"""`etude env install`: runs pip or uv, and finds the environments that the package declares."""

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
from etude.system.user_code import need

SECONDS = 3600.0
PINNED = ("etude", "torch", "transformers")
"""An environment's requirements must not change these under a run that is to carry on."""
VERIFIERS = "verifiers>=0.4,<0.5"
LIST_PACKAGES = f"""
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
"""Code that lists the packages. A new process runs it, to see an editable install's path."""


def requirement(source: str) -> str:
    """Turn a path, a git URL, `NAME`, `NAME==VERSION` or `NAME@VERSION` into pip's form."""
    path = expanded(source)
    is_path = source.startswith((".", "/", "~")) or source.endswith((".whl", ".tar.gz"))
    if source.startswith("-") or not source.strip():
        raise InputError(f"{source!r} is not a path, a git URL or a package's name.")
    if (path / "pyproject.toml").is_file() or (path / "setup.py").is_file() or path.is_file():
        return str(path.absolute())
    if found := re.fullmatch(r"([\w.-]+@[\w.-]+):(?!//)(.+)", source):
        return f"git+ssh://{found[1]}/{found[2].lstrip('/')}"
    if re.match(r"(https?|ssh|git|file)://", source):
        return source if re.search(r"\.(whl|zip|tar\.gz)([?#].*)?$", source) else f"git+{source}"
    if is_path and "://" not in source:
        raise InputError(f"There is no package at {path}: no pyproject.toml, and no wheel.")
    return re.sub(r"^([\w.-]+)@v?(\d[\w.+!-]*)$", r"\1==\2", source)


def install(source: str, options: Sequence[str], editable: bool = False) -> list[str]:
    """Install a package, and return the names of the environments that it declares."""
    wanted, before = requirement(source), _list_packages()
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as pins:
        pins.write("".join(f"{name}=={version(name)}\n" for name in PINNED))
        pins.flush()
        command = [*_installer(sys.executable), "--constraint", pins.name, *options]
        _run([*command, *_target(wanted, editable)], source)
    invalidate_caches()
    after = _list_packages()
    named = _normalized(re.split(r"[^\w.-]", wanted)[0])
    changed = [
        k for k, details in after.items() if details != before.get(k) or _normalized(k) == named
    ]
    names = [name for package in changed for name in after[package]["environments"]]
    if changed and not names:
        raise InputError(
            f"{source} is installed, but declares no environment. Its pyproject.toml needs a table "
            f'[project.entry-points."{GROUP}"]. A verifiers task set needs --verifiers VENV.'
        )
    return names


def install_for_verifiers(source: str, venv: Path, options: Sequence[str], editable: bool) -> None:
    """Install a verifiers task set in `venv`, which is made if it does not exist."""
    uv = need("uv", "verifiers").find_uv_bin()
    python = venv / "bin" / "python"
    wanted = requirement(source)
    if not python.exists():
        if venv.exists() and (not venv.is_dir() or any(venv.iterdir())):
            raise InputError(f"{venv} is in use, and is not a virtual environment.")
        _run([uv, "venv", "--quiet", "--python", sys.executable, str(venv)], source)
    command = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", str(python)]
    _run([*command, *options, VERIFIERS, *_target(wanted, editable)], source)


def _target(wanted: str, editable: bool) -> list[str]:
    return ["--editable", wanted] if editable else [wanted]


def _installer(python: str) -> list[str]:
    if find_spec("pip"):
        return [python, "-m", "pip", "install", "--quiet", "--no-input"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--quiet", "--python", python]
    raise InputError(f"This Python has neither pip nor uv. Run: {python} -m ensurepip")


def _run(command: Sequence[str], source: str) -> None:
    settings = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=SECONDS, env=settings
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"Installing {source} took over {SECONDS:g} s.") from None
    if done.returncode:
        noise = ("WARNING", "[notice]", "note:", "hint:")
        lines = [line for line in (done.stdout + done.stderr).splitlines() if line.strip()]
        tail = [line for line in lines if not line.strip().startswith(noise)][-12:]
        raise InputError(
            "\n  ".join([f"{source} could not be installed. The installer said:", *tail])
        )


def _list_packages() -> dict[str, dict[str, list[str]]]:
    done = subprocess.run(
        [sys.executable, "-P", "-c", LIST_PACKAGES],
        capture_output=True,
        check=True,
        timeout=SECONDS,
    )
    found: dict[str, dict[str, list[str]]] = json.loads(done.stdout)
    return found


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
