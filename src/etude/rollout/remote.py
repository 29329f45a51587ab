"""Episodes that are played in another process. Their policies stay here, and are called back."""

import copy
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etude.core.engines import SamplingParams
from etude.core.episode import Episode
from etude.core.errors import EtudeError
from etude.core.policy import ChatPolicy, ChatSession, Reply, ToolSchema, count_tokens
from etude.core.task import Message, Task
from etude.rollout.config import RolloutConfig
from etude.rollout.context import RolloutContext
from etude.rollout.episode import play_episode
from etude.rollout.groups import score_group
from etude.system.rpc import Handlers

Call = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class EpisodeRequest:
    """An episode to play, or with `group`, one to score."""

    number: int
    part: str | None
    task: Task
    seed: int
    config: RolloutConfig
    sampling: SamplingParams
    group: list[Episode] | None
    evaluates: bool


class PolicyServer:
    """The side that has the policies."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, tuple[RolloutContext, list[ChatSession]]] = {}
        self.handlers: Handlers = {"reply": self._reply, "count": self._count}

    async def send(
        self,
        call: Call,
        ctx: RolloutContext,
        task: Task,
        seed: int,
        group: list[Episode] | None = None,
    ) -> list[Episode]:
        settings = ctx.config, ctx.sampling, group, ctx.evaluates
        order = EpisodeRequest(next(self._numbers), ctx.part, task, seed, *settings)
        self._open[order.number] = ctx, []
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
        sampling: SamplingParams,
        seed: int,
    ) -> tuple[Reply, int]:
        """`after` is the number of the reply that it carries on from. It returns this one's."""
        ctx, chats = self._opened(number)
        chat = (
            ctx.policy_for_role(role)[1].chat(tools) if after is None else copy.copy(chats[after])
        )
        reply = await chat.reply(messages, sampling, seed)
        chats.append(chat)
        return reply, len(chats) - 1

    async def _count(self, number: int, role: str, text: str) -> int | None:
        return await count_tokens(self._opened(number)[0].policy_for_role(role)[1], text)

    def _opened(self, number: int) -> tuple[RolloutContext, list[ChatSession]]:
        if number not in self._open:
            raise EtudeError("the episode has ended")
        return self._open[number]


async def play_remote(
    contexts: Mapping[str | None, RolloutContext],
    policy_of: Callable[[str], str],
    call: Call,
    order: EpisodeRequest,
) -> list[Episode]:
    """On the side that has the environments."""

    def policy_for_role(role: str) -> tuple[str, ChatPolicy]:
        return policy_of(role), _PolicyClient(call, order.number, role)

    ctx = replace(
        contexts[order.part],
        policy_for_role=policy_for_role,
        config=order.config,
        sampling=order.sampling,
    )
    ctx = replace(ctx, evaluates=order.evaluates)
    if order.group is None:
        return [await play_episode(ctx, order.task, order.seed)]
    await score_group(ctx, order.group, order.task, order.seed)
    return order.group


@dataclass
class _PolicyClient:
    call: Call
    number: int
    role: str
    tools: Sequence[ToolSchema] = field(default=())
    after: int | None = None

    def chat(self, tools: Sequence[ToolSchema]) -> "_PolicyClient":
        return replace(self, tools=tools)

    async def count(self, text: str) -> int | None:
        count: int | None = await self.call("count", self.number, self.role, text)
        return count

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        asked = self.number, self.role, self.tools, self.after, list(messages), sampling, seed
        answer: tuple[Reply, int] = await self.call("reply", *asked)
        reply, self.after = answer
        return reply
