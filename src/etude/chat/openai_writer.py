"""Writes OpenAI's JSON: messages, errors, and responses, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

from etude.chat.openai import ChatRequest, CompletionRequest
from etude.core.images import MARKER
from etude.core.task import Message

Choice = dict[str, Any]
"""A choice in the shape that a stream sends. A chat choice has a `delta`, not a `message`."""
Usage = dict[str, int]

END_OF_STREAM = "data: [DONE]\n\n"
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def encode_message(message: Message) -> Message:
    """Converts one of Etude's messages to the API's shape."""
    encoded: Message = {k: message[k] for k in ("role", "content", "tool_call_id") if k in message}
    if images := message.get("images"):
        first, *texts = message["content"].split(MARKER, len(images))
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for image, text in zip(images, texts, strict=True):
            parts.append({"type": "image_url", "image_url": {"url": image.url()}})
            parts.append({"type": "text", "text": text})
        encoded["content"] = [part for part in parts if part.get("text") != ""]
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        encoded.setdefault("tool_calls", []).append(call | {"function": function})
    return encoded


def chat_choice(message: Message, truncated: bool) -> Choice:
    """A finished assistant message, as the only choice of a response."""
    delta = encode_message(message)
    finish_reason = "stop"
    if "reasoning_content" in message:
        delta["reasoning_content"] = message["reasoning_content"]
    if "tool_calls" in delta:
        delta["content"] = delta["content"] or None
        delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(delta["tool_calls"])]
        finish_reason = "tool_calls"
    if truncated:
        finish_reason = "length"
    return {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def split_choice(choice: Choice) -> list[Choice]:
    """A finished chat choice in the steps that clients expect: text, each call, and the end."""
    text = dict(choice["delta"])
    deltas = [text, *({"tool_calls": [call]} for call in text.pop("tool_calls", ()))]
    steps = [choice | {"delta": delta, "finish_reason": None} for delta in deltas]
    return [*steps, choice | {"delta": {}}]


def count_usage(prompt_tokens: int, completion_tokens: int) -> Usage:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


class ResponseWriter:
    """Writes the response to one request."""

    def __init__(self, request: CompletionRequest) -> None:
        self._include_usage = request.stream_options.include_usage
        prefix, kind = "cmpl", "text_completion"
        if isinstance(request, ChatRequest):
            prefix = "chatcmpl"
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }

    def whole(self, choices: Sequence[Choice], usage: Usage | None) -> dict[str, Any]:
        """The body of a response that is not streamed."""
        return self._head | {"choices": list(map(_with_message, choices)), "usage": usage}

    def events(self, choices: Sequence[Choice], usage: Usage | None) -> str:
        """The next events of a stream. Only the last call gives the usage."""
        chunks: list[dict[str, Any]] = [{"choices": [choice]} for choice in choices]
        if usage and self._include_usage:
            chunks.append({"choices": [], "usage": usage})
        return "".join(stream_event(self._head | chunk) for chunk in chunks)

    def end(self, error: str | None = None) -> str:
        """What closes a stream, after its last events or in place of them."""
        return ("" if error is None else stream_event(error_body(error))) + END_OF_STREAM


def _with_message(choice: Choice) -> Choice:
    if "delta" not in choice:
        return choice
    whole = dict(choice)
    message = whole["message"] = dict(whole.pop("delta"))
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [{k: v for k, v in call.items() if k != "index"} for call in calls]
    return whole


def stream_event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"


def context_exceeded(cause: str) -> str:
    """Says that a prompt is too long, in the words of both APIs, which agents look for."""
    return f"This model's maximum context length is exceeded: {cause}"


def error_body(
    message: str, code: str | None = None, parameter: str | None = None, status: int = 400
) -> dict[str, Any]:
    """An error as both OpenAI's clients and Anthropic's read it."""
    kind = "api_error" if status >= 500 else ERROR_TYPES.get(status, "invalid_request_error")
    error = {"message": message, "type": kind, "param": parameter, "code": code}
    return {"type": "error", "error": error}
