"""The two ends of an episode that is played in another process than its policies.

The trainer's `PolicyServer` sends an `EpisodeRequest`, and answers the calls that come back while
the episode runs: `reply` for a conversation, from a `PolicyClient`, or `sample` for token ids, from
the `SamplerClient` of a worker that renders its own prompts.
"""

import copy
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from etude.core.engines import Request, Sample, SamplingParams
from etude.core.episode import Episode, Group, Turn
from etude.core.errors import EtudeError
from etude.core.policy import ChatSession, Reply, ToolSchema, count_tokens
from etude.core.task import Message, Task
from etude.rollout.config import RolloutConfig
from etude.rollout.context import RolloutContext
from etude.rollout.policies.model import ModelPolicy
from etude.system.rpc import Handlers

Call = Callable[..., Awaitable[Any]]
"""Calls a handler of the other process by name."""


@dataclass(frozen=True)
class EpisodeRequest:
    """An episode to play, or with `group`, a group to score."""

    number: int
    """Names the episode in the calls that come back."""
    part: str | None
    task: Task
    seed: int
    config: RolloutConfig
    sampling: SamplingParams
    group: Group | None
    evaluates: bool
    cast: Mapping[str, str] = field(default_factory=dict)
    """The policy of each role that takes turns. In a match it is not the recipe's."""


class PolicyServer:
    """Serves the trainer's policies to the episodes that it has sent out."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._running: dict[int, tuple[RolloutContext, list[ChatSession]]] = {}
        self._withheld: dict[int, dict[tuple[int, int], Sample | Turn]] = {}
        """By episode, whatever has candidates, masks or routes, which are too large to send."""
        self.handlers: Handlers = {"reply": self._reply, "count": self._count}
        """Without `sample`, which is only for the trainer's own workers."""

    async def send(
        self, call: Call, ctx: RolloutContext, task: Task, seed: int, group: Group | None = None
    ) -> list[Episode]:
        number = next(self._numbers)
        cast = {role: ctx.policy_for_role(role)[0] for role in ctx.env_class.roles}
        request = EpisodeRequest(
            number, ctx.part, task, seed, ctx.config, ctx.sampling, group, ctx.evaluates, cast
        )
        self._running[number] = ctx, []
        withheld = self._withheld[number] = {}
        for episode in group or ():
            for turn in episode.turns:
                if turn.candidates or turn.masks or turn.routes is not None:
                    withheld[_turn_key(episode, turn)] = turn
        try:
            episodes: list[Episode] = await call("play", request)
        finally:
            del self._running[number], self._withheld[number]
        if withheld:
            for episode in episodes:
                for turn in episode.turns:
                    if turn.end and (whole := withheld.get(_turn_key(episode, turn))):
                        turn.candidates, turn.routes = whole.candidates, whole.routes
                        turn.masks = whole.masks
        return episodes

    async def sample(self, number: int, role: str, requests: Sequence[Request]) -> list[Sample]:
        ctx, _ = self._episode(number)
        _, policy = ctx.policy_for_role(role)
        assert isinstance(policy, ModelPolicy)
        return await policy.sampler.sample(requests)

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
        """Returns the reply and its index, which a later call gives as `after` to continue it."""
        ctx, sessions = self._episode(number)
        withheld = self._withheld[number]
        if after is None:
            session = ctx.policy_for_role(role)[1].chat(tools)
        else:
            session = copy.copy(sessions[after])
        reply = await session.reply(messages, sampling, seed)
        sessions.append(session)
        sample = reply.sample
        if sample and (sample.candidates or sample.masks or sample.routes is not None):
            withheld[len(reply.context), hash((*reply.context, *sample.tokens))] = sample
            reply = replace(reply, sample=replace(sample, candidates=[], masks=[], routes=None))
        return reply, len(sessions) - 1

    async def _count(self, number: int, role: str, text: str) -> int | None:
        ctx, _ = self._episode(number)
        return await count_tokens(ctx.policy_for_role(role)[1], text)

    def _episode(self, number: int) -> tuple[RolloutContext, list[ChatSession]]:
        if number not in self._running:
            raise EtudeError("the episode has ended")
        return self._running[number]


def _turn_key(episode: Episode, turn: Turn) -> tuple[int, int]:
    return turn.start, hash(tuple(episode.branches[turn.branch][: turn.end]))


@dataclass
class PolicyClient:
    """One role's policy on the `PolicyServer`. It is also that policy's chat session."""

    call: Call
    number: int
    role: str
    tools: Sequence[ToolSchema] = ()
    after: int | None = None

    def chat(self, tools: Sequence[ToolSchema]) -> "PolicyClient":
        return replace(self, tools=tools)

    async def count(self, text: str) -> int | None:
        count: int | None = await self.call("count", self.number, self.role, text)
        return count

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        answer: tuple[Reply, int] = await self.call(
            "reply", self.number, self.role, self.tools, self.after, list(messages), sampling, seed
        )
        reply, self.after = answer
        return reply


@dataclass(frozen=True)
class SamplerClient:
    """The sampler of one role's model on the `PolicyServer`."""

    call: Call
    number: int
    role: str

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        samples: list[Sample] = await self.call("sample", self.number, self.role, requests)
        return samples
