"""Episodes that are played in another process. Their policies stay here, and are called back."""

import copy
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etude.core.engines import Sampling
from etude.core.episode import Episode
from etude.core.errors import EtudeError
from etude.core.link import Handlers
from etude.core.policy import Chat, Policy, Reply, ToolSchema, count_tokens
from etude.core.task import Message, Task
from etude.rollout.config import RolloutConfig
from etude.rollout.groups import score_group
from etude.rollout.machine import play_episode
from etude.rollout.stage import Stage

Call = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Order:
    """An episode to play, or with `group`, one to score."""

    number: int
    part: str | None
    task: Task
    seed: int
    config: RolloutConfig
    sampling: Sampling
    group: list[Episode] | None
    evaluates: bool


class Home:
    """The side that has the policies."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Stage, list[Chat]]] = {}
        self.handlers: Handlers = {"reply": self._reply, "count": self._count}

    async def send(
        self, call: Call, stage: Stage, task: Task, seed: int, group: list[Episode] | None = None
    ) -> list[Episode]:
        settings = stage.config, stage.sampling, group, stage.evaluates
        order = Order(next(self._numbers), stage.part, task, seed, *settings)
        self._open[order.number] = stage, []
        try:
            episodes: list[Episode] = await call("play", order)
        finally:
            del self._open[order.number]
        return episodes

    async def _reply(
        self,
        number: int,
        role: str,
        tools: Sequence[ToolSchema],
        after: int | None,
        messages: Sequence[Message],
        sampling: Sampling,
        seed: int,
    ) -> tuple[Reply, int]:
        """`after` is the number of the reply that it carries on from. It returns this one's."""
        stage, chats = self._opened(number)
        chat = stage.cast(role)[1].chat(tools) if after is None else copy.copy(chats[after])
        reply = await chat.reply(messages, sampling, seed)
        chats.append(chat)
        return reply, len(chats) - 1

    async def _count(self, number: int, role: str, text: str) -> int | None:
        return await count_tokens(self._opened(number)[0].cast(role)[1], text)

    def _opened(self, number: int) -> tuple[Stage, list[Chat]]:
        if number not in self._open:
            raise EtudeError("the episode has ended")
        return self._open[number]


async def play_away(
    stages: Mapping[str | None, Stage], policy_of: Callable[[str], str], call: Call, order: Order
) -> list[Episode]:
    """On the side that has the environments."""

    def cast(role: str) -> tuple[str, Policy]:
        return policy_of(role), _AtHome(call, order.number, role)

    stage = replace(stages[order.part], cast=cast, config=order.config, sampling=order.sampling)
    stage = replace(stage, evaluates=order.evaluates)
    if order.group is None:
        return [await play_episode(stage, order.task, order.seed)]
    await score_group(stage, order.group, order.task, order.seed)
    return order.group


@dataclass
class _AtHome:
    call: Call
    number: int
    role: str
    tools: Sequence[ToolSchema] = field(default=())
    after: int | None = None

    def chat(self, tools: Sequence[ToolSchema]) -> "_AtHome":
        return replace(self, tools=tools)

    async def count(self, text: str) -> int | None:
        count: int | None = await self.call("count", self.number, self.role, text)
        return count

    async def reply(self, messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        asked = self.number, self.role, self.tools, self.after, list(messages), sampling, seed
        answer: tuple[Reply, int] = await self.call("reply", *asked)
        reply, self.after = answer
        return reply
