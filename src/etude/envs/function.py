"""A reward function as a whole one-turn environment."""

import inspect
from collections.abc import Callable
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.errors import InputError
from etude.core.task import Message, Task


def arity(function: Callable[..., Any]) -> int:
    """How many of `(reply, task)` the function takes. Its other parameters are `[env]` keys."""
    parameters = list(inspect.signature(function).parameters.values())
    positional = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if not positional:
        raise InputError(f"A reward function takes (reply, task), and {function!r} does not.")
    if len(positional) == 1:
        return 1
    return 2 if positional[1].name == "task" or positional[1].default is positional[1].empty else 1


class _FunctionEnv(Env):
    requires = ("prompt",)

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    def reset(self, task: Task) -> list[Message]:
        self.task = task
        return task.messages


def env_for(function: Callable[..., Any]) -> type[Env]:
    taken = arity(function)

    class Scored(_FunctionEnv):
        def step(self, action: Action) -> Any:
            reward = function(*(action.text, self.task)[:taken], **self.settings)
            return _later(reward) if inspect.isawaitable(reward) else Step(reward=reward, done=True)

    return Scored


async def _later(reward: Any) -> Step:
    return Step(reward=await reward, done=True)
