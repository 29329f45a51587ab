"""OpenAI's Responses API, as a translation of chat completions."""

import base64
import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from etude.chat import openai
from etude.chat.openai import ApiBody, ChatRequest, RequestRefused, check_extra, unsupported
from etude.chat.openai_writer import Usage
from etude.chat.translation import (
    Body,
    ChatApi,
    PartWriter,
    ReplyPart,
    function_tool,
    hosted_tool,
    response_format,
)

IGNORED = openai.IGNORED | {"client_metadata", "stream_options", "max_tool_calls"}
"""`max_tool_calls` limits only hosted tools, of which there are none."""
ACCEPTED_VALUES: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "truncation": ("disabled",),
    "top_logprobs": (0,),
    "context_management": ([],),
}
SHARED = {"model", "temperature", "top_p", "stream", "tool_choice", "parallel_tool_calls"}
SHARED |= {"structured_outputs", "thinking_token_budget"}
"""The parameters that chat completions have under the same name."""
PACKED_THOUGHT = "etude:"
"""Begins an `encrypted_content`, which is only base64. Some clients send back nothing else."""
NAMESPACE_SEPARATOR = "__"
EVENT_NAMES = {"thinking": "reasoning_text", "text": "output_text"}
EVENT_NAMES |= {"call": "function_call_arguments"}

StoredResponses = dict[str, list[Body]]
"""The input and output items of each response, by its id."""


class ResponsesBody(ApiBody):
    """What the translation reads of the body of `/v1/responses`."""

    input: str | list[Body]
    instructions: str = ""
    tools: list[Body] = []
    max_output_tokens: Any = None
    previous_response_id: str = ""
    store: bool = True
    include: list[str] = []
    reasoning: Body = {}
    text: Body = {}


class ResponsesApi(ChatApi):
    """Without `stored`, no response is kept, and a request must bring its whole conversation."""

    NAMES: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }

    def __init__(self, body: Body, stored: StoredResponses | None = None) -> None:
        self._request = parsed = ResponsesBody.parse(body)
        check_extra(parsed, IGNORED | SHARED, ACCEPTED_VALUES)
        if "message.output_text.logprobs" in parsed.include:
            raise unsupported("include", "message.output_text.logprobs")
        self._stored = stored if parsed.store else None
        self._items = [*_earlier_items(parsed.previous_response_id, stored), *_items(parsed.input)]
        self._namespaced: dict[str, Body] = {}
        """The namespace and name of each tool that the model knows by one joined name."""
        system = [{"role": "system", "content": parsed.instructions}] if parsed.instructions else []
        super().__init__(
            {key: body[key] for key in SHARED & body.keys()}
            | {
                "messages": [*system, *map(_readable, self._items)],
                "tools": [function for tool in parsed.tools for function in self._functions(tool)],
                "max_tokens": parsed.max_output_tokens,
                "response_format": response_format(parsed.text.get("format")),
            }
        )
        self.hints = {
            "reasoning.effort": parsed.reasoning.get("effort"),
            "text.verbosity": parsed.text.get("verbosity"),
        }

    def writer(self, request: ChatRequest, prompt_tokens: int) -> "ResponsesWriter":
        head = {
            "model": request.model,
            "instructions": self._request.instructions or None,
            "previous_response_id": self._request.previous_response_id or None,
            "tools": self._request.tools,
            "text": {"format": self._request.text.get("format") or {"type": "text"}},
            "tool_choice": self.chat_body.get("tool_choice") or "auto",
            "parallel_tool_calls": request.parallel_tool_calls,
            "store": self._stored is not None,
        }
        packs_thoughts = "reasoning.encrypted_content" in self._request.include
        keep = None if self._stored is None else self._keep
        return ResponsesWriter(head, self._namespaced, packs_thoughts, keep)

    def count_body(self, tokens: int) -> Body:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def _keep(self, response: Body) -> None:
        if self._stored is not None:
            self._stored[response["id"]] = [*self._items, *response["output"]]

    def _functions(self, tool: Body) -> Iterator[Body]:
        is_namespace = tool.get("type") == "namespace" and isinstance(tool.get("tools"), list)
        for member in tool["tools"] if is_namespace else [tool]:
            kind = member.get("type") if isinstance(member, dict) else member
            if not isinstance(member, dict) or kind != "function":
                raise hosted_tool(kind)
            name = member.get("name")
            if is_namespace and isinstance(name, str):
                names = {"namespace": tool.get("name"), "name": name}
                name = _joined_name(names)
                self._namespaced[name] = names
            yield function_tool(name, *map(member.get, ("description", "parameters", "strict")))


def _earlier_items(response_id: str, stored: StoredResponses | None) -> list[Body]:
    if not response_id:
        return []
    if stored is None or response_id not in stored:
        cause = "responses are not kept here" if stored is None else "no kept response has this id"
        raise RequestRefused("previous_response_id", f"{cause}. Send the whole conversation")
    return stored[response_id]


def _items(given: str | list[Body]) -> list[Body]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _joined_name(call: Body) -> str:
    namespace = call.get("namespace")
    return f"{namespace}{NAMESPACE_SEPARATOR}{call['name']}" if namespace else call["name"]


def _readable(item: Body) -> Body:
    """An item as `data.messages` reads it, without the ids that a client may change."""
    match item.get("type") or "message":
        case "message":
            return {key: item[key] for key in ("role", "content") if key in item}
        case "function_call" if "name" in item:
            return item | {"name": _joined_name(item)}
        case "function_call" | "function_call_output":
            return item
        case "reasoning":
            return item if item.get("content") else item | {"content": _unpacked_thought(item)}
        case kind:
            raise RequestRefused("input", f"an item of type {kind!r:.60} cannot be honoured")


def _unpacked_thought(item: Body) -> str | None:
    packed = item.get("encrypted_content")
    if not isinstance(packed, str) or not packed.startswith(PACKED_THOUGHT):
        return None  # Another server's holds nothing to read.
    try:
        return base64.b64decode(packed.removeprefix(PACKED_THOUGHT), validate=True).decode()
    except ValueError:
        raise RequestRefused("input", "a reasoning item's encrypted_content is damaged") from None


class ResponsesWriter(PartWriter):
    def __init__(
        self,
        head: Body,
        namespaced: dict[str, Body],
        packs_thoughts: bool,
        keep: Callable[[Body], None] | None,
    ) -> None:
        super().__init__()
        self._id = uuid.uuid4().hex
        self._head = {"id": f"resp_{self._id}", "object": "response", **head}
        self._head["created_at"] = int(time.time())
        self._namespaced = namespaced
        self._packs_thoughts = packs_thoughts
        self._keep = keep
        self._events = 0

    def end(self, error: str | None = None) -> str:
        if error is None:
            return ""
        failure = {"status": "failed", "error": {"code": "server_error", "message": error}}
        failed = {"type": "response.failed", "response": self._body() | failure}
        return super().end(error) + self._encode(failed)

    def _encode(self, event: Body) -> str:
        self._events += 1
        return super()._encode(event | {"sequence_number": self._events - 1})

    def _status(self) -> str:
        if self.usage is None:
            return "in_progress"
        return "incomplete" if self.last_choice["finish_reason"] == "length" else "completed"

    def _body(self) -> Body:
        status = self._status()
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._head | {
            "status": status,
            "error": None,
            "incomplete_details": details,
            "output": list(itertools.starmap(self._item, enumerate(self.parts))),
            "usage": self.usage and _counts(self.usage),
        }

    def _item_id(self, index: int, part: ReplyPart) -> str:
        prefix = {"thinking": "rs", "text": "msg", "call": "fc"}[part.kind]
        return f"{prefix}_{self._id}{index}"

    def _item(self, index: int, part: ReplyPart, is_open: bool = False) -> Body:
        status = "in_progress" if is_open else "completed"
        if index == len(self.parts) - 1 and self._status() == "incomplete":
            status = "incomplete"
        item: Body = {"id": self._item_id(index, part), "status": status}
        if part.kind == "call":
            name = part.call["function"]["name"]
            call = {"type": "function_call", "call_id": part.call["id"], "arguments": part.text}
            return item | call | self._namespaced.get(name, {"name": name})
        item["content"] = [] if is_open else [_content(part)]
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if self._packs_thoughts and not is_open:
            packed = base64.b64encode(part.text.encode(errors="replace")).decode()
            item["encrypted_content"] = PACKED_THOUGHT + packed
        return item | {"type": "reasoning", "summary": []}

    def _about(self, index: int, part: ReplyPart, name: str) -> Body:
        """An event about the content of an item."""
        event: Body = {"type": f"response.{name}", "output_index": index}
        event["item_id"] = self._item_id(index, part)
        if part.kind != "call":
            event["content_index"] = 0
        if name.startswith("output_text"):
            event["logprobs"] = []
        return event

    def _start(self) -> Iterator[Body]:
        yield {"type": "response.created", "response": self._body()}
        yield {"type": "response.in_progress", "response": self._body()}

    def _open(self, index: int, part: ReplyPart) -> Iterator[Body]:
        item = self._item(index, part, is_open=True)
        yield {"type": "response.output_item.added", "output_index": index, "item": item}
        if part.kind != "call":
            yield self._about(index, part, "content_part.added") | {"part": _content(part)}

    def _delta(self, index: int, piece: ReplyPart) -> Body:
        return self._about(index, piece, f"{EVENT_NAMES[piece.kind]}.delta") | {"delta": piece.text}

    def _close(self, index: int, part: ReplyPart) -> Iterator[Body]:
        done = self._about(index, part, f"{EVENT_NAMES[part.kind]}.done")
        if part.kind == "call":
            yield done | {"arguments": part.text}
        else:
            yield done | {"text": part.text}
            yield self._about(index, part, "content_part.done") | {"part": _content(part)}
        item = self._item(index, part)
        yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def _finish(self) -> Iterator[Body]:
        response = self._body()
        if self._keep:
            self._keep(response)
        yield {"type": f"response.{response['status']}", "response": response}


def _content(part: ReplyPart) -> Body:
    if part.kind == "thinking":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": []}


def _counts(usage: Usage) -> Body:
    """Clients require the details, which are not counted."""
    return {
        "input_tokens": usage["prompt_tokens"],
        "output_tokens": usage["completion_tokens"],
        "total_tokens": usage["total_tokens"],
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
