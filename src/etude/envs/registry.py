"""Finding an environment by name, and checking its settings."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from etude.core import code
from etude.core.env import Env
from etude.core.errors import InputError, locate, suggest
from etude.core.settings import explain
from etude.core.signatures import parameters_model
from etude.envs.alfworld import ALFWorld
from etude.envs.calculator import Calculator
from etude.envs.chat import Chat
from etude.envs.choice import Choice
from etude.envs.code import Code
from etude.envs.config import MIX, Located, OneEnv
from etude.envs.function import arity, env_for
from etude.envs.geometry import Geometry
from etude.envs.math import Math
from etude.envs.qa import QA
from etude.envs.rubric import Judged, Rubric, env_of
from etude.envs.search import Search
from etude.envs.shop import Shop
from etude.envs.sql import SQL
from etude.envs.swe.env import SWE

log = logging.getLogger(__name__)

BUILT_IN: dict[str, type[Env]] = {
    "alfworld": ALFWorld,
    "calculator": Calculator,
    "chat": Chat,
    "choice": Choice,
    "code": Code,
    "geometry": Geometry,
    "judged": Judged,
    "math": Math,
    "qa": QA,
    "search": Search,
    "shop": Shop,
    "sql": SQL,
    "swe": SWE,
}

Definition = type[Env] | Callable[..., Any] | Rubric
"""An Env class, a reward function or a rubric."""


@dataclass(frozen=True)
class Environment:
    cls: type[Env]
    make: Callable[[], Env]
    settings: dict[str, Any]
    """Its own keys, with their defaults filled in."""
    version: str | None
    """A hash of its source code, where that can be found."""

    def declared(self, name: str) -> Any:
        """An attribute of its class. A property needs an instance."""
        if not isinstance(value := getattr(self.cls, name), property):
            return value
        with explained("The environment"):
            return getattr(self.make(), name)


@contextmanager
def explained(who: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else locate(error)
        raise InputError(f"{who} cannot run: {cause.rstrip('.')}.") from error


def load_environment(
    config: OneEnv, definition: Definition | None = None, plays: bool = True
) -> Environment:
    """Without `plays`, a required key may be left out."""
    named = definition or find(config.name)
    definition = env_of(named) if isinstance(named, Rubric) else named
    model = settings_of(definition)
    settings = _checked(model, config, plays)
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
    return Environment(cls, partial(cls, **settings), settings, code.version_of(definition))


def settings_of(definition: Callable[..., Any]) -> type[BaseModel]:
    if not callable(definition) or (
        isinstance(definition, type) and not issubclass(definition, Env)
    ):
        raise InputError(f"{definition!r} is neither a subclass of etude.Env nor a function.")
    return parameters_model(definition, 0 if isinstance(definition, type) else arity(definition))


def find(name: str) -> Definition:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not (parts := code.split_name(name)):
        raise InputError(
            f"There is no environment {name!r}. {suggest(name, [*BUILT_IN, MIX])} "
            "Your own is written file.py:Name."
        )
    definition: Definition = code.load(*parts)
    return definition


def _checked(model: type[BaseModel], config: OneEnv, plays: bool) -> dict[str, Any]:
    given, reserved = config.model_extra or {}, type(config).model_fields
    names = {name: str(field.alias) for name, field in model.model_fields.items()}
    if taken := set(names.values()) & set(reserved):
        raise InputError(f"Etude itself reads env.{taken.pop()}. Rename that parameter.")
    try:
        values = {names[name]: value for name, value in model.model_validate(given)}
    except ValidationError as error:
        if not plays and all(problem["type"] == "missing" for problem in error.errors()):
            return {}
        known = dict.fromkeys([*names.values(), *reserved])
        raise InputError(explain(error, known, "env.")) from None
    for name, value in values.items():
        if isinstance(value, Path) and name in given:
            folder = given[name].folder if isinstance(given[name], Located) else ""
            values[name] = Path(os.path.abspath(folder / value.expanduser()))
    return values
