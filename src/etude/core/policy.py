"""The `ChatPolicy` protocol, with its replies and tools. A model, a script or a person fits it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from etude.core.engines import Sample, SamplingParams
from etude.core.images import Image
from etude.core.task import Message

ToolSchema = dict[str, Any]
"""A tool's description in OpenAI's shape: `{"type": "function", "function": {...}}`."""


def tool_schema(name: str, description: Any, parameters: Mapping[str, Any] | None) -> ToolSchema:
    """Build a tool's schema, with every key that a chat template may read."""
    schema = {"type": "object", "properties": {}, **(parameters or {})}
    function = {"name": name, "description": str(description or ""), "parameters": schema}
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
    """A policy's reply, parsed into text, thinking and tool calls."""

    text: str
    thinking: str = ""
    calls: Sequence[ToolCall] = ()
    raw: str = ""
    context: Sequence[int] = ()
    sample: Sample | None = None
    """The tokens that followed `context`, if Etude's own sampler wrote the reply."""
    cut: bool = False
    """Whether a remote model reached its token limit. A local one says so in `sample`."""
    inline_thought: str = ""
    """The thinking with its tags, if the chat template has no place for it but the content."""
    unparsed: str | None = None
    """If a call could not be parsed, all the text after the thinking, as a server returns it."""

    @property
    def truncated(self) -> bool:
        return self.cut or (self.sample is not None and self.sample.finish == "length")

    def message(self, turn: int) -> Message:
        """The reply as an assistant message, in the form that a stock server would return."""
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


def call_id(turn: int, index: int) -> str:
    return f"c{turn:04}{index:04}"  # Mistral's templates insist on nine characters


def as_prefill(messages: Sequence[Message]) -> list[Message]:
    """Copy the messages, marking a final assistant message as a prefill to be continued."""
    prompt = list(messages)
    if prompt[-1]["role"] == "assistant" and "tool_calls" not in prompt[-1]:
        prompt[-1] = prompt[-1] | {"prefix": True}
    return prompt


class ImageProcessor(Protocol):
    """How a vision-language model takes an image into its context."""

    placeholder: str
    """What the chat template writes for an image."""

    def tokens(self, image: Image) -> list[int]:
        """The ids that replace the placeholder: the image's patches, and any markup."""


class ChatSession(Protocol):
    """One role's side of one conversation. A shallow copy carries on from the same point."""

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        """Answer the conversation so far, or raise ContextFull.

        A last message with `prefix` set is continued, and the reply then includes it.
        """


class ChatPolicy(Protocol):
    """Anything that can hold conversations."""

    def chat(self, tools: Sequence[ToolSchema]) -> ChatSession: ...


async def count_tokens(policy: ChatPolicy, text: str) -> int | None:
    """Count a text's tokens, or return None if the policy has no local tokenizer."""
    return await policy.count(text) if hasattr(policy, "count") else None
