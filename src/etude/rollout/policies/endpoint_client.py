"""Chat completions from a host, through the `openai` client, which does the retries.

Hosts differ in the parameters that they take, so one that a host refuses is left out.
"""

import asyncio
import json
import logging
import random
import re
import time
from typing import Any
from urllib.parse import urlsplit

import openai

from etude.core.errors import InputError, Outage, describe
from etude.core.policy import ContextFull
from etude.system.http import is_loopback

log = logging.getLogger(__name__)

LIMITED_SECONDS = 90.0
"""A rate limit is waited out until nothing has got through for this long: many last a minute."""
LIMITED_PAUSE = 5.0
"""The pause after a rate limit has used up the client's retries."""
LONGEST_PAUSE = 120.0
"""The most that the client waits between two tries."""
HEADERS = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
SPELLINGS = {
    "max_tokens": r"max.?(output.?|completion.?)?tokens",
    "max_completion_tokens": r"max.?(output.?|completion.?)?tokens",
    "seed": r"(random.?)?seed",
    "stop": r"stop(.?sequences?)?",
    "temperature": r"temperature",
    "top_p": r"top.?p",
    "thinking_token_budget": r"thinking.?token.?budget",
}
"""The parameters that a request can do without, and what hosts call them in errors."""
TOO_LONG = re.compile(
    r"context.(length|window|size|limit)|(prompt|input)( is)? too long|reduce the length"
    r"|maximum (model|prompt) length|input (token count|tokens|length).{0,40}(exceed|should be)"
    r"|exceed.{0,20}model.{0,10}token limit|inputs. tokens \+",
    re.I,
)
BAD_ACCOUNT = re.compile(
    r"(invalid|incorrect|valid|missing|expired).{0,8}api.?key|api.?key.{0,8}(invalid|not valid"
    r"|expired)|insufficient_quota|credit balance|model_not_found|invalid.model\b",
    re.I,
)
BROKEN_OFF = ("error", "abort", "insufficient_system_resource")
"""The finish reasons of a reply that the host failed to complete."""


class EndpointError(Outage):
    """The host gave no usable reply, so the episode is unscored."""


class EndpointClient:
    """The requests to one host, which share its rate limit and what it has refused."""

    def __init__(
        self, model: str, url: str, key: str, retries: int, at_once: int, seconds: float
    ) -> None:
        self._model, self._key = model, key
        self._url = url.rstrip("/").removesuffix("/chat/completions")
        self._slots = asyncio.Semaphore(at_once)
        # The client's timeout is for each read, and some hosts send spaces while they queue.
        self._deadline = (retries + 1) * (seconds + LONGEST_PAUSE)
        self._answered_at: float | None = None
        self._quiet_until = 0.0
        self._in_flight = 0
        self._refused: set[tuple[str, str]] = set()
        http = openai.DefaultAsyncHttpxClient(
            trust_env=not is_loopback(urlsplit(url).hostname or ""),  # no proxy could reach it
            follow_redirects=False,  # the key would follow too
            event_hooks={"request": [self._before_request], "response": [_mark_failure]},
        )
        self._client = openai.AsyncOpenAI(
            base_url=self._url,
            api_key="unused",
            max_retries=retries,
            timeout=seconds,
            http_client=http,
            on_retry=self._share_pause,
        )

    async def close(self) -> None:
        await self._client.close()

    async def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        """The first choice of the host's completion."""
        async with self._slots:
            # An error may name a parameter in passing, so a refusal is only kept after a success.
            refused: set[tuple[str, str]] = set()
            while True:
                sent = _without(request, self._refused | refused)
                try:
                    completion = await self._post(sent)
                    break
                except (openai.APIError, TimeoutError) as error:
                    if isinstance(error, openai.PermissionDeniedError):
                        await self._first_answer()
                    failure = self._explain(error)
                    name = _named_in(error, sent) if isinstance(failure, EndpointError) else None
                    if name is None:
                        raise failure from None
                    refused.add(_setting(name, sent.get(name)))
        for name in {name for name, _ in refused} - {name for name, _ in self._refused}:
            if name not in ("max_tokens", "stop"):  # these two keep their meaning
                log.warning("%s takes no %s as given, so it is left out.", self._model, name)
        self._refused |= refused
        choice: dict[str, Any] = completion["choices"][0]
        if not sent.keys() & {"max_tokens", "max_completion_tokens"}:
            used = (completion.get("usage") or {}).get("completion_tokens") or 0
            if used > request["max_tokens"] and choice.get("finish_reason") == "stop":
                choice["finish_reason"] = "length"
        return choice

    async def _post(self, request: dict[str, Any]) -> dict[str, Any]:
        body = json.dumps({"model": self._model, **request}).encode()
        began = time.monotonic()
        while True:
            self._in_flight += 1
            try:
                async with asyncio.timeout(self._deadline):
                    answer = await self._client.post("/chat/completions", cast_to=str, content=body)
            except openai.RateLimitError as error:
                waited = time.monotonic() - max(began, self._answered_at or began)
                if waited >= LIMITED_SECONDS or BAD_ACCOUNT.search(error.response.text):
                    raise
                self._pause(LIMITED_PAUSE)
            else:
                self._answered_at = time.monotonic()
                return dict(json.loads(answer))
            finally:
                self._in_flight -= 1

    async def _first_answer(self) -> None:
        """A refusal comes sooner than a reply, which may yet show that the key is good."""
        while self._answered_at is None and self._in_flight:
            await asyncio.sleep(0.05)

    async def _before_request(self, request: Any) -> None:
        # The client adds keys, ids and headers from OPENAI_* variables, meant for another host.
        for name in set(request.headers) - HEADERS:
            del request.headers[name]
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"
        while (quiet := self._quiet_until - time.monotonic()) > 0:
            await asyncio.sleep(quiet * random.uniform(1, 1.2))  # or all would wake at once

    async def _share_pause(self, retry: openai.RetryEvent) -> None:
        if retry.status_code == 429:
            self._pause(retry.planned_delay)

    def _pause(self, seconds: float) -> None:
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)

    def _explain(self, error: Exception) -> Exception:
        """Whether a failure stops the run, truncates the episode or leaves it unscored."""
        if not isinstance(error, openai.APIStatusError):
            cause = self._shown(describe(error.__cause__ or error))
            if cause.startswith("Connect") and self._answered_at is None:
                return InputError(
                    f"{self._url} cannot be reached ({cause}). Start it, or check base_url."
                )
            return EndpointError(f"{self._url} failed ({cause})")
        status, body = error.status_code, error.response.text
        cause = f"HTTP {status}: {self._shown(body)}"
        # Once others have been answered, a 403 is about this request's content.
        stops = status in (401, 402, 404) or (status == 403 and self._answered_at is None)
        if stops or error.response.is_redirect or BAD_ACCOUNT.search(body):
            return InputError(
                f"{self._url} refused ({cause}). Check name, base_url, the key and its credit."
            )
        if status != 429 and TOO_LONG.search(body):
            return ContextFull(f"the prompt is too long for {self._model} ({cause})")
        return EndpointError(f"{self._url} failed ({cause})")

    def _shown(self, text: str) -> str:
        hidden = text.replace(self._key, "[key]") if self._key else text
        return " ".join(hidden.split())[:400]


async def _mark_failure(response: Any) -> None:
    """Give a status that the client retries to a failure which a gateway reports as a 200."""
    if response.is_success:
        try:
            choice = json.loads(await response.aread())["choices"][0]
            whole = isinstance(choice["message"], dict)
        except (ValueError, LookupError, TypeError):
            whole = False
        if not whole or choice.get("finish_reason") in BROKEN_OFF:
            response.status_code = 502


def _setting(name: str, value: Any) -> tuple[str, str]:
    """What a refusal is kept under. A host may refuse one value and take another."""
    return name, "" if name == "seed" or name not in SPELLINGS else repr(value)


def _without(request: dict[str, Any], refused: set[tuple[str, str]]) -> dict[str, Any]:
    sent = dict(request)
    if _setting("max_tokens", sent["max_tokens"]) in refused:
        sent["max_completion_tokens"] = sent.pop("max_tokens")
    sent["messages"] = [
        {key: value for key, value in message.items() if _setting(key, value) not in refused}
        for message in sent["messages"]
    ]
    return {key: value for key, value in sent.items() if _setting(key, value) not in refused}


def _named_in(error: Exception, sent: dict[str, Any]) -> str | None:
    """The optional parameter, or the extra field of a reply sent back, that an error is about."""
    if not isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError):
        return None
    patterns = {name: SPELLINGS[name] for name in sent if name in SPELLINGS}
    for message in sent["messages"]:
        for name in message.keys() - {"role", "content", "tool_calls", "tool_call_id"}:
            patterns[name] = re.escape(name)
    if error.param in patterns:
        return error.param
    # Some errors quote the whole request, so a name that stands as a key there is the last guess.
    for ending in (r"""(?!\\?["']\s*:)""", ""):
        by_position = {
            found.start(): name
            for name, pattern in patterns.items()
            if (found := re.search(rf"\b{pattern}\b{ending}", error.response.text, re.I))
        }
        if by_position:
            return by_position[min(by_position)]
    return None
