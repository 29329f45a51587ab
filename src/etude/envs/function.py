"""A reward function as a whole one-turn environment."""

import inspect
from collections.abc import Callable
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.errors import InputError
from etude.core.task import Message, Task
from etude.data.columns import USUAL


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
    if second.name in (*USUAL["answer"], "gold", "label", "expected") or second.annotation in (
        str,
        "str",
    ):
        raise InputError(
            f"A reward function takes (reply, task), so {second.name!r} would be a whole task. "
            "Call it task, and read task.answer."
        )
    return 2


class _FunctionEnv(Env):
    requires = ("prompt",)
    _shows_task_tools = True

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    def reset(self, task: Task) -> list[Message]:
        self.task = task
        return task.messages


def env_for(function: Callable[..., Any]) -> type[Env]:
    taken = arity(function)

    class Scored(_FunctionEnv):
        def step(self, action: Action) -> Any:
            reward = function(*(action.raw, self.task)[:taken], **self.settings)
            return _later(reward) if inspect.isawaitable(reward) else Step(reward=reward, done=True)

    return Scored


async def _later(reward: Any) -> Step:
    return Step(reward=await reward, done=True)
