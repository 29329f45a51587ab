"""Finds an environment by name, and checks its settings. A new built-in is a line in `BUILT_IN`."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from etude.core.env import Env
from etude.core.errors import InputError, locate, suggest
from etude.core.settings import explain
from etude.envs.adapters.mcp import with_servers
from etude.envs.adapters.trl import TRL, batch_env, is_batch_function
from etude.envs.adapters.trl_environment import Stateless, factory_env, is_factory
from etude.envs.config import MIX, OneEnv
from etude.envs.function import agent_env, arity, check_math_verify, is_agent, reward_env
from etude.envs.group_rewards import for_workers, with_group_rewards
from etude.envs.packages.installed import find_installed, installed
from etude.envs.remote.openenv import env_at
from etude.envs.remote.wire import TOKEN_NAME, is_address
from etude.envs.reward_model import ModelScorer, RewardModel
from etude.envs.rubric import Rubric, rubric_env
from etude.skills.briefing import with_library
from etude.skills.config import SkillsConfig
from etude.skills.stream import with_curator
from etude.system import user_code
from etude.system.signatures import arguments_of, parameters_model

BUILT_IN = {
    "alfworld": "etude.envs.alfworld:ALFWorld",
    "browse": "etude.envs.browse:Browse",
    "calculator": "etude.envs.calculator:Calculator",
    "chat": "etude.envs.chat:Chat",
    "choice": "etude.envs.choice:Choice",
    "code": "etude.envs.code:Code",
    "geometry": "etude.envs.geometry:Geometry",
    "gomoku": "etude.envs.gomoku:Gomoku",
    "harbor": "etude.envs.containers.harbor:Harbor",
    "judged": "etude.envs.rubric:Judged",
    "math": "etude.envs.math:Math",
    "parcels": "etude.envs.parcels:Parcels",
    "qa": "etude.envs.qa:QA",
    "r2e-gym": "etude.envs.containers.r2e:R2EGym",
    "scored": "etude.envs.group_rewards:Scored",
    "search": "etude.envs.search:Search",
    "shop": "etude.envs.shop:Shop",
    "webshop": "etude.envs.webshop.env:WebShop",
    "sql": "etude.envs.sql:SQL",
    "support": "etude.envs.support.env:Support",
    "swe": "etude.envs.swe.env:SWE",
    "swe-bench": "etude.envs.containers.swebench:SweBench",
    "swe-gym": "etude.envs.containers.swebench:SweGym",
    "gymnasium": "etude.envs.adapters.gymnasium:Gymnasium",
    "reasoning-gym": "etude.envs.adapters.reasoning_gym:ReasoningGym",
    "skyrl": "etude.envs.adapters.skyrl:SkyRL",
    "textarena": "etude.envs.adapters.textarena:TextArena",
    "trl": "etude.envs.adapters.trl:TRL",
    "verifiers": "etude.envs.adapters.verifiers:Verifiers",
}
"""The class of each built-in environment. A module is imported when a recipe first names it."""

Definition = type[Env] | Callable[..., Any] | Rubric
"""An Env class, a reward function, an agent, a rubric, or one of TRL's environment factories."""


@dataclass(frozen=True)
class Environment:
    """A loaded environment: its class, and a factory that has its settings."""

    cls: type[Env]
    make: Callable[[], Env]
    settings: dict[str, Any]
    """The arguments of its `__init__`, with their defaults filled in."""
    version: str | None
    """The package's version, the declared one and a hash of the source, where each is known."""
    origin: tuple[OneEnv, Definition | None]
    """What another process loads it from."""
    chosen: dict[str, Any]
    """The `settings` that are not at their default."""
    wrapped: "Environment | None" = None
    """For a curator's environment: the environment whose tasks make up its streams."""
    reward_models: tuple[RewardModel, ...] = ()
    """Those of `[env.reward_models]`."""
    loaded: list[ModelScorer] = field(default_factory=list)
    """Keeps the reward models that were loaded before the run."""

    def declared(self, name: str) -> Any:
        """Read an attribute of the class, or of a new instance if it is a property."""
        value = getattr(self.cls, name)
        if not isinstance(value, property):
            return value
        with explained("The environment"):
            return getattr(self.make(), name)


@contextmanager
def explained(who: str) -> Iterator[None]:
    """Turn an exception from the user's code into an InputError that says `who` cannot run."""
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
    """Find an environment, check its settings, and apply its MCP and skills wrappers.

    Without `plays` only its tasks are wanted, so a required setting may be left out.
    """
    user_code.cached.cache_clear()
    package = None
    if not definition:
        if config.name not in BUILT_IN:
            package = find_installed(config.name)
        definition = find(config.name, str((config.model_extra or {}).get("token_env", TOKEN_NAME)))
    if definition is TRL and "tools" in (config.model_extra or {}):
        definition = Stateless
    cls, model = _class_of(definition), settings_of(definition)
    settings = _checked_settings(model, config, plays)
    parts = definition.parts.values() if isinstance(definition, Rubric) else [(definition, 1.0)]
    for part, _ in parts:
        if callable(part):
            check_math_verify(part)
    paths = {key: value for key, value in settings.items() if isinstance(value, Path)}
    origin = config.model_copy(update=paths), None if is_address(config.name) else definition
    defaults = {each.alias: each.default for each in model.model_fields.values()}
    chosen = {key: value for key, value in settings.items() if repr(value) != repr(defaults[key])}
    env = Environment(cls, partial(cls, **settings), settings, None, origin, chosen)
    if not plays:
        return env
    roles = env.declared("roles")
    if isinstance(roles, str) or not roles:
        raise InputError(f"{cls.__name__}.roles must be a tuple of names, as in ('agent',).")
    versions = [package and package.version, env.declared("version")]
    # A built-in with a fixed version keeps a run's pending episodes through an upgrade.
    is_built_in = f"{cls.__module__}:{cls.__qualname__}" in BUILT_IN.values()
    if not (is_built_in and isinstance(cls.version, str)):
        versions.append(user_code.version_of(cls if isinstance(definition, Rubric) else definition))
    if isinstance(cls.roles, property):
        cls = type(cls.__name__, (cls,), {"roles": tuple(roles)})
    if config.mcp:
        cls = with_servers(cls, config.mcp)
    models: tuple[RewardModel, ...] = ()
    if config.reward_models or config.judges:
        cls, models = with_group_rewards(cls, config)
        env = replace(env, origin=(for_workers(origin[0], cls, models), origin[1]))
    version = ", ".join(str(part) for part in versions if part) or None
    env = replace(
        env, cls=cls, make=partial(cls, **settings), version=version, reward_models=models
    )
    return _with_skills(env, config.skills)


def _with_skills(env: Environment, config: SkillsConfig) -> Environment:
    if config.curate:
        cls = with_curator(env.cls, env.make, env.declared, config)
        return replace(env, cls=cls, make=cls, wrapped=env)
    if config.library:
        make, library = with_library(env.cls, env.make, config)
        return replace(env, make=make, version=", ".join(filter(None, [env.version, library])))
    return env


def settings_of(definition: Definition) -> type[BaseModel]:
    """The pydantic model of the `[env]` keys that a definition takes."""
    cls = _class_of(definition)
    if isinstance(definition, type | Rubric) or is_factory(definition):
        return parameters_model(cls)
    if is_batch_function(definition):
        return parameters_model(cls)
    return parameters_model(definition, 2 if is_agent(definition) else arity(definition))


def is_name(name: str) -> bool:
    """Whether `name` names an environment, and not a recipe or a task file."""
    return (
        name in BUILT_IN
        or is_address(name)
        or user_code.is_code(name)
        or bool(find_installed(name))
    )


def built_in_class(name: str) -> type[Env]:
    cls: type[Env] = pkgutil.resolve_name(BUILT_IN[name])
    return cls


def find(name: str, token_name: str = TOKEN_NAME) -> Definition:
    """Resolve a built-in name, a server address, an installed name or `file.py:Name`."""
    if name in BUILT_IN:
        return built_in_class(name)
    if is_address(name):
        return env_at(name, token_name)
    if not is_name(name):
        known = [*BUILT_IN, MIX, *(package.entry.name for package in installed())]
        raise InputError(
            f"There is no environment {name!r}. {suggest(name, known)} Your own is written "
            "file.py:Name, a server's ws://HOST:PORT, and `etude env install` adds a package's."
        )
    package = find_installed(name)
    definition: Definition = package.load() if package else user_code.find(name)
    return definition


def _class_of(definition: Definition) -> type[Env]:
    if isinstance(definition, Rubric):
        return rubric_env(definition)
    if is_factory(definition):
        return factory_env(definition)
    if not callable(definition) or (
        isinstance(definition, type) and not issubclass(definition, Env)
    ):
        raise InputError(f"{definition!r} is neither a subclass of etude.Env nor a function.")
    if not isinstance(definition, type):
        if is_batch_function(definition):
            return batch_env(definition)
        return agent_env(definition) if is_agent(definition) else reward_env(definition)
    cls: type[Env] = definition
    if cls.step is Env.step and cls.play is Env.play:
        raise InputError(f"{cls.__name__} needs a method step(self, action).")
    return cls


def _checked_settings(model: type[BaseModel], config: OneEnv, plays: bool) -> dict[str, Any]:
    reserved = type(config).model_fields
    names = [str(each.alias) for each in model.model_fields.values()]
    if taken := set(names) & set(reserved):
        raise InputError(f"Etude itself reads env.{taken.pop()}. Rename that parameter.")
    try:
        return arguments_of(model, config.model_extra or {})
    except ValidationError as error:
        if not plays and all(problem["type"] == "missing" for problem in error.errors()):
            return {}
        known = dict.fromkeys([*names, *reserved])
        raise InputError(explain(error, known, "env.")) from None
