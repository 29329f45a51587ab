"""Finding an environment by name, and checking its settings."""

import hashlib
import importlib.util
import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from etude.core.env import Env
from etude.core.errors import InputError, describe, suggest
from etude.core.settings import explain
from etude.core.signatures import parameters_model
from etude.envs.calculator import Calculator
from etude.envs.config import EnvConfig
from etude.envs.function import arity, env_for
from etude.envs.math import Math
from etude.envs.qa import QA
from etude.rollout.calls import locate

log = logging.getLogger(__name__)

BUILT_IN: dict[str, type[Env]] = {"calculator": Calculator, "math": Math, "qa": QA}

Definition = type[Env] | Callable[..., Any]
"""An Env class or a reward function."""


@dataclass(frozen=True)
class Environment:
    cls: type[Env]
    make: Callable[[], Env]
    settings: dict[str, Any]
    """Its own keys, with their defaults filled in."""
    version: str | None
    """A hash of its source code, where that can be found."""


def load_environment(config: EnvConfig, definition: Definition | None = None) -> Environment:
    definition = definition or find(config.name)
    model = settings_of(definition)
    settings = _checked(model, config.model_extra or {})
    if not isinstance(definition, type):
        cls = env_for(definition)
    elif definition.step is Env.step:  # type: ignore[attr-defined]
        raise InputError(f"{definition.__name__} needs a method step(self, action).")
    else:
        cls = definition
    if isinstance(cls.roles, str) or not cls.roles:
        raise InputError(f"{cls.__name__}.roles must be a tuple of names, as in ('agent',).")
    if "math_verify" in sys.modules:
        log.warning(
            "Environments run off the main thread, where math-verify's timeouts raise an error. "
            "Pass it parsing_timeout=None and timeout_seconds=None, or use env.name = 'math'."
        )
    return Environment(cls, partial(cls, **settings), settings, _version(definition))


def settings_of(definition: Definition) -> type[BaseModel]:
    if not callable(definition) or (
        isinstance(definition, type) and not issubclass(definition, Env)
    ):
        raise InputError(f"{definition!r} is neither a subclass of etude.Env nor a function.")
    return parameters_model(definition, 0 if isinstance(definition, type) else arity(definition))


def split_name(name: str) -> tuple[str, str] | None:
    """The file and the attribute of `file.py:Name`; None for a name of another kind."""
    file, _, attribute = name.rpartition(":") if ".py:" in name else (name, "", "")
    return (file, attribute) if file.endswith(".py") else None


def find(name: str) -> Definition:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not (parts := split_name(name)):
        raise InputError(
            f"There is no environment {name!r}. {suggest(name, BUILT_IN)} "
            "Your own is written file.py:Name."
        )
    file, attribute = parts
    module = _import(Path(file).expanduser())
    if not hasattr(module, attribute):
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        lack = f"has no {attribute!r}" if attribute else f"needs a name after it: {file}:Name"
        raise InputError(f"{file} {lack}. {suggest(attribute, own)}")
    definition: Definition = getattr(module, attribute)
    return definition


def name_of(definition: Definition) -> str:
    """What a recipe calls a class or a function that was given as an object."""
    named = definition if hasattr(definition, "__qualname__") else type(definition)
    file = getattr(sys.modules.get(named.__module__), "__file__", None)
    return f"{Path(file).resolve() if file else named.__module__}:{named.__qualname__}"


def _import(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    name = f"etude_env_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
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


def _checked(model: type[BaseModel], given: Mapping[str, Any]) -> dict[str, Any]:
    names = {name: str(field.alias) for name, field in model.model_fields.items()}
    if taken := set(names.values()) & set(EnvConfig.model_fields):
        raise InputError(f"Etude itself reads env.{taken.pop()}. Rename that parameter.")
    try:
        return {names[name]: value for name, value in model.model_validate(given)}
    except ValidationError as error:
        known = dict.fromkeys([*names.values(), *EnvConfig.model_fields])
        raise InputError(explain(error, known, "env.")) from None


def _version(definition: Definition) -> str | None:
    """From its whole file, for the helpers there, and from the plain values that it closes over."""
    try:
        file = getattr(sys.modules.get(definition.__module__), "__file__", None)
        code = Path(file).read_bytes() if file else inspect.getsource(definition).encode()
        held = [cell.cell_contents for cell in getattr(definition, "__closure__", None) or ()]
    except (OSError, TypeError, ValueError, AttributeError):
        return None
    values = [value for value in held if isinstance(value, str | int | float)]
    return hashlib.sha256(code + repr(values).encode()).hexdigest()[:16]
