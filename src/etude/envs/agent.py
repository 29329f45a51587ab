"""An agent function as a whole environment."""

import inspect
from collections.abc import Callable
from typing import Any

from etude.core.env import Env
from etude.core.task import Task
from etude.rollout.live import LiveEpisode


def is_agent(function: Callable[..., Any]) -> bool:
    return list(inspect.signature(function).parameters)[1:2] == ["episode"]


def agent_env(function: Callable[..., Any]) -> type[Env]:
    """The function may have an Env's attributes, as in `agent.asks = ["user"]`."""

    class Agent(Env):
        def __init__(self, **settings: Any) -> None:
            self.settings = settings

        def play(self, task: Task, episode: LiveEpisode) -> Any:
            return function(task, episode, **self.settings)

    for name in ("roles", "asks", "requires", "needs_sandbox", "version"):
        if hasattr(function, name):
            setattr(Agent, name, getattr(function, name))
    for name in ("tasks", "solution", "validate"):
        if hasattr(function, name):
            setattr(Agent, name, staticmethod(getattr(function, name)))
    return Agent
