"""The Policy protocol: whatever answers a conversation, be it a model, a script or a person."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from etude.core.engines import Sample, SamplingParams
from etude.core.images import Image
from etude.core.task import Message

ToolSchema = dict[str, Any]
"""A tool's description in OpenAI's shape: `{"type": "function", "function": {...}}`."""


def tool_schema(name: str, description: Any, parameters: Mapping[str, Any] | None) -> ToolSchema:
    """With every key that a chat template may read."""
    whole = {"type": "object", "properties": {}, **(parameters or {})}
    function = {"name": name, "description": str(description or ""), "parameters": whole}
    return {"type": "function", "function": function}


@dataclass(frozen=True)
class Tool:
    """A tool that has a JSON schema in place of a signature. It checks its own arguments."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    run: Callable[[dict[str, Any]], Any]


class ContextFull(Exception):
    """The conversation leaves no room for a reply."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """Why the call could not be read. The model is told, and the episode goes on."""


@dataclass(frozen=True)
class Reply:
    text: str
    thinking: str = ""
    calls: Sequence[ToolCall] = ()
    raw: str = ""
    context: Sequence[int] = ()
    sample: Sample | None = None
    """The tokens that followed `context`, if a model of ours wrote the reply."""
    cut: bool = False
    """Another's model reached its token limit."""
    inline_thought: str = ""
    """The thinking with its tags, if the chat template has no place for it but the content."""
    unparsed: str | None = None
    """If a call could not be read, all that follows the thinking. A server gives that as text."""

    @property
    def truncated(self) -> bool:
        return self.cut or (self.sample is not None and self.sample.finish == "length")

    def message(self, turn: int) -> Message:
        """The reply as a conversation keeps it, which is as a stock server would give it."""
        text = self.text if self.unparsed is None else self.unparsed
        message: Message = {"role": "assistant", "content": self.inline_thought + text}
        if self.thinking and not self.inline_thought:
            message["reasoning_content"] = self.thinking
        if self.calls and self.unparsed is None:
            message["tool_calls"] = [
                {
                    "id": call_id(turn, i),
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for i, call in enumerate(self.calls)
            ]
        return message


def call_id(turn: int, place: int) -> str:
    return f"c{turn:04}{place:04}"  # Mistral's templates insist on nine characters


def as_prefill(messages: Sequence[Message]) -> list[Message]:
    """The messages, with a last one of the assistant's marked as the start of its reply."""
    *earlier, last = messages
    if last["role"] != "assistant" or "tool_calls" in last:
        return list(messages)
    return [*earlier, last | {"prefix": True}]


class ImageProcessor(Protocol):
    """How a vision-language model takes an image into its context."""

    placeholder: str
    """What its chat template writes for an image."""

    def tokens(self, image: Image) -> list[int]:
        """What stands there: the image's patches, and any markup around them."""


class ChatSession(Protocol):
    """One role's side of one conversation. A shallow copy carries on from the same point."""

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        """Answer the conversation so far, or raise ContextFull.

        A last message with `prefix` set is continued, and the reply then includes it.
        """


class ChatPolicy(Protocol):
    def chat(self, tools: Sequence[ToolSchema]) -> ChatSession: ...


async def count_tokens(policy: ChatPolicy, text: str) -> int | None:
    """None if it is not a model of ours, which alone has a `count` method."""
    return await policy.count(text) if hasattr(policy, "count") else None
