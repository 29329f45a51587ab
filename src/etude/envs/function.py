"""Makes an environment of a user's function: a reward function, or an agent."""

import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.errors import PACKAGE, InputError
from etude.core.task import Message, Task
from etude.data.columns import USUAL

LIBRARY_FOLDERS = (PACKAGE, sys.prefix, sys.base_prefix)


class SingleTurnEnv(Env):
    """A base for environments that score one reply to the task's prompt."""

    requires = ("prompt",)
    _shows_task_tools = True

    def reset(self, task: Task) -> list[Message]:
        self.task = task
        return task.messages


def reward_env(function: Callable[..., Any]) -> type[Env]:
    """The single-turn environment of a reward function."""
    count = arity(function)

    class RewardFunctionEnv(SingleTurnEnv):
        def __init__(self, **settings: Any) -> None:
            self.settings = settings

        def step(self, action: Action) -> Any:
            reward = function(*(action.raw, self.task)[:count], **self.settings)
            if inspect.isawaitable(reward):
                return _awaited_step(reward)
            return Step(reward=reward, done=True)

    return RewardFunctionEnv


async def _awaited_step(reward: Any) -> Step:
    return Step(reward=await reward, done=True)


def arity(function: Callable[..., Any]) -> int:
    """How many of `(reply, task)` the function takes. Its other parameters are `[env]` keys."""
    parameters = list(inspect.signature(function).parameters.values())
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if not positional:
        raise InputError(f"A reward function takes (reply, task), and {function!r} does not.")
    if len(positional) == 1:
        return 1
    if positional[0].name == "task":
        raise InputError(
            f"An agent takes (task, episode), and a reward function (reply, task). Rename "
            f"{positional[1].name!r} to episode, or put the reply first."
        )
    second = positional[1]
    if second.name != "task" and second.default is not second.empty:
        return 1
    answer_names = (*USUAL["answer"], "gold", "label", "expected")
    if second.name in answer_names or second.annotation in (str, "str"):
        raise InputError(
            f"A reward function takes (reply, task), so {second.name!r} would be a whole task. "
            "Call it task, and read task.answer."
        )
    return 2


def is_agent(function: Callable[..., Any]) -> bool:
    return list(inspect.signature(function).parameters)[1:2] == ["episode"]


def agent_env(function: Callable[..., Any]) -> type[Env]:
    """The environment of an agent function, which may have attributes such as `agent.asks`."""

    class AgentEnv(Env):
        def __init__(self, **settings: Any) -> None:
            self.settings = settings

        def play(self, task: Task, episode: Any) -> Any:
            return function(task, episode, **self.settings)

    for name in ("roles", "asks", "requires", "needs_sandbox", "version"):
        if hasattr(function, name):
            setattr(AgentEnv, name, getattr(function, name))
    for name in ("tasks", "solution", "validate"):
        if hasattr(function, name):
            setattr(AgentEnv, name, staticmethod(getattr(function, name)))
    return AgentEnv


def check_math_verify(definition: Callable[..., Any]) -> None:
    """Refuse code that uses math-verify's timeouts, whose signals work only on the main thread.

    Such rewards usually catch every error, and would then give every reply 0.
    """
    module = inspect.getmodule(definition.func if isinstance(definition, partial) else definition)
    if module is None or module.__name__.startswith(("trl.", "etude.")):
        return
    _check_source(module)
    # What the module imports from the user's other files may use math-verify too.
    imported = set(map(inspect.getmodule, filter(_has_module, list(vars(module).values()))))
    for other in imported - {module}:
        file = getattr(other, "__file__", None) or ""
        if file.endswith(".py") and not file.startswith(LIBRARY_FOLDERS):
            _check_source(other)


def _has_module(value: Any) -> bool:
    return inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)


def _check_source(module: Any) -> None:
    with suppress(OSError, TypeError):
        source = inspect.getsource(module)
        turns_timeouts_off = re.search("timeout_seconds|parsing_timeout", source)
        if re.search(r"(from|import) math_verify", source) and not turns_timeouts_off:
            raise InputError(
                f"{Path(module.__file__).name} uses math-verify, whose timeouts raise an error off "
                "the main thread, where rewards are computed. Pass parse parsing_timeout=None and "
                "verify timeout_seconds=None, or use env.name = 'math'."
            )
