"""Finding an environment by name, and checking its settings."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from etude.core.env import Env
from etude.core.errors import InputError, locate, suggest
from etude.core.settings import explain
from etude.envs.adapters.gymnasium import Gymnasium
from etude.envs.adapters.mcp import with_servers
from etude.envs.adapters.reasoning_gym import ReasoningGym
from etude.envs.adapters.skyrl import SkyRL
from etude.envs.adapters.textarena import TextArena
from etude.envs.adapters.trl import TRL, batch_env, is_batch_function
from etude.envs.adapters.verifiers import Verifiers
from etude.envs.agent import agent_env, is_agent
from etude.envs.alfworld import ALFWorld
from etude.envs.calculator import Calculator
from etude.envs.chat import Chat
from etude.envs.choice import Choice
from etude.envs.code import Code
from etude.envs.config import MIX, OneEnv
from etude.envs.function import arity, env_for
from etude.envs.geometry import Geometry
from etude.envs.gomoku import Gomoku
from etude.envs.math import Math
from etude.envs.packages.installed import find_installed, installed
from etude.envs.parcels import Parcels
from etude.envs.qa import QA
from etude.envs.remote.openenv import env_at
from etude.envs.remote.wire import TOKEN_NAME, is_address
from etude.envs.rubric import Judged, Rubric, env_of
from etude.envs.search import Search
from etude.envs.shop import Shop
from etude.envs.signals import check_math_verify
from etude.envs.skill_wrapper import briefed, curated
from etude.envs.sql import SQL
from etude.envs.support.env import Support
from etude.envs.swe.env import SWE
from etude.skills.config import SkillsConfig
from etude.system import user_code
from etude.system.signatures import arguments_of, parameters_model

BUILT_IN: dict[str, type[Env]] = {
    "alfworld": ALFWorld,
    "calculator": Calculator,
    "chat": Chat,
    "choice": Choice,
    "code": Code,
    "geometry": Geometry,
    "gomoku": Gomoku,
    "judged": Judged,
    "math": Math,
    "parcels": Parcels,
    "qa": QA,
    "search": Search,
    "shop": Shop,
    "sql": SQL,
    "support": Support,
    "swe": SWE,
    "gymnasium": Gymnasium,
    "reasoning-gym": ReasoningGym,
    "skyrl": SkyRL,
    "textarena": TextArena,
    "trl": TRL,
    "verifiers": Verifiers,
}

Definition = type[Env] | Callable[..., Any] | Rubric
"""An Env class, a reward function, an agent or a rubric."""


@dataclass(frozen=True)
class Environment:
    cls: type[Env]
    make: Callable[[], Env]
    settings: dict[str, Any]
    """Its own keys, with their defaults filled in."""
    version: str | None
    """Its package's version, its own, and a hash of its source code, where those can be found."""
    origin: tuple[OneEnv, Definition | None]
    """What another process loads it from."""
    chosen: dict[str, Any]
    """Those of `settings` that are not at their default."""
    wrapped: "Environment | None" = None
    """For a curator's: the one whose tasks its streams are made of."""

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
    user_code.cached.cache_clear()
    package = None if definition or config.name in BUILT_IN else find_installed(config.name)
    token_name = str((config.model_extra or {}).get("token_env", TOKEN_NAME))
    named = definition or find(config.name, token_name)
    cls, model = _class_of(named), settings_of(named)
    settings = _checked(model, config, plays)
    for part, _ in named.parts.values() if isinstance(named, Rubric) else [(named, 1.0)]:
        if callable(part):
            check_math_verify(part)
    paths = {key: value for key, value in settings.items() if isinstance(value, Path)}
    origin = config.model_copy(update=paths), None if is_address(config.name) else named
    defaults = {field.alias: field.default for field in model.model_fields.values()}
    chosen = {key: value for key, value in settings.items() if repr(value) != repr(defaults[key])}
    env = Environment(cls, partial(cls, **settings), settings, None, origin, chosen)
    if not plays:
        return env
    if isinstance(roles := env.declared("roles"), str) or not roles:
        raise InputError(f"{cls.__name__}.roles must be a tuple of names, as in ('agent',).")
    source = user_code.version_of(cls if isinstance(named, Rubric) else named)
    if cls in BUILT_IN.values() and isinstance(cls.version, str):
        source = (
            None  # an upgrade that leaves its rewards alone then keeps a run's pending episodes
        )
    versions = [package and package.version, env.declared("version"), source]
    if isinstance(cls.roles, property):
        cls = type(cls.__name__, (cls,), {"roles": tuple(roles)})
    if config.mcp:
        cls = with_servers(cls, config.mcp)
    version = ", ".join(str(part) for part in versions if part) or None
    env = replace(env, cls=cls, make=partial(cls, **settings), version=version)
    return _with_skills(env, config.skills)


def _with_skills(env: Environment, config: SkillsConfig) -> Environment:
    if config.curate:
        cls = curated(env.cls, env.make, env.declared, config)
        return replace(env, cls=cls, make=cls, wrapped=env)
    if config.library:
        make, library = briefed(env.make, config)
        return replace(env, make=make, version=", ".join(filter(None, [env.version, library])))
    return env


def settings_of(definition: Definition) -> type[BaseModel]:
    cls = _class_of(definition)
    if isinstance(definition, type | Rubric) or is_batch_function(definition):
        return parameters_model(cls)
    return parameters_model(definition, 2 if is_agent(definition) else arity(definition))


def is_name(name: str) -> bool:
    return (
        name in BUILT_IN
        or is_address(name)
        or user_code.is_code(name)
        or bool(find_installed(name))
    )


def find(name: str, token_name: str = TOKEN_NAME) -> Definition:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if is_address(name):
        return env_at(name, token_name)
    if not is_name(name):
        known = [*BUILT_IN, MIX, *(one.entry.name for one in installed())]
        raise InputError(
            f"There is no environment {name!r}. {suggest(name, known)} Your own is written "
            "file.py:Name, a server's ws://HOST:PORT, and `etude env install` adds a package's."
        )
    package = find_installed(name)
    definition: Definition = package.load() if package else user_code.find(name)
    return definition


def _class_of(definition: Definition) -> type[Env]:
    if isinstance(definition, Rubric):
        return env_of(definition)
    if not callable(definition) or (
        isinstance(definition, type) and not issubclass(definition, Env)
    ):
        raise InputError(f"{definition!r} is neither a subclass of etude.Env nor a function.")
    if not isinstance(definition, type):
        batched = is_batch_function(definition)
        return (batch_env if batched else agent_env if is_agent(definition) else env_for)(
            definition
        )
    cls: type[Env] = definition
    if cls.step is Env.step and cls.play is Env.play:
        raise InputError(f"{cls.__name__} needs a method step(self, action).")
    return cls


def _checked(model: type[BaseModel], config: OneEnv, plays: bool) -> dict[str, Any]:
    given, reserved = config.model_extra or {}, type(config).model_fields
    names = [str(field.alias) for field in model.model_fields.values()]
    if taken := set(names) & set(reserved):
        raise InputError(f"Etude itself reads env.{taken.pop()}. Rename that parameter.")
    try:
        return arguments_of(model, given)
    except ValidationError as error:
        if not plays and all(problem["type"] == "missing" for problem in error.errors()):
            return {}
        known = dict.fromkeys([*names, *reserved])
        raise InputError(explain(error, known, "env.")) from None
