"""Python that is not Etude's: importing it by name, parsing it, and telling when it has changed.

A user's own code is named as `file.py:name` or `module:name`.
"""

import ast
import gc
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from etude.core.errors import InputError, describe, locate, suggest
from etude.core.paths import expanded

PREFIX = "etude_user_"
"""How the name of a module that was imported from a file begins."""
TRAIN_CALLS = ("train", "etude.train", "control.train", "etude.control.train")
SIMPLE_STATEMENTS = (ast.Expr, ast.Assign, ast.AnnAssign, ast.Return)
_PARSING = threading.Lock()


def split_name(name: str) -> tuple[str, str] | None:
    """The file and the attribute of `file.py:Name`; None for a name of another kind."""
    file, _, attribute = name.rpartition(":") if ".py:" in name else (name, "", "")
    return (file, attribute) if file.endswith(".py") else None


def anchored(name: str, folder: Path) -> str:
    """A name with its file, if it has one, made absolute."""
    parts = split_name(name)
    if not parts:
        return name
    return os.path.abspath(folder / expanded(parts[0])) + name.removeprefix(parts[0])


def load(file: str, attribute: str) -> Any:
    """Import a file, and return one of its attributes."""
    module = import_file(expanded(file))
    if not hasattr(module, attribute):
        defined = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        lack = f"has no {attribute!r}" if attribute else f"needs a name after it: {file}:Name"
        raise InputError(f"{file} {lack}. {suggest(attribute, defined)}")
    return getattr(module, attribute)


def is_code(name: str) -> bool:
    """Whether a name is written `file.py:name` or `module:name`."""
    return bool(split_name(name) or re.fullmatch(r"\w+(\.\w+)*:\w+", name))


def find(name: str) -> Any:
    """The object that `file.py:name` or `module:name` names."""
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
    """`find`, once for each name: editing a file must not change a run that is under way."""
    return find(name)


def version_suffix(name: str | None) -> str:
    """What a setting that may name a user's file adds to a version."""
    return f", {version_of(cached(name))}" if name and split_name(name) else ""


def name_of(definition: Callable[..., Any]) -> str:
    """What a recipe calls a class or a function that was given as an object."""
    named = definition if hasattr(definition, "__qualname__") else type(definition)
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    return f"{Path(file).resolve() if file else named.__module__}:{named.__qualname__}"


def version_of(definition: Callable[..., Any]) -> str | None:
    """A hash of a definition's whole file, and of the plain values that it has captured.

    A training script has a second hash after a dash, which stays the same if only its `steps=` or
    what follows its training is edited.
    """
    captured: list[Any] = []
    if isinstance(definition, partial):
        captured = list(definition.args)
        definition = definition.func
    if getattr(definition, "__name__", "") == "<lambda>":  # those of one file have one name
        captured.append(repr([*definition.__code__.co_positions()]))
    elif not hasattr(definition, "__qualname__"):  # an object that can be called
        captured += getattr(definition, "__dict__", {}).values()
    try:
        file = getattr(sys.modules.get(definition.__module__), "__file__", None)
        code = Path(file).read_bytes() if file else inspect.getsource(definition).encode()
        captured += [cell.cell_contents for cell in getattr(definition, "__closure__", None) or ()]
    except (OSError, TypeError, ValueError, AttributeError):
        return None
    values = [value for value in captured if isinstance(value, str | int | float)]
    script = _before_training(code)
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
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.append(folder)  # for its own helper modules
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        cause = describe(error) if isinstance(error, SyntaxError) else locate(error)
        raise InputError(f"{path} could not be imported: {cause}") from error
    return module


def _before_training(source: bytes) -> bytes | None:
    """A script without its comments, its `steps=`, or what it does once it has trained.

    Returns None for a file that starts no run.
    """
    if b"train(" not in source:
        return None
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    calls = [
        n for n in ast.walk(tree) if isinstance(n, ast.Call) and ast.unparse(n.func) in TRAIN_CALLS
    ]
    if not calls:
        return None
    for call in calls:
        call.keywords = [keyword for keyword in call.keywords if keyword.arg != "steps"]
    _cut_after(tree, max(calls, key=lambda call: call.lineno))
    return ast.unparse(tree).encode()


def _cut_after(parent: ast.AST, call: ast.Call) -> None:
    """Drop the statements that follow the call. In a loop, they come before the next one."""
    body = getattr(parent, "body", None)
    if not isinstance(body, list) or isinstance(parent, ast.For | ast.While):
        return
    for index, statement in enumerate(body):
        if call in ast.walk(statement):
            _cut_after(statement, call)
            # What follows a function's definition may run before the function does.
            if isinstance(statement, SIMPLE_STATEMENTS):
                del body[index + 1 :]
            return


def parse_python(source: str, mode: Literal["exec", "eval"] = "exec") -> Any:
    """`ast.parse`, without its warnings.

    Python 3.11 counts the depth of all threads' parses as one, and raises SystemError if another
    thread parses meanwhile. Only a finaliser can let one in, so none is run.
    """
    with _PARSING, warnings.catch_warnings(action="ignore"):
        collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source, mode=mode)
        finally:
            if collecting:
                gc.enable()


def need(module: str, extra: str) -> Any:
    """Import a library that only an extra installs, or say how to install it."""
    remedy = f"pip install 'etude[{extra}]'"
    library = module.partition(".")[0]
    if importlib.util.find_spec(library) is None:
        raise InputError(f"This needs {library}, which is not installed. Run: {remedy}")
    try:
        return importlib.import_module(module)
    except Exception as error:  # an import runs the library's own code
        raise InputError(
            f"{module} is installed, and fails to import ({describe(error)}). "
            f"Try: {remedy} --upgrade"
        ) from error
