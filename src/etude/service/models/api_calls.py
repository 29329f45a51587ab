"""A request for completions in any API, from the bytes of its body to those of its response.

The server and a model's process only pass these on. Whatever opens them runs in a text worker,
unless they are small.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from etude.chat.apis import CHAT_APIS, COUNTING_PATHS
from etude.chat.openai import ChatRequest, RequestRefused, TextRequest
from etude.chat.openai_writer import Choice, Usage
from etude.chat.translation import ChatApi, ReplyWriter
from etude.core.errors import InputError
from etude.data import limits
from etude.service.offload import parse_model, parse_object
from etude.service.packed import Packed, unpack_list

OPENAI_BODIES: dict[str, type[ChatRequest | TextRequest]] = {
    "completions": TextRequest,
    "chat/completions": ChatRequest,
}


class ApiRequest(NamedTuple):
    body: ChatRequest | TextRequest
    api: ChatApi | None
    """The API that the body is a translation of, if any."""


class ApiCall(NamedTuple):
    """What the server needs to know of a request."""

    model: str
    sequences: int
    is_stream: bool
    request: Packed[ApiRequest]


class ReplyChunk(NamedTuple):
    """A whole response, or a stream's next events."""

    data: bytes
    writer: Packed[ReplyWriter]
    """As it is once it has written them."""


def read_call(path: str, data: bytes) -> ApiCall:
    """Reads the body of a POST to /v1/`path`."""
    request = _read_openai(path, data) if path in OPENAI_BODIES else _translate(path, data)
    body = request.body
    prompts = 1 if isinstance(body, ChatRequest) else len(body.prompts)
    return ApiCall(body.model, prompts * body.n, body.stream, Packed(request))


def _read_openai(path: str, data: bytes) -> ApiRequest:
    body = parse_model(OPENAI_BODIES[path], data)
    if isinstance(body, ChatRequest):
        limits.check_row([body.messages, body.tools, body.model_extra], "The request")
        if body.top_logprobs and not body.logprobs:
            raise InputError("top_logprobs needs logprobs = true.")
        body.normalize()
    return ApiRequest(body, None)


def _translate(path: str, data: bytes) -> ApiRequest:
    body = parse_object(data)
    if not body.get("model"):
        raise RequestRefused("model", "it is required")
    limits.check_row(body, "The request")
    api = CHAT_APIS[COUNTING_PATHS.get(path, path)](body)
    return ApiRequest(api.read(needs_reply=path not in COUNTING_PATHS), api)


def write_reply(
    _: object,
    packed: Packed[ReplyWriter],
    choices: Sequence[Packed[list[Choice]]],
    usage: Usage | None,
    is_stream: bool,
) -> ReplyChunk:
    """Only the last call of a stream gives the usage."""
    writer = packed.value
    if is_stream:
        text = writer.events(unpack_list(choices), usage) + (writer.end() if usage else "")
    else:
        text = json.dumps(writer.whole(unpack_list(choices), usage))
    return ReplyChunk(text.encode(), Packed(writer))


def write_failure(writer: Packed[ReplyWriter], error: str) -> bytes:
    """What ends a stream that cannot go on."""
    return writer.value.end(error).encode()
