"""Other chat APIs as translations of chat completions, for both the agents' proxy and the service.

A `ChatApi` holds one request. It gives the `ChatRequest` that this stands for, and a writer that
turns the chat choices into the API's own response. A reply that is written here and sent back
unchanged reads as the same message, which is what lets an episode keep its tokens.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

from etude.chat.openai import ChatRequest, CompletionRequest, RequestRefused
from etude.chat.openai_writer import Choice, ResponseWriter, Usage, error_body
from etude.core.formats import OutputFormat

Body = dict[str, Any]


class ReplyWriter(Protocol):
    """Writes the response to one request, from choices in the shape that a stream sends."""

    def whole(self, choices: Sequence[Choice], usage: Usage | None) -> Body:
        """The body of a response that is not streamed."""

    def events(self, choices: Sequence[Choice], usage: Usage | None) -> str:
        """The next events of a stream. Only the last call gives the usage."""

    def end(self, error: str | None = None) -> str:
        """What closes a stream, after its last events or in place of them."""


class ChatApi:
    """A request for a chat completion. A subclass translates another API's, or refuses it."""

    NAMES: ClassVar[Mapping[str, str]] = {}
    """The API's own name for each chat parameter that it calls otherwise."""

    def __init__(self, body: Body) -> None:
        self.chat_body = body
        self.hints: Body = {}
        """What the request says of how hard to think, which no chat template takes from it."""

    def read(self, without: Collection[str] = (), needs_reply: bool = True) -> ChatRequest:
        """The request, as if it had not set the chat parameters in `without`."""
        body = {key: value for key, value in self.chat_body.items() if key not in without}
        try:
            return ChatRequest.read({"model": ""} | body, needs_reply)
        except RequestRefused as error:
            raise RequestRefused(self.name_of(error.parameter), error.cause) from None

    def output_format(self, request: CompletionRequest) -> OutputFormat | None:
        try:
            return request.output_format()
        except RequestRefused as error:
            raise RequestRefused(self.name_of(error.parameter), error.cause) from None

    def name_of(self, parameter: str) -> str:
        return self.NAMES.get(parameter, parameter)

    def writer(self, request: ChatRequest, prompt_tokens: int) -> ReplyWriter:
        return ResponseWriter(request)

    def count_body(self, tokens: int) -> Body:
        """The response to a request that only counts its prompt's tokens."""
        return {"input_tokens": tokens}


@dataclass
class ReplyPart:
    """A stretch of a reply. A call's text is its arguments, as JSON."""

    kind: Literal["thinking", "text", "call"]
    text: str = ""
    call: Body = field(default_factory=dict)


class PartWriter(ABC):
    """The writer of an API whose reply is a list of parts, which a stream sends one by one."""

    def __init__(self) -> None:
        self.parts: list[ReplyPart] = []
        self.last_choice: Choice = {}
        self.usage: Usage | None = None
        """None until the reply is complete."""

    def whole(self, choices: Sequence[Choice], usage: Usage | None) -> Body:
        self.events(choices, usage)
        return self._body()

    def events(self, choices: Sequence[Choice], usage: Usage | None) -> str:
        return "".join(map(self._encode, self._advance(choices, usage)))

    def end(self, error: str | None = None) -> str:
        return "" if error is None else self._encode(error_body(error, status=500))

    def _advance(self, choices: Sequence[Choice], usage: Usage | None) -> Iterator[Body]:
        if not self.last_choice:
            yield from self._start()
        for choice in choices:
            self.last_choice = choice
            for piece in self._pieces(choice["delta"]):
                yield from self._add(piece)
        if usage is None:
            return
        if all(part.kind == "thinking" for part in self.parts):
            yield from self._add(ReplyPart("text"))  # An empty reply is still a turn to send back.
        self.usage = usage
        yield from self._close(len(self.parts) - 1, self.parts[-1])
        yield from self._finish()

    def _pieces(self, delta: Body) -> Iterator[ReplyPart]:
        if thought := delta.get("reasoning_content"):
            yield ReplyPart("thinking", thought)
        if text := delta.get("content"):
            yield ReplyPart("text", text)
        for call in delta.get("tool_calls", ()):
            yield ReplyPart("call", call["function"]["arguments"], call)

    def _add(self, piece: ReplyPart) -> Iterator[Body]:
        parts = self.parts
        if not parts or piece.kind == "call" or piece.kind != parts[-1].kind:
            if parts:
                yield from self._close(len(parts) - 1, parts[-1])
            parts.append(ReplyPart(piece.kind, "", piece.call))
            yield from self._open(len(parts) - 1, parts[-1])
        parts[-1].text += piece.text
        yield self._delta(len(parts) - 1, piece)

    def _encode(self, event: Body) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    @abstractmethod
    def _body(self) -> Body:
        """The response as it stands."""

    @abstractmethod
    def _start(self) -> Iterator[Body]: ...

    @abstractmethod
    def _open(self, index: int, part: ReplyPart) -> Iterator[Body]: ...

    @abstractmethod
    def _delta(self, index: int, piece: ReplyPart) -> Body: ...

    @abstractmethod
    def _close(self, index: int, part: ReplyPart) -> Iterator[Body]: ...

    @abstractmethod
    def _finish(self) -> Iterator[Body]: ...


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> Body:
    """A tool as chat completions take it. `ChatRequest` checks it."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict}}


def response_format(given: Any) -> Any:
    """A format whose schema stands beside its type, as chat completions take it."""
    if isinstance(given, dict) and given.get("type") == "json_schema":
        return {"type": "json_schema", "json_schema": given}
    return given


def hosted_tool(kind: Any) -> RequestRefused:
    return RequestRefused(
        "tools", f"{kind!r:.60} cannot be honoured. Turn it off: only function tools are served"
    )
