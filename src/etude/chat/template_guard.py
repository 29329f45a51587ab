"""Finding what a chat template has left out of a conversation.

Two checks cover each other. In a conversation of the same shape, each piece is a mark of its own,
so a dropped message shows even if its text is also elsewhere. In the real text, a piece that was
cut or changed shows.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from etude.chat.template_traits import MARK, TRIAL_TOOL, USER, Render, Traits, try_render
from etude.chat.thinking import after_thought
from etude.chat.tokenizer import IMAGE_SLOT
from etude.core.errors import InputError, describe
from etude.core.policy import ToolSchema, call_id
from etude.core.task import Message

REMEDY = "Change the conversation, or name another template in model.chat_template."


class MessageShape(NamedTuple):
    """A message without its words."""

    role: str
    has_content: bool
    has_thought: bool
    calls: int


class PromptPiece(NamedTuple):
    """A text that a prompt must show, from the message or the tool with the index `source`."""

    source: int
    kind: str
    text: str


class TemplateGuard:
    """Raises InputError where a template refuses a conversation or loses a part of it."""

    def __init__(
        self, render: Render, escape: Callable[[Message], Message], source: str, traits: Traits
    ) -> None:
        self._render = render
        self._escape = escape
        self._traits = traits
        self._template_words = set(words_of(source))
        self.check_shape = lru_cache(4096)(self._check_shape)
        self.check_tools = lru_cache(256)(self._check_tools)

    def check_prompt(
        self,
        text: str,
        messages: Sequence[Message],
        escaped: Sequence[Message],
        sampled: Collection[int],
        lost_by_shape: Sequence[PromptPiece],
    ) -> None:
        """Check `text`, which was rendered from `escaped`. A sampled reply may be left out."""
        for piece in (*lost_by_shape, *self.lost_from(text, escaped, sampled)):
            if piece.source not in sampled:
                message = messages[piece.source]
                calls = [call["function"]["name"] for call in message.get("tool_calls", ())]
                excerpt = message["content"] or ", ".join(calls)
                raise InputError(
                    f"The model's chat template leaves out the {piece.kind} of message "
                    f"{piece.source + 1} ({message['role']}: {excerpt!r:.60}). {REMEDY}"
                )

    def lost_from(
        self, text: str, messages: Sequence[Message], exempt: Collection[int] = ()
    ) -> list[PromptPiece]:
        """The pieces of the messages that are not in `text`."""
        pieces = _message_pieces(messages, self._traits.call_text_is_thought)
        return self._lost(text, (piece for piece in pieces if piece.source not in exempt))

    def _check_shape(
        self, shapes: tuple[MessageShape, ...], has_tools: bool, prompt: bool
    ) -> tuple[bool, list[PromptPiece]]:
        """Whether conversations of this shape need the preamble, and what they lose even so."""
        messages = [self._escape(message) for message in _marked_conversation(shapes)]
        tools = [TRIAL_TOOL] if has_tools else []
        try:
            text = self._render(messages, tools, prompt, adapts=True)
        except Exception as error:  # a template is a program, and can raise anything
            accepted = self._longest_accepted(messages, tools)
            roles = ", ".join(message["role"] for message in messages[: accepted + 1][-8:])
            raise InputError(
                f"The model's chat template refuses message {accepted + 1}, the last of: {roles} "
                f"({describe(error)}). {REMEDY}"
            ) from error
        adapts = text != try_render(self._render, messages, tools, prompt)
        return adapts, self.lost_from(text, messages)

    def _longest_accepted(self, messages: list[Message], tools: list[ToolSchema]) -> int:
        for length in range(len(messages) - 1, 0, -1):
            if try_render(self._render, messages[:length], tools, adapts=True):
                return length
        return 0

    def _check_tools(self, as_json: str) -> bool:
        """Whether these tools need the preamble to be shown whole."""
        tools = json.loads(as_json)
        try:
            text = self._render([USER], tools, prompt=True, adapts=True)
        except Exception as error:  # as above
            names = ", ".join(tool["function"]["name"] for tool in tools)
            raise InputError(
                f"The model's chat template refuses the tools {names:.200} ({describe(error)})."
            ) from error
        if lost := self._lost(text, _schema_pieces(tools)):
            raise InputError(
                f"The model's chat template leaves {lost[0].text!r:.80} out of the schema of the "
                f"tool {lost[0].kind}. Simplify the schema, or set model.chat_template."
            )
        return text != try_render(self._render, [USER], tools, prompt=True)

    def _lost(self, text: str, pieces: Iterable[PromptPiece]) -> list[PromptPiece]:
        lost = []
        position = 0
        for piece in pieces:
            wanted = piece.text.strip()
            found = text.find(wanted, position)
            if found >= 0:
                position = found
            elif not self._shows_altered(text, wanted):
                lost.append(piece)
        return lost

    def _shows_altered(self, text: str, wanted: str) -> bool:
        """Templates escape and trim text in many ways, none of which changes its words."""
        if any(form in text for form in _quoted_forms(wanted)):
            return True
        words = words_of(wanted)
        position = 0
        for word in words:
            if word not in self._template_words:  # it may remove a switch such as /no_think
                position = text.find(word, position)
                if position < 0:
                    return False
        return bool(words)


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def _marked_conversation(shapes: Sequence[MessageShape]) -> list[Message]:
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


def _message_pieces(
    messages: Sequence[Message], call_text_is_thought: bool
) -> Iterator[PromptPiece]:
    """All that must be found in a conversation's text. Templates drop thoughts on purpose."""
    for i, message in enumerate(messages):
        content, calls = message["content"], message.get("tool_calls", ())
        if message["role"] == "assistant":
            content = "" if calls and call_text_is_thought else after_thought(content)
        for part in content.split(IMAGE_SLOT):
            yield PromptPiece(i, "content", part)
        for number, call in enumerate(calls, 1):
            for text in (call["function"]["name"], *_strings(call["function"]["arguments"])):
                yield PromptPiece(i, f"tool call {number}", text)


def _schema_pieces(tools: Sequence[ToolSchema]) -> Iterator[PromptPiece]:
    """The names, descriptions and allowed values in tools' schemas."""
    for i, tool in enumerate(tools):
        function = tool["function"]
        for text in (function["name"], *_described(function)):
            yield PromptPiece(i, function["name"], text)


def _quoted_forms(text: str) -> Iterator[str]:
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
