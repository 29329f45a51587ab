"""On a server: an episode on the usual machine, with a client as its policy."""

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.core.engines import SamplingParams
from etude.core.episode import Episode
from etude.core.errors import EtudeError, Outage
from etude.core.policy import ChatPolicy, ContextFull, Reply, ToolSchema
from etude.core.task import Message, Task
from etude.envs.remote import wire
from etude.rollout.context import RolloutContext
from etude.rollout.episode import EpisodeRunner
from etude.rollout.groups import score_group
from etude.rollout.policies.scripted import read_text


@dataclass
class _ReplyRequest:
    seen: dict[str, Any]
    action: asyncio.Future[Mapping[str, Any]]


class ServerSession:
    """With `group`, it scores those episodes, and the client only answers what is asked."""

    def __init__(
        self,
        ctx: RolloutContext,
        own: Mapping[str, ChatPolicy],
        task: Task,
        seed: int,
        group: list[Episode] | None = None,
    ) -> None:
        """`own` are the policies that the server has, by role."""
        self._own, self._group = own, group
        self._requests: asyncio.Queue[_ReplyRequest] = asyncio.Queue()
        self._open: _ReplyRequest | None = None
        self._actor, self._paid = (
            ctx.env_class.roles[0],
            dict.fromkeys(ctx.env_class.roles, 0.0),
        )
        ctx = replace(ctx, policy_for_role=self._policy_for_role, ask_hook=self._ask_hook)
        self._rollout = EpisodeRunner(ctx, task.copy(), seed)
        job = self._rollout.play() if group is None else score_group(ctx, group, task, seed)
        self._job = asyncio.ensure_future(job)
        self.steps = 0

    @property
    def waits(self) -> bool:
        return self._open is not None

    async def observe(self) -> dict[str, Any]:
        asking = asyncio.ensure_future(self._requests.get())
        try:
            await asyncio.wait([asking, self._job], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
        if self._job.done():
            return self._outcome()
        self._open = asking.result()
        seen = {"text": _news(self._open.seen["messages"]), **self._open.seen}
        rewards = self._rollout.episode.rewards
        return {
            "observation": seen,
            "reward": self._earned(),
            "done": False,
            "metadata": {"rewards": rewards},
        }

    def act(self, action: Mapping[str, Any]) -> None:
        assert self._open
        request, self._open = self._open, None
        self.steps += 1
        if request.seen["role"] in self._paid and "asked" not in request.seen:
            self._actor = request.seen["role"]
        if not request.action.done():
            request.action.set_result(action)

    async def close(self) -> None:
        self._job.cancel()
        await asyncio.gather(self._job, return_exceptions=True)

    async def request(self, **seen: Any) -> Mapping[str, Any]:
        request = _ReplyRequest(seen, asyncio.get_running_loop().create_future())
        self._requests.put_nowait(request)
        return await request.action

    def _policy_for_role(self, role: str) -> tuple[str, ChatPolicy]:
        return role, self._own.get(role) or _ClientPolicy(self, role)

    def _ask_hook(
        self, role: str, messages: list[Message], settings: Mapping[str, Any]
    ) -> Awaitable[str] | None:
        async def ask() -> str:
            return str(
                (await self.request(role=role, messages=messages, asked=settings))["message"]
            )

        return None if role in self._own else ask()

    def _earned(self) -> float | None:
        """By the role that acted, since it was last told."""
        total = self._rollout.episode.rewards[self._actor]
        earned = None if total is None else total - self._paid[self._actor]
        self._paid[self._actor] = total or 0.0
        return earned

    def _outcome(self) -> dict[str, Any]:
        self._job.result()
        episode = self._rollout.episode
        if failed := next((e for e in self._group or [episode] if e.error), None):
            raise (Outage if failed.outage else EtudeError)(failed.error)
        if self._group is not None:
            group = [{"rewards": e.rewards, "metrics": e.metrics} for e in self._group]
            return {"observation": {}, "reward": None, "done": True, "metadata": {"group": group}}
        ends = dict.fromkeys(self._paid, 0)
        ends |= {t.role: t.message + 1 for t in episode.turns if t.role in ends and not t.thread}
        endings = {role: episode.conversations[role][end:] for role, end in ends.items()}
        turns = [turn for turn in episode.turns if turn.role not in self._own]
        return {
            "observation": {"text": _news(episode.conversations[self._actor])},
            "reward": self._earned(),
            "done": True,
            "metadata": {
                "rewards": episode.rewards,
                "metrics": episode.metrics,
                "truncated": episode.truncated,
                "unjudged": episode.unjudged,
                "turns": [
                    {k: getattr(t, k) for k in ("reward", "info", "tool_errors")} for t in turns
                ],
                "endings": {role: messages for role, messages in endings.items() if messages},
            },
        }


@dataclass(frozen=True)
class _ClientPolicy:
    game: ServerSession
    role: str
    tools: Sequence[ToolSchema] = ()

    def chat(self, tools: Sequence[ToolSchema]) -> "_ClientPolicy":
        return replace(self, tools=tools)

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        seen = {"messages": list(messages), "tools": self.tools, "stop": sampling.stop}
        action = await self.game.request(role=self.role, **seen)
        if "give_up" in action:
            raise ContextFull(str(action["give_up"]))
        return (
            wire.read_reply(action)
            if "parsed" in action
            else read_text(action["message"], self.tools)
        )


def _news(messages: Sequence[Message]) -> str:
    """What has been said since the last reply."""
    last = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    return "\n\n".join(message["content"] for message in messages[last + 1 :])
