"""Finds what an environment's code uses: a row's columns, which Etude then leaves alone, and
reward models, which it loads before the run."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

from etude.core.env import Env
from etude.data.cells import plain
from etude.data.draft import EVERY, EnvColumns
from etude.envs.adapters.reasoning_gym import ReasoningGym
from etude.envs.adapters.skyrl import SkyRL
from etude.envs.adapters.trl import TRL, found
from etude.envs.adapters.verifiers import Verifiers
from etude.envs.function import is_agent
from etude.envs.registry import Environment, explained
from etude.envs.reward_model import RewardModel
from etude.envs.rubric import Rubric

WHOLE_ROW_ADAPTERS = (ReasoningGym, SkyRL, Verifiers)


def env_columns(env: Environment) -> EnvColumns:
    """The columns that the class declares, and those that the user's code names in a string."""
    cls, definition = env.cls, env.origin[1]
    if issubclass(cls, WHOLE_ROW_ADAPTERS):
        return EnvColumns(frozenset([EVERY]))
    roots = [definition]
    if issubclass(cls, TRL):
        functions = env.settings.get("functions", ())
        roots += [found(f) if isinstance(f, str) else f for f in functions]
    named = {name for root in roots for name in _strings(root, set())} - {EVERY}
    if isinstance(definition, type):
        opens = cls.reset is not Env.reset or cls.play is not Env.play
    else:
        opens = definition is None or (callable(definition) and is_agent(definition))
    reads = frozenset(map(plain, [*cls.reads, *cls.requires, *named]))
    return EnvColumns(reads, opens, cls._shows_task_tools)


def reward_models_of(env: Environment) -> list[RewardModel]:
    """Those of the recipe, and those that the environment's code refers to."""
    functions = env.settings.get("functions", ()) if issubclass(env.cls, TRL) else ()
    waiting = [env.origin[1], *(found(f) if isinstance(f, str) else f for f in functions)]
    seen: dict[int, Any] = {}
    while waiting:
        if id(value := waiting.pop()) not in seen:
            seen[id(value)] = value
            waiting += _members(value)
    codes = (value for value in seen.values() if isinstance(value, CodeType))
    if any(c.co_name == "__init__" and "RewardModel" in c.co_names for c in codes):
        with explained("The environment"):
            own = list(vars((env.wrapped or env).make()).values())
        parts = [part for value in own if isinstance(value, Rubric) for part in _members(value)]
        seen |= {id(value): value for value in (*own, *parts)}
    return [*env.reward_models, *(v for v in seen.values() if isinstance(v, RewardModel))]


def _strings(value: Any, seen: set[int]) -> Iterator[str]:
    """The strings in a class or a function, and in the helpers and constants that it uses."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, str):
        yield value
        yield from re.findall(r"\{(\w+)[}:!]", value)  # a template, for `format(**task)`
    elif isinstance(value, CodeType):
        if {"completions", "completion_ids"} & set(value.co_varnames):  # TRL passes columns by name
            yield from value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        if "tools" in value.co_names:
            yield "tools"
    for inner in _members(value):
        yield from _strings(inner, seen)


def _members(value: Any) -> list[Any]:
    if isinstance(value, tuple | frozenset):
        return list(value)
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, Rubric):
        return [part for part, _ in value.parts.values()]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return [value.__func__]
    if isinstance(value, type):
        user_classes = (base for base in value.__mro__[:-1] if not _is_in_etude(base))
        return [
            item for base in user_classes for name, item in vars(base).items() if name != "__doc__"
        ]
    if inspect.isfunction(value) and not _is_in_etude(value):
        return [value.__code__, value.__defaults__, *_referenced_by(value)]
    if callable(value) and not inspect.isroutine(value):
        return [type(value).__call__]
    return []


def _referenced_by(function: Any) -> list[Any]:
    """The constants, and the helpers of its own package, that a function refers to."""
    codes, names = [function.__code__], set()
    while codes:
        current = codes.pop()
        names.update(current.co_names)
        codes += [const for const in current.co_consts if isinstance(const, CodeType)]
    used = [function.__globals__.get(name) for name in names]
    used = [v for v in used if not callable(v) or _package(v) == _package(function)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not set yet
            used.append(cell.cell_contents)
    return used


def _package(value: Any) -> str:
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _is_in_etude(value: Any) -> bool:
    return _package(value) == "etude"
