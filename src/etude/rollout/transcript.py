"""The turns of an episode whose conversations someone else keeps, such as an existing agent.

Each request brings a whole conversation. If it carries on from a reply of ours, unchanged, its
context begins with that turn's very tokens. Otherwise it is rendered afresh, and makes a branch.
"""

import copy
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.core.episode import Episode, Turn, thread_name
from etude.core.errors import EtudeError
from etude.core.policy import ChatSession, ContextFull, Reply, ToolSchema, as_prefill
from etude.core.seeds import derive_seed
from etude.core.task import Message
from etude.rollout.context import RolloutContext
from etude.rollout.recorder import add_reply

MOST_FROZEN_TURNS = 1000
Brief = Callable[[str, list[Message]], None]
"""May add to a role's messages."""
Shown = Callable[[Reply], tuple[Reply, bool]]
"""Gives what an agent gets of a reply, and whether that is all of it."""


class OutOfTurns(ContextFull):
    """A role has had its `rollout.max_turns`."""


@dataclass(eq=False)
class Exchange:
    """A request and its reply. It is part of the episode once it has a `turn`."""

    role: str
    messages: list[Message]
    """Ending with the reply, as the asker is given it."""
    gists: list[str]
    tools: Sequence[ToolSchema]
    reply: Reply
    chat: ChatSession | None
    """What carries on from the reply's tokens; None if the asker is given only a part of it."""
    parent: "Exchange | None"
    turn: Turn | None = None


class Transcript:
    def __init__(
        self, ctx: RolloutContext, episode: Episode, seed: int, brief: Brief = lambda *_: None
    ) -> None:
        self._ctx, self._episode, self._seed, self._brief = ctx, episode, seed, brief
        self._recorded: list[Exchange] = []
        self._turns: Counter[str] = Counter()
        self._repeats: Counter[int] = Counter()
        self._threads: Counter[str] = Counter()
        self._systems: dict[str, str] = {}
        self._numbered = 0

    async def generate(
        self,
        role: str,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        stop: Sequence[str] = (),
        shown: Shown | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Exchange:
        """Without `shown`, the asker keeps each reply as the rollout machine does."""
        ctx, messages = self._ctx, self._with_system(role, list(messages))
        if role not in self._episode.rewards and self._turns[role] >= MOST_FROZEN_TURNS:
            raise EtudeError(f"the role {role!r} was asked over {MOST_FROZEN_TURNS:,} times")
        if role in self._episode.rewards and self._turns[role] >= (most := ctx.config.max_turns):
            raise OutOfTurns(f"{role} has had its {most} turns (rollout.max_turns)")
        self._brief(role, messages)
        gists = list(map(_gist, messages))
        earlier = [e for e in self._recorded if e.role == role and gists[: len(e.gists)] == e.gists]
        earlier.sort(key=lambda exchange: len(exchange.gists))
        whole = [e.chat for e in earlier if e.chat and e.tools == tools]
        chat = copy.copy(whole[-1]) if whole else ctx.policy_for_role(role)[1].chat(tools)
        # By what is asked and not by when, since an agent's requests may overtake each other.
        asked = derive_seed(self._seed, role, *gists)
        self._repeats[asked] += 1
        seed = derive_seed(asked, self._repeats[asked])
        if role in self._episode.rewards:
            sampling = replace(ctx.sampling, stop=(*ctx.sampling.stop, *stop))
            messages = as_prefill(messages)
        else:  # rollout.stop is for those who are trained
            sampling = replace(ctx.sampling, stop=tuple(stop), **(settings or {}))
        self._turns[role] += 1
        try:
            reply = await chat.reply(messages, sampling, seed)
        except ContextFull:
            self._turns[role] -= 1
            raise
        if messages[-1].get("prefix"):
            del messages[-1], gists[-1]
        given, is_whole = shown(_for_agent(reply)) if shown else (reply, True)
        messages.append(given.message(self._numbered))
        self._numbered += 1
        gists.append(_gist(messages[-1]))
        parent = earlier[-1] if earlier else None
        return Exchange(role, messages, gists, tools, reply, chat if is_whole else None, parent)

    def record(self, exchange: Exchange) -> Turn:
        """A reply that its asker never got had no part in the reward, and is never recorded."""
        if exchange.turn is None:
            episode, role, parent = self._episode, exchange.role, exchange.parent
            thread = self._thread_after(parent, role)
            conversation = episode.conversations.setdefault(thread_name(role, thread), [])
            conversation += exchange.messages[len(conversation) :]
            policy = self._ctx.policy_for_role(role)[0]
            exchange.turn = add_reply(episode, role, policy, exchange.reply, len(conversation) - 1)
            exchange.turn.thread = thread
            if role == episode.role and not thread:
                episode.tools = list(exchange.tools)
            self._recorded.append(exchange)
        return exchange.turn

    def _thread_after(self, parent: Exchange | None, role: str) -> int:
        if parent and parent.turn:
            conversation = self._episode.conversations[thread_name(role, parent.turn.thread)]
            if len(conversation) == len(parent.messages):
                return parent.turn.thread
        self._threads[role] += 1
        return self._threads[role] - 1

    def _with_system(self, role: str, messages: list[Message]) -> list[Message]:
        """`env.system_prompt` replaces a role's first system message, and no sub-agent's."""
        own = messages[0]["content"] if messages[0]["role"] == "system" else ""
        if role in self._episode.rewards and self._systems.setdefault(role, own) == own:
            self._ctx.put_system(messages)
        return messages


def _gist(message: Message) -> str:
    """A hash of what must be the same for a message to be the one that was sent before."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    parts = [message["role"], message["content"], calls, message.get("images", [])]
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _for_agent(reply: Reply) -> Reply:
    """An agent is given thinking apart under any template, and an unreadable call as text."""
    if reply.unparsed is not None:
        reply = replace(reply, text=reply.unparsed, calls=(), unparsed=None)
    return replace(reply, inline_thought="")
