"""Answering one role's chat completion requests, so that each reply is recorded once."""

import asyncio
import hashlib
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from etude.chat import openai
from etude.chat.openai import ChatRequest, RequestRefused
from etude.core.errors import EtudeError, locate
from etude.core.policy import ContextFull
from etude.rollout.context import RolloutContext
from etude.rollout.proxy import Answer
from etude.rollout.transcript import Exchange, OutOfTurns, Transcript

MODEL = "etude"
"""What a request names to leave the choice to the recipe."""


@dataclass
class _InFlightRequest:
    task: asyncio.Task[Exchange]
    abandoned: bool = False
    """Its client stopped waiting."""


class ChatCompletionsHandler:
    model = MODEL

    def __init__(
        self,
        ctx: RolloutContext,
        transcript: Transcript,
        generate: Callable[..., Awaitable[Exchange]],
        fail: Callable[[Exception], None],
        rewarded: bool,
    ) -> None:
        """A role that is not `rewarded`, such as a judge, chooses its own sampling settings."""
        self._rewarded = rewarded
        self._ctx, self._transcript, self._generate, self._fail = (
            ctx,
            transcript,
            generate,
            fail,
        )
        self._attempts: dict[bytes, list[_InFlightRequest]] = defaultdict(list)
        self._closed = False

    def refuse(self, cause: str, parameter: str | None = None) -> Answer:
        """The episode is unscored even if its agent swallows the error and returns a reward."""
        self._fail(EtudeError(f"a request was refused ({cause})"))
        return Answer.error(400, cause, "unsupported", parameter)

    def close(self) -> None:
        self._closed = True
        for attempt in (attempt for same in self._attempts.values() for attempt in same):
            if not attempt.task.cancel() and not attempt.task.cancelled():
                attempt.task.exception()  # no client may have waited for it

    async def answer(self, body: bytes, headers: Mapping[str, str]) -> Answer:
        if self._closed:
            raise asyncio.CancelledError
        try:
            request = ChatRequest.read(json.loads(body))
            settings = {} if self._rewarded else request.settings()
        except RequestRefused as error:
            return self.refuse(str(error), error.parameter)
        except (ValueError, RecursionError):
            return self.refuse("the body is not JSON")
        self._notice(request)
        attempt = self._attempt(request, settings, body, headers)
        try:
            exchange = await asyncio.shield(attempt.task)
        except asyncio.CancelledError:
            attempt.abandoned = True
            raise
        except OutOfTurns as error:
            return Answer.error(400, str(error), "max_turns")
        except ContextFull as error:
            return Answer.error(400, str(error), "context_length_exceeded", "messages")
        except Exception as error:
            return Answer.error(502, locate(error))
        if self._closed:
            raise asyncio.CancelledError
        turn = self._transcript.record(exchange)
        turn.tool_errors = sum(bool(call.error) for call in exchange.reply.calls)
        whole = openai.completion(MODEL, exchange.messages[-1], exchange.reply)
        if not request.stream:
            return Answer(200, json.dumps(whole))
        events = openai.events(whole, request.stream_usage)
        return Answer(200, "".join(events), "text/event-stream")

    def _attempt(
        self,
        request: ChatRequest,
        settings: Mapping[str, Any],
        body: bytes,
        headers: Mapping[str, str],
    ) -> _InFlightRequest:
        """The same request twice is two samples, unless the first was lost or this says retry."""
        key = headers.get("idempotency-key", "")
        same = self._attempts[hashlib.sha256(key.encode() + body).digest()]
        found = next((attempt for attempt in same if attempt.abandoned), None)
        if same and (key or headers.get("x-stainless-retry-count", "0") != "0"):
            found = found or same[-1]
        if found is None:
            asking = self._generate(
                request.messages, request.tools, request.stop, request.shown, settings
            )
            same.append(found := _InFlightRequest(asyncio.ensure_future(asking)))
        found.abandoned = False
        return found

    def _notice(self, request: ChatRequest) -> None:
        config = self._ctx.config
        ours: dict[str, Any] = {"model": MODEL, "temperature": config.temperature, "top_p": 1}
        ours |= dict.fromkeys(["max_tokens", "max_completion_tokens"], config.max_tokens)
        ours |= {"frequency_penalty": 0, "presence_penalty": 0}
        if not self._rewarded:
            ours |= {key: request.sampling.get(key) for key in openai.SETTINGS}
        if differing := [k for k, value in request.sampling.items() if value != ours.get(k)]:
            asked = ", ".join(f"{key}={request.sampling[key]!r:.60}" for key in differing)
            self._ctx.resources.notice(
                "overridden",
                f"The agent asks for {asked}. The recipe's settings are used instead.",
            )
        if request.strict:
            self._ctx.resources.notice(
                "strict", "The agent's tools are strict, but a call may not fit its schema."
            )
