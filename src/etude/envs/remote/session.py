"""The server's side of one episode: the usual `EpisodeRunner`, with the client as its policy.

The runner is a task on the server's event loop. Each request for a reply becomes an observation,
and the client's next action answers it.
"""

import asyncio
import json
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.chat.tool_parsers import parse_reply
from etude.core.engines import SamplingParams
from etude.core.episode import Episode
from etude.core.errors import EtudeError, Outage
from etude.core.policy import ChatPolicy, ContextFull, Reply, ToolSchema
from etude.core.task import Message, Task
from etude.envs.remote import wire
from etude.rollout.context import RolloutContext
from etude.rollout.episode import EpisodeRunner
from etude.rollout.groups import run_here


@dataclass
class _ReplyRequest:
    observation: dict[str, Any]
    action: asyncio.Future[Mapping[str, Any]]


class ServerSession:
    """One episode. Given a `group`, it scores that instead, and the client answers only `ask`."""

    def __init__(
        self,
        ctx: RolloutContext,
        local_policies: Mapping[str, ChatPolicy],
        task: Task,
        seed: int,
        group: list[Episode] | None = None,
    ) -> None:
        """`local_policies` answer on the server, by role. The client answers for the rest."""
        self._local_policies, self._group = local_policies, group
        self._requests: asyncio.Queue[_ReplyRequest] = asyncio.Queue()
        self._open: _ReplyRequest | None = None
        self._actor = ctx.env_class.roles[0]
        self._reported = dict.fromkeys(ctx.env_class.roles, 0.0)
        """How much of each role's reward the client has been told."""
        ctx = replace(ctx, policy_for_role=self._policy_for_role, ask_hook=self._ask_hook)
        self._runner = EpisodeRunner(ctx, task, seed)
        job = self._runner.play() if group is None else run_here(ctx, task, seed, group)
        self._job = asyncio.ensure_future(job)
        self.steps = 0

    @property
    def awaits_action(self) -> bool:
        return self._open is not None

    async def observe(self) -> dict[str, Any]:
        """Run until a reply is needed or the episode ends. Returns the message for the client."""
        next_request = asyncio.ensure_future(self._requests.get())
        try:
            await asyncio.wait([next_request, self._job], return_when=asyncio.FIRST_COMPLETED)
        finally:
            next_request.cancel()
        if self._job.done():
            return self._outcome()
        self._open = next_request.result()
        observation = {
            "text": _text_since_reply(self._open.observation["messages"]),
            **self._open.observation,
        }
        rewards = self._runner.episode.rewards
        return {
            "observation": observation,
            "reward": self._new_reward(),
            "done": False,
            "metadata": {"rewards": rewards},
        }

    def act(self, action: Mapping[str, Any]) -> None:
        assert self._open
        request, self._open = self._open, None
        self.steps += 1
        if request.observation["role"] in self._reported and "asked" not in request.observation:
            self._actor = request.observation["role"]
        if not request.action.done():
            request.action.set_result(action)

    async def close(self) -> None:
        self._job.cancel()
        await asyncio.gather(self._job, return_exceptions=True)

    async def request(self, **observation: Any) -> Mapping[str, Any]:
        request = _ReplyRequest(observation, asyncio.get_running_loop().create_future())
        self._requests.put_nowait(request)
        return await request.action

    def _policy_for_role(self, role: str) -> tuple[str, ChatPolicy]:
        return role, self._local_policies.get(role) or _ClientPolicy(self, role)

    def _ask_hook(
        self, role: str, messages: list[Message], settings: Mapping[str, Any]
    ) -> Awaitable[str] | None:
        async def ask() -> str:
            action = await self.request(role=role, messages=messages, asked=settings)
            return str(action["message"])

        return None if role in self._local_policies else ask()

    def _new_reward(self) -> float | None:
        """What the role that acted has earned since the client was last told."""
        total = self._runner.episode.rewards[self._actor]
        earned = None if total is None else total - self._reported[self._actor]
        self._reported[self._actor] = total or 0.0
        return earned

    def _outcome(self) -> dict[str, Any]:
        """The episode's last message."""
        self._job.result()
        episode = self._runner.episode
        episodes = self._group or [episode]
        if all(e.error for e in episodes):
            raise (Outage if episodes[0].outage else EtudeError)(episodes[0].error)
        if self._group is not None:
            group = [
                {"rewards": e.rewards, "metrics": e.metrics, "error": e.error} for e in episodes
            ]
            return {"observation": {}, "reward": None, "done": True, "metadata": {"group": group}}
        ends = dict.fromkeys(self._reported, 0)
        ends |= {t.role: t.message + 1 for t in episode.turns if t.role in ends and not t.thread}
        endings = {role: episode.conversations[role][end:] for role, end in ends.items()}
        turns = [turn for turn in episode.turns if turn.role not in self._local_policies]
        return {
            "observation": {"text": _text_since_reply(episode.conversations[self._actor])},
            "reward": self._new_reward(),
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
    """A policy and chat session that gets each reply from the client."""

    session: ServerSession
    role: str
    tools: Sequence[ToolSchema] = ()

    def chat(self, tools: Sequence[ToolSchema]) -> "_ClientPolicy":
        return replace(self, tools=tools)

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        observation = {"messages": list(messages), "tools": self.tools, "stop": sampling.stop}
        if sampling.format and sampling.format.kind == "choice":
            observation["choice"] = json.loads(sampling.format.text)
        action = await self.session.request(role=self.role, **observation)
        if "give_up" in action:
            raise ContextFull(str(action["give_up"]))
        if "parsed" in action:
            return wire.read_reply(action)
        return parse_reply(action["message"], self.tools)


def _text_since_reply(messages: Sequence[Message]) -> str:
    """What has been said since the last reply."""
    last = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    return "\n\n".join(message["content"] for message in messages[last + 1 :])
