"""Records the turns of an episode whose conversations someone else keeps, such as an agent.

Each request brings a whole conversation. If that continues an earlier reply, unchanged, its context
begins with that turn's exact tokens. Otherwise it is rendered afresh, and starts a branch.
"""

import asyncio
import copy
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from etude.core.episode import Turn, thread_name
from etude.core.policy import ChatSession, Reply, ToolSchema, as_prefill
from etude.core.seeds import derive_seed
from etude.core.task import Message
from etude.rollout.context import UNSHAPED
from etude.rollout.recorder import Recorder, put_system_prompt

Shown = Callable[[Reply], tuple[Reply, bool]]
"""Returns the part of a reply that the agent gets, and whether that is the whole reply."""


@dataclass(eq=False)
class Exchange:
    """A request and its reply. It is part of the episode once it has a `turn`."""

    role: str
    messages: list[Message]
    """The conversation, ending with the reply as the agent gets it."""
    digests: list[str]
    """A hash of each message."""
    tools: Sequence[ToolSchema]
    reply: Reply
    chat: ChatSession | None
    """The session that continues from the reply's tokens; None if the agent got only a part."""
    parent: "Exchange | None"
    """The exchange with the longest conversation that this one continues."""
    turn: Turn | None = None


class Transcript:
    """The exchanges of one episode, arranged into conversations."""

    def __init__(self, recorder: Recorder, seed: int) -> None:
        self._recorder, self._seed = recorder, seed
        self._ctx, self._episode = recorder.ctx, recorder.episode
        self._recorded: list[Exchange] = []
        self._repeats: Counter[int] = Counter()
        self._thread_counts: Counter[str] = Counter()
        self._first_systems: dict[str, str] = {}
        self._reply_numbers = itertools.count()

    async def generate(
        self,
        role: str,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        stop: Sequence[str] = (),
        shown: Shown | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Exchange:
        """Sample a reply, without recording it.

        Without `shown`, the reply's message has the form that `EpisodeRunner` keeps. `settings` are
        fields of `SamplingParams`. A role that earns a reward may only tighten the recipe's budget.
        """
        ctx, messages = self._ctx, list(messages)
        self._recorder.check_turn_limit(role)
        self._recorder.prepare_prompt(role, messages, self._is_main_agent(role, messages))
        digests = list(map(_digest, messages))
        ancestors = self._ancestors(role, digests)
        chat = self._session(role, ancestors, tools)
        # The seed goes by what is asked and not by when, since requests may overtake each other.
        request_seed = derive_seed(self._seed, role, *digests)
        self._repeats[request_seed] += 1
        seed = derive_seed(request_seed, self._repeats[request_seed])
        settings = dict(settings or {})
        if role in self._episode.rewards:
            budgets = ctx.sampling.thinking_budget, settings.get("thinking_budget")
            settings["thinking_budget"] = min((b for b in budgets if b is not None), default=None)
            sampling = replace(ctx.sampling, stop=(*ctx.sampling.stop, *stop), **settings)
            messages = as_prefill(messages)
        else:
            sampling = ctx.untrained_sampling(**(UNSHAPED | {"stop": tuple(stop)} | settings))
        reply = await self._recorder.sample(role, chat, messages, sampling, seed)
        if messages[-1].get("prefix"):
            del messages[-1], digests[-1]
        visible, is_whole = shown(_for_agent(reply)) if shown else (reply, True)
        messages.append(visible.message(next(self._reply_numbers)))
        digests.append(_digest(messages[-1]))
        parent = ancestors[-1] if ancestors else None
        return Exchange(role, messages, digests, tools, reply, chat if is_whole else None, parent)

    async def count(
        self, role: str, messages: Sequence[Message], tools: Sequence[ToolSchema]
    ) -> int | None:
        """Count a request's context, if the policy has a tokenizer.

        The hooks are left out, since they would take the request for the episode's task.
        """
        messages = list(messages)
        system = _system_of(messages)
        if role in self._episode.rewards and self._first_systems.get(role, system) == system:
            put_system_prompt(self._ctx, messages)
        chat = self._session(role, self._ancestors(role, list(map(_digest, messages))), tools)
        if not hasattr(chat, "count_context"):
            return None
        return int(await asyncio.to_thread(chat.count_context, messages))

    def record(self, exchange: Exchange) -> Turn:
        """Record an exchange, once. A reply that the agent never got must not be recorded."""
        if exchange.turn is None:
            episode, role = self._episode, exchange.role
            thread = self._thread_after(exchange.parent, role)
            conversation = episode.conversations.setdefault(thread_name(role, thread), [])
            conversation += exchange.messages[len(conversation) :]
            index = len(conversation) - 1
            exchange.turn = self._recorder.add_reply(role, exchange.reply, index, thread)
            if role == episode.role and not thread:
                episode.tools = list(exchange.tools)
            self._recorded.append(exchange)
        return exchange.turn

    def _ancestors(self, role: str, digests: list[str]) -> list[Exchange]:
        """The exchanges that a conversation continues, shortest first."""
        ancestors = [
            exchange
            for exchange in self._recorded
            if exchange.role == role and digests[: len(exchange.digests)] == exchange.digests
        ]
        return sorted(ancestors, key=lambda exchange: len(exchange.digests))

    def _session(
        self, role: str, ancestors: list[Exchange], tools: Sequence[ToolSchema]
    ) -> ChatSession:
        chats = [e.chat for e in ancestors if e.chat and e.tools == tools]
        return copy.copy(chats[-1]) if chats else self._ctx.policy_for_role(role)[1].chat(tools)

    def _thread_after(self, parent: Exchange | None, role: str) -> int:
        """The parent's conversation, if nothing has continued it yet, or else a new one."""
        if parent and parent.turn:
            conversation = self._episode.conversations[thread_name(role, parent.turn.thread)]
            if len(conversation) == len(parent.messages):
                return parent.turn.thread
        self._thread_counts[role] += 1
        return self._thread_counts[role] - 1

    def _is_main_agent(self, role: str, messages: list[Message]) -> bool:
        """Whether a request has a rewarded role's first system message, and not a sub-agent's."""
        if role not in self._episode.rewards:
            return False
        system = _system_of(messages)
        return self._first_systems.setdefault(role, system) == system


def _system_of(messages: Sequence[Message]) -> str:
    return messages[0]["content"] if messages[0]["role"] == "system" else ""


def _digest(message: Message) -> str:
    """Hash the parts of a message that must match for it to count as one sent before."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    parts = [message["role"], message["content"], calls, message.get("images", [])]
    text = json.dumps(parts, sort_keys=True, default=repr)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _for_agent(reply: Reply) -> Reply:
    """A reply as an API returns it: thinking apart, and a call that did not parse as text."""
    if reply.unparsed is not None:
        reply = replace(reply, text=reply.unparsed, calls=(), unparsed=None)
    return replace(reply, inline_thought="")
