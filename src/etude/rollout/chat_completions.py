"""Answers one role's requests, in any of the chat APIs, so that each reply is recorded once.

Everything here runs on the episodes' event loop, except `refuse`, which the proxy's thread calls.
"""

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from etude.chat.apis import CHAT_APIS, COUNTING_PATHS
from etude.chat.openai import ChatRequest, RequestRefused, unsupported
from etude.chat.openai_writer import chat_choice, context_exceeded, count_usage, split_choice
from etude.chat.responses import ResponsesApi
from etude.chat.translation import Body, ChatApi
from etude.core.errors import EtudeError, locate
from etude.core.formats import FormatFailed
from etude.core.policy import ContextFull
from etude.rollout.context import RolloutContext
from etude.rollout.proxy import ProxyResponse
from etude.rollout.recorder import OutOfTurns
from etude.rollout.transcript import Exchange, Transcript

MODEL = "etude"
"""The model that a request names to leave the choice to the recipe."""
UNTRAINED_MAY_SET = {"max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k"}
"""The sampling parameters that a role which is never trained, such as a judge, may choose."""
ALWAYS_OVERRIDDEN = {
    "model",
    "seed",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
}
DO_NOT_RETRY = "Do not retry, just as for requests that exceed context limits."
"""LiteLLM reads these words as a full context: the one HTTP 400 that its agents do not retry."""


@dataclass
class _InFlightRequest:
    task: asyncio.Task[Exchange]
    abandoned: bool = False
    """Whether its client has stopped waiting."""


class ChatCompletionsHandler:
    """The proxy's handler for one role of one episode."""

    model = MODEL

    def __init__(
        self,
        ctx: RolloutContext,
        role: str,
        transcript: Transcript,
        generate: Callable[..., Awaitable[Exchange]],
        fail: Callable[[Exception], None],
        rewarded: bool,
    ) -> None:
        self._ctx = ctx
        self._role = role
        self._transcript = transcript
        self._generate = generate
        self._fail = fail
        self._overridden = ALWAYS_OVERRIDDEN | UNTRAINED_MAY_SET if rewarded else ALWAYS_OVERRIDDEN
        self._requests: dict[bytes, list[_InFlightRequest]] = defaultdict(list)
        self._apis = dict(CHAT_APIS)
        self._apis["responses"] = partial(ResponsesApi, stored={})
        self._closed = False

    def refuse(self, cause: str, parameter: str | None = None) -> ProxyResponse:
        """Leaves the episode unscored, even if its agent swallows the error."""
        self._fail(EtudeError(f"a request was refused ({cause})"))
        return ProxyResponse.error(400, cause, "unsupported", parameter)

    def close(self) -> None:
        self._closed = True
        for request in chain.from_iterable(self._requests.values()):
            if not request.task.cancel() and not request.task.cancelled():
                request.task.exception()  # No client may have waited for it.

    async def answer(self, path: str, body: bytes, headers: Mapping[str, str]) -> ProxyResponse:
        if self._closed:
            raise asyncio.CancelledError
        only_counts = path in COUNTING_PATHS
        translate = self._apis.get(COUNTING_PATHS.get(path, path))
        if translate is None:
            return self.refuse(f"/v1/{path:.60} is not served. Use {', '.join(self._apis)}")
        try:
            api = translate(_decode(body))
            request = self._read(api, needs_reply=not only_counts)
            settings = _sampling_settings(request)
            if request.has_format:  # checking a large one takes a process
                settings["format"] = await asyncio.to_thread(api.output_format, request)
        except RequestRefused as error:
            return self.refuse(str(error), error.parameter)
        if self._closed:
            raise asyncio.CancelledError
        if only_counts:
            return await self._count(api, request)
        in_flight = self._start_or_rejoin(request, settings, path.encode() + body, headers)
        try:
            exchange = await asyncio.shield(in_flight.task)
        except asyncio.CancelledError:
            in_flight.abandoned = True
            raise
        except OutOfTurns as error:
            return ProxyResponse.error(400, f"{error}. {DO_NOT_RETRY}", "max_turns")
        except ContextFull as error:
            return ProxyResponse.error(
                400,
                context_exceeded(str(error)),
                "context_length_exceeded",
                api.name_of("messages"),
            )
        except FormatFailed as error:
            return ProxyResponse.error(400, str(error), "unsupported")
        except Exception as error:
            return ProxyResponse.error(502, locate(error))
        if self._closed:
            raise asyncio.CancelledError
        turn = self._transcript.record(exchange)
        turn.tool_errors = sum(1 for call in exchange.reply.calls if call.error)
        return _respond(api, request, exchange)

    async def _count(self, api: ChatApi, request: ChatRequest) -> ProxyResponse:
        """Counting samples nothing, so its failure is not the episode's."""
        try:
            tokens = await self._transcript.count(
                self._role, request.messages, request.tool_schemas
            )
        except Exception as error:  # A template is a program, and can raise anything.
            return ProxyResponse.error(502, locate(error))
        if tokens is None:
            return ProxyResponse.error(501, "This role's policy has no tokenizer to count with.")
        return ProxyResponse(200, json.dumps(api.count_body(tokens)))

    def _read(self, api: ChatApi, needs_reply: bool) -> ChatRequest:
        """Parses a request, without the parameters that the recipe overrides."""
        request = api.read(self._overridden, needs_reply)
        request.model = MODEL
        for key, accepted in (("n", 1), ("logprobs", False), ("top_logprobs", 0)):
            if getattr(request, key) != accepted:
                raise unsupported(key, getattr(request, key))
        overridden = {k: v for k, v in api.chat_body.items() if k in self._overridden}
        self._warn_of_overrides(api, overridden | api.hints)
        if any(tool["function"].get("strict") for tool in request.tools):
            self._ctx.resources.notice(
                "strict", "The agent's tools are strict, but a call may not fit its schema."
            )
        return request

    def _warn_of_overrides(self, api: ChatApi, requested: Mapping[str, Any]) -> None:
        config = self._ctx.config
        used = {
            "model": MODEL,
            "temperature": config.temperature,
            "top_p": config.top_p,
            "top_k": config.top_k,
            "max_tokens": config.max_tokens,
            "max_completion_tokens": config.max_tokens,
            "frequency_penalty": 0,
            "presence_penalty": 0,
        }
        differing = [
            f"{api.name_of(key)}={value!r:.60}"
            for key, value in requested.items()
            if value not in (None, used.get(key))
        ]
        if differing:
            self._ctx.resources.notice(
                "overridden",
                f"The agent asks for {', '.join(differing)}. The recipe's settings are used "
                "instead.",
            )

    def _start_or_rejoin(
        self,
        request: ChatRequest,
        settings: Mapping[str, Any],
        body: bytes,
        headers: Mapping[str, str],
    ) -> _InFlightRequest:
        """A repeated request is a new sample, unless the first was abandoned or this is a retry."""
        idempotency_key = headers.get("idempotency-key", "")
        earlier = self._requests[hashlib.sha256(idempotency_key.encode() + body).digest()]
        for in_flight in earlier:
            if in_flight.abandoned:
                in_flight.abandoned = False
                return in_flight
        is_retry = idempotency_key or headers.get("x-stainless-retry-count", "0") != "0"
        if not (earlier and is_retry):
            generating = self._generate(
                request.messages,
                request.tool_schemas,
                request.stop_strings,
                request.visible_reply,
                settings,
            )
            earlier.append(_InFlightRequest(asyncio.ensure_future(generating)))
        return earlier[-1]


def _decode(body: bytes) -> Body:
    try:
        decoded = json.loads(body)
    except (ValueError, RecursionError):
        raise RequestRefused("the body", "it is not JSON") from None
    if not isinstance(decoded, dict):
        raise RequestRefused("the body", "it must be a JSON object")
    return decoded


def _sampling_settings(request: ChatRequest) -> dict[str, Any]:
    """The fields of `SamplingParams` that a request sets, but for its format."""
    chosen = request.model_fields_set & {"temperature", "top_p", "top_k"}
    settings = {key: getattr(request, key) for key in chosen}
    if request.top_k == -1:  # vLLM's older word for no limit
        settings["top_k"] = 0
    if request.token_limit:
        settings["max_tokens"] = request.token_limit
    if request.thinking_token_budget is not None:
        settings["thinking_budget"] = request.thinking_token_budget
    return settings


def _respond(api: ChatApi, request: ChatRequest, exchange: Exchange) -> ProxyResponse:
    reply = exchange.reply
    choice = chat_choice(exchange.messages[-1], reply.truncated) | request.stop_reason(reply)
    usage = count_usage(len(reply.context), len(reply.sample.tokens) if reply.sample else 0)
    writer = api.writer(request, len(reply.context))
    if not request.stream:
        return ProxyResponse(200, json.dumps(writer.whole([choice], usage)))
    events = writer.events(split_choice(choice), usage) + writer.end()
    return ProxyResponse(200, events, "text/event-stream")
