"""A user's own code, named as `file.py:name` or `module:name`."""

import hashlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, describe, locate, suggest
from etude.core.paths import expanded
from etude.system.training_scripts import before_training

PREFIX = "etude_user_"
"""Of the name of a module that was imported from a file."""


def split_name(name: str) -> tuple[str, str] | None:
    """The file and the attribute of `file.py:Name`; None for a name of another kind."""
    file, _, attribute = name.rpartition(":") if ".py:" in name else (name, "", "")
    return (file, attribute) if file.endswith(".py") else None


def anchored(name: str, folder: Path) -> str:
    """With its file, if it names one, made absolute."""
    if not (parts := split_name(name)):
        return name
    return os.path.abspath(folder / expanded(parts[0])) + name.removeprefix(parts[0])


def load(file: str, attribute: str) -> Any:
    module = import_file(expanded(file))
    if not hasattr(module, attribute):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        lack = f"has no {attribute!r}" if attribute else f"needs a name after it: {file}:Name"
        raise InputError(f"{file} {lack}. {suggest(attribute, own)}")
    return getattr(module, attribute)


def is_code(name: str) -> bool:
    return bool(split_name(name) or re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def find(name: str) -> Any:
    if parts := split_name(name):
        return load(*parts)
    if not is_code(name):
        raise InputError(f"{name!r} should be written file.py:name or module:name.")
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except (Exception, SystemExit) as error:
        raise InputError(f"{name} could not be imported: {describe(error)}") from error


@cache
def cached(name: str) -> Any:
    """For what each episode looks up: editing a file must not change a run that is under way."""
    return find(name)


def version_suffix(name: str | None) -> str:
    """For a setting that may name a user's file."""
    return f", {version_of(cached(name))}" if name and split_name(name) else ""


def name_of(definition: Callable[..., Any]) -> str:
    """What a recipe calls a class or a function that was given as an object."""
    named = definition if hasattr(definition, "__qualname__") else type(definition)
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    return f"{Path(file).resolve() if file else named.__module__}:{named.__qualname__}"


def version_of(definition: Callable[..., Any]) -> str | None:
    """From its whole file, for the helpers there, and from the plain values that it holds.

    A training script has a second hash after a dash, which stays the same if only its `steps=` or
    what follows its training is edited.
    """
    held: list[Any] = []
    if isinstance(definition, partial):
        held, definition = [*definition.args], definition.func
    if getattr(definition, "__name__", "") == "<lambda>":  # those of one file have one name
        held.append(repr([*definition.__code__.co_positions()]))
    elif not hasattr(definition, "__qualname__"):  # an object that can be called
        held += getattr(definition, "__dict__", {}).values()
    try:
        file = getattr(sys.modules.get(definition.__module__), "__file__", None)
        code = Path(file).read_bytes() if file else inspect.getsource(definition).encode()
        held += [cell.cell_contents for cell in getattr(definition, "__closure__", None) or ()]
    except (OSError, TypeError, ValueError, AttributeError):
        return None
    values = [value for value in held if isinstance(value, str | int | float)]
    script = before_training(code)
    return "-".join(
        hashlib.sha256(text + repr(values).encode()).hexdigest()[:16]
        for text in ([code, script] if script else [code])
    )


def import_file(path: Path, name: str | None = None) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    name = name or PREFIX + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # for its own helper modules
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        cause = describe(error) if isinstance(error, SyntaxError) else locate(error)
        raise InputError(f"{path} could not be imported: {cause}") from error
    return module
