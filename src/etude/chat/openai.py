"""OpenAI's chat completions as JSON: reading a request, and writing messages and responses."""

import json
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from etude.core.images import MARKER
from etude.core.policy import Reply, ToolSchema, tool_schema
from etude.core.task import Message
from etude.data.messages import from_outside

READ = {
    "messages",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "stop",
    "stream",
    "stream_options",
}
SAMPLING = {
    "model",
    "temperature",
    "max_tokens",
    "max_completion_tokens",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
}
SETTINGS: dict[str, tuple[tuple[type, ...], float, float]] = {
    "max_tokens": ((int,), 1, 1 << 31),
    "max_completion_tokens": ((int,), 1, 1 << 31),
    "temperature": ((int, float), 0, 100),
    "top_p": ((int, float), 1e-9, 1),
    "top_k": ((int,), -1, 1 << 31),
}
"""Those that a role which is never trained may choose, with their types and ranges."""
LABELS = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
}
"""They have no bearing on a reply."""
HARMLESS: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("auto", "none"),
}
"""Parameters that are refused with any other value."""
MENDS = {
    "n": "Send one request for each reply",
    "response_format": "Ask for the format in the prompt, and reward it",
    "tool_choice": "Use 'auto' or 'none': a forced call would not be the policy's own",
    "reasoning_effort": "Set model.chat_template_kwargs in the recipe",
    "chat_template_kwargs": "Set model.chat_template_kwargs in the recipe",
    "functions": "Use tools",
}


class RequestRefused(ValueError):
    def __init__(self, parameter: str, cause: str) -> None:
        super().__init__(f"{parameter}: {cause}")
        self.parameter = parameter


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    tools: list[ToolSchema]
    stop: tuple[str, ...]
    one_call: bool
    sampling: dict[str, Any]
    """The model and the sampling settings that it asks for."""
    strict: bool
    """It asks that calls be made to fit their schemas."""
    stream: bool
    stream_usage: bool

    @classmethod
    def read(cls, body: Any) -> "ChatRequest":
        if not isinstance(body, dict):
            raise RequestRefused("the body", "it must be a JSON object")
        body = {key: value for key, value in body.items() if value is not None}
        accepted = HARMLESS | {"tool_choice": ("auto", "none")}
        for key, value in body.items():
            if (
                value not in accepted[key]
                if key in accepted
                else key not in READ | SAMPLING | LABELS
            ):
                mend = MENDS.get(key, "Leave it out")
                raise RequestRefused(key, f"{json.dumps(value):.60} cannot be honoured. {mend}")
        stop = body.get("stop", [])
        stop = [stop] if isinstance(stop, str) else stop
        if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
            raise RequestRefused("stop", "it must be text, or a list of texts")
        functions = [] if body.get("tool_choice") == "none" else _functions(body.get("tools", []))
        options = body.get("stream_options")
        return cls(
            _messages(body.get("messages")),
            [tool_schema(f["name"], f.get("description"), f.get("parameters")) for f in functions],
            tuple(stop),
            body.get("parallel_tool_calls") is False,
            {key: value for key, value in body.items() if key in SAMPLING},
            any(function.get("strict") for function in functions),
            bool(body.get("stream")),
            isinstance(options, dict) and bool(options.get("include_usage")),
        )

    def settings(self) -> dict[str, Any]:
        """Those of its sampling settings that a sampler has, by the names of `Sampling`."""
        found = {}
        for key, (kinds, least, most) in SETTINGS.items():
            if (value := self.sampling.get(key)) is None:
                continue
            if type(value) not in kinds or not least <= value <= most:
                raise RequestRefused(key, f"{value!r:.60} is not a valid value")
            found["max_tokens" if key == "max_completion_tokens" else key] = value
        if found.get("top_k") == -1:  # vLLM's older word for no limit
            found["top_k"] = 0
        return found

    def shown(self, reply: Reply) -> tuple[Reply, bool]:
        """What the client gets of a reply, and whether that is all of it."""
        if any(call.error for call in reply.calls):  # as other servers give an unreadable call
            reply = replace(reply, text=reply.unparsed or reply.text, calls=(), unparsed=None)
        ends = [reply.text.index(stop) for stop in self.stop if stop in reply.text]
        text, calls = reply.text[: min(ends, default=None)], reply.calls[: self.one_call or None]
        return replace(reply, text=text, calls=calls), not ends and len(calls) == len(reply.calls)


def _messages(given: Any) -> list[Message]:
    try:
        messages = from_outside(given)
    except ValueError as error:
        raise RequestRefused("messages", str(error)) from None
    if messages[-1]["role"] == "assistant":
        raise RequestRefused(
            "messages", "the last is the assistant's, and a reply cannot be begun for it"
        )
    names = {c.get("id"): c["function"]["name"] for m in messages for c in m.get("tool_calls", ())}
    for message in messages:
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
    return messages


def _functions(tools: Any) -> list[dict[str, Any]]:
    for tool in tools if isinstance(tools, list) else [None]:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not (
            isinstance(function, dict)
            and isinstance(function.get("name"), str)
            and isinstance(function.get("parameters") or {}, dict)
        ):
            raise RequestRefused("tools", "each must be a function, with a name and a JSON schema")
    return [tool["function"] for tool in tools]


def outgoing(message: Message) -> Message:
    """One of our messages, as the API spells it."""
    sent: Message = {
        key: message[key] for key in ("role", "content", "tool_call_id") if key in message
    }
    if images := message.get("images"):
        first, *texts = message["content"].split(MARKER, len(images))
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for image, text in zip(images, texts, strict=True):
            parts.append({"type": "image_url", "image_url": {"url": image.url()}})
            parts.append({"type": "text", "text": text})
        sent["content"] = [part for part in parts if part.get("text") != ""]
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        sent.setdefault("tool_calls", []).append(call | {"function": function})
    return sent


def completion(model: str, message: Message, reply: Reply) -> dict[str, Any]:
    sent = outgoing(message)
    if "reasoning_content" in message:
        sent["reasoning_content"] = message["reasoning_content"]
    if "tool_calls" in sent:
        sent["content"] = sent["content"] or None
    finish = "length" if reply.truncated else "tool_calls" if "tool_calls" in sent else "stop"
    read, written = len(reply.context), len(reply.sample.tokens) if reply.sample else 0
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": sent, "finish_reason": finish, "logprobs": None}],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def events(whole: Mapping[str, Any], with_usage: bool) -> Iterator[str]:
    """A finished completion as server-sent events."""
    (choice,) = whole["choices"]
    head = {**whole, "object": "chat.completion.chunk", "usage": None}
    message = dict(choice["message"])
    calls = [
        {"tool_calls": [{"index": i, **c}]} for i, c in enumerate(message.pop("tool_calls", ()))
    ]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
        for delta, reason in [
            *((d, None) for d in (message, *calls)),
            ({}, choice["finish_reason"]),
        ]
    ]
    for chunk in chunks + [{"choices": [], "usage": whole["usage"]}] * with_usage:
        yield f"data: {json.dumps(head | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def failure(message: str, code: str | None = None, parameter: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": parameter, "code": code}}
