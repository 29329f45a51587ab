"""Policies that are not models: a user's function, recorded replies, and a person."""

import inspect
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from etude.chat.thinking import split_thinking
from etude.chat.tool_parsers import HERMES
from etude.core.engines import SamplingParams
from etude.core.policy import ContextFull, Reply, ToolSchema
from etude.core.task import Message
from etude.rollout.timeouts import TimedCaller

Speaker = Callable[[Sequence[Message], Sequence[ToolSchema]], Awaitable[str | None]]
"""From the conversation and its tools to the next reply, or None to give up."""


@dataclass(frozen=True)
class TextPolicy:
    """A call is written as `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

    speak: Speaker
    tools: Sequence[ToolSchema] = ()

    def chat(self, tools: Sequence[ToolSchema]) -> "TextPolicy":
        return TextPolicy(self.speak, tools)

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        written = await self.speak(messages, self.tools)
        if written is None:
            raise ContextFull("there was no reply")
        return read_text(_after_prefill(messages, written), self.tools)


@dataclass(frozen=True)
class Script:
    """A function of the messages, and of a seeded `random.Random` if it has a parameter `rng`."""

    function: Callable[..., Any]
    timeout: float
    tools: Sequence[ToolSchema] = ()

    def chat(self, tools: Sequence[ToolSchema]) -> "Script":
        return replace(self, tools=tools)

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        draws = "rng" in inspect.signature(self.function).parameters
        own = {"rng": random.Random(seed)} if draws else {}
        call = partial(self.function, [dict(message) for message in messages], **own)
        with closing(TimedCaller(self.timeout)) as caller:
            written = await caller.call(call, "the script")
        if not isinstance(written, str):
            raise TypeError(f"a script must return text, not {written!r:.60}")
        return read_text(_after_prefill(messages, written), self.tools)


def _after_prefill(messages: Sequence[Message], written: str) -> str:
    """A reply that was begun for it may be given whole, or from where it was left."""
    start: str = messages[-1]["content"] if messages[-1].get("prefix") else ""
    return start + written.removeprefix(start)


def read_text(written: str, tools: Sequence[ToolSchema]) -> Reply:
    thinking, rest = split_thinking(written)
    text, calls = HERMES.read(rest, tools) if tools else (rest, [])
    unparsed = rest if any(call.error for call in calls) else None
    return Reply(text, thinking, calls, written, unparsed=unparsed)


def recorded(replies: Iterable[str]) -> TextPolicy:
    """Gives the replies in order. An episode that asks for more is truncated."""
    remaining = iter(replies)

    async def speak(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> str | None:
        return next(remaining, None)

    return TextPolicy(speak)
