"""Finding what a chat template has left out of a conversation.

Two checks cover each other. In a conversation of the same shape, each piece is a mark of its own,
so a dropped message shows even if its text is also elsewhere. In the real text, a piece that was
cut or changed shows.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etude.chat.image_tokens import PLACE
from etude.chat.template_traits import MARK
from etude.chat.thinking import after_thought
from etude.core.policy import ToolSchema, call_id
from etude.core.task import Message

WORD = re.compile(r"\w+")


class ConversationShape(NamedTuple):
    """A message without its words."""

    role: str
    has_content: bool
    has_thought: bool
    calls: int


class PromptPiece(NamedTuple):
    message: int
    """Its message's place in the conversation."""
    kind: str
    text: str


def shape_of(message: Message) -> ConversationShape:
    thought, calls = message.get("reasoning_content"), message.get("tool_calls", ())
    return ConversationShape(
        message["role"], bool(message["content"].strip()), bool(thought), len(calls)
    )


def marked_conversation(shapes: Sequence[ConversationShape]) -> list[Message]:
    """A conversation of these shapes, in which no two texts are alike."""
    messages: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    for i, shape in enumerate(shapes):
        message: Message = {"role": shape.role, "content": ""}
        if shape.has_content:
            message["content"] = f"{MARK}content_{i}_"
        if shape.has_thought:
            message["reasoning_content"] = f"thought_{i}_"
        if shape.role == "assistant":
            unanswered = [
                {
                    "id": call_id(i, k),
                    "type": "function",
                    "function": {"name": f"tool_{i}_{k}_", "arguments": {"word": f"of_{i}_{k}_"}},
                }
                for k in range(shape.calls)
            ]
            if unanswered:
                message["tool_calls"] = list(unanswered)
        elif shape.role == "tool" and unanswered:
            call = unanswered.pop(0)
            message |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
        elif shape.role == "tool":  # it answers a call that could not be read
            message |= {"name": "unknown", "tool_call_id": call_id(i, 0)}
        messages.append(message)
    return messages


def pieces_of(messages: Sequence[Message], call_text_is_thought: bool) -> Iterator[PromptPiece]:
    """All that must be found in a conversation's text. Templates drop thoughts on purpose."""
    for i, message in enumerate(messages):
        content, calls = message["content"], message.get("tool_calls", ())
        if message["role"] == "assistant":
            content = "" if calls and call_text_is_thought else after_thought(content)
        for part in content.split(PLACE):
            yield PromptPiece(i, "content", part)
        for number, call in enumerate(calls, 1):
            for text in (call["function"]["name"], *_strings(call["function"]["arguments"])):
                yield PromptPiece(i, f"tool call {number}", text)


def schema_pieces(tools: Sequence[ToolSchema]) -> Iterator[PromptPiece]:
    """The names, descriptions and allowed values in tools' schemas."""
    for i, tool in enumerate(tools):
        function = tool["function"]
        for text in (function["name"], *_described(function)):
            yield PromptPiece(i, function["name"], text)


def lost_pieces(
    text: str, pieces: Iterator[PromptPiece], known: Collection[str]
) -> Iterator[PromptPiece]:
    """`known` are the words of the template's source: it may remove a switch such as /no_think."""
    place = 0
    for piece in pieces:
        wanted = piece.text.strip()
        if (found := text.find(wanted, place)) >= 0:
            place = found
        elif not any(form in text for form in _forms(wanted)) and _lacks_words(text, wanted, known):
            yield piece


def _lacks_words(text: str, wanted: str, known: Collection[str]) -> bool:
    """Templates escape and trim text in many ways, none of which changes its words."""
    words = WORD.findall(wanted)
    place = 0
    for word in words:
        if word not in known and (place := text.find(word, place)) < 0:
            return True
    return not words


def _forms(text: str) -> Iterator[str]:
    yield text
    yield json.dumps(text, ensure_ascii=False)[1:-1]
    yield json.dumps(text)[1:-1]
    yield repr(text)[1:-1]
    yield text.replace("\\", "\\\\").replace("'", "\\'")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from _strings([*value.keys(), *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _described(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for item in schema:
            yield from _described(item)
    elif isinstance(schema, Mapping):
        for key, value in schema.items():
            if key == "properties" and isinstance(value, Mapping):
                yield from value
                yield from _described(list(value.values()))
            elif key in ("description", "enum", "const"):
                yield from _strings(value)
            elif key not in ("default", "examples", "return"):
                yield from _described(value)
