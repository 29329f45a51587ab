"""A frozen policy behind an OpenAI-compatible endpoint."""

import asyncio
import json
import logging
import random
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from etude.core.engines import Sampling
from etude.core.errors import EtudeError, InputError, describe
from etude.core.network import is_loopback, secret
from etude.core.policy import ContextFull, Reply, ToolSchema
from etude.core.task import Message
from etude.rollout.formats import make_call, split_thinking
from etude.rollout.openai_format import outgoing

log = logging.getLogger(__name__)

RETRIED = {408, 409, 429, 500, *range(502, 600)}
LIMITED_SECONDS = 90.0
"""A rate limit costs no try until nothing has got through for this long: many last a minute."""
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0
TOO_LONG = re.compile(r"context.(length|window|size)|prompt is too long|maximum model length", re.I)
UNKNOWN = re.compile(
    r"unsupported|not supported|not support|unknown|unrecogni|extra|unexpected", re.I
)


class EndpointError(EtudeError):
    """It leaves the episode unscored."""


class _Failed(Exception):
    def __init__(self, cause: str, status: int = 0, pause: float | None = None) -> None:
        super().__init__(cause)
        self.status, self.pause = status, pause


class Endpoint:
    def __init__(
        self, model: str, url: str, key_name: str | None, retries: int, at_once: int, seconds: float
    ) -> None:
        self._key = secret(key_name, "api_key_env")
        self._model, self._retries, self._seconds = model, retries, seconds
        self._url = f"{url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._places, self._jitter = asyncio.Semaphore(at_once), random.Random()
        self._answered = self._quiet_until = 0.0  # times; the first is 0 before any answer
        self._renamed: dict[str, str | None] = {}
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=at_once),
            trust_env=not is_loopback(httpx.URL(url).host),  # no proxy could reach it
        )

    def chat(self, tools: Sequence[ToolSchema]) -> "_Chat":
        return _Chat(self, tools)

    async def close(self) -> None:
        await self._client.aclose()

    async def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        """The first choice."""
        async with self._places:
            tries, failures, began = 0, 0, time.monotonic()
            while True:
                sent = {self._renamed.get(key, key): value for key, value in request.items()}
                try:
                    return await self._post({key: value for key, value in sent.items() if key})
                except _Failed as error:
                    if error.status in (400, 422) and self._adapts(str(error), sent):
                        continue
                    barren = time.monotonic() - max(began, self._answered)
                    tries += error.status != 429 or barren > LIMITED_SECONDS
                    failures += 1
                    await self._recover(error, tries, failures)

    async def _post(self, request: dict[str, Any]) -> dict[str, Any]:
        while (quiet := self._quiet_until - time.monotonic()) > 0:
            await asyncio.sleep(quiet * self._jitter.uniform(1, 1.2))
        body, kind = (
            json.dumps({"model": self._model, **request}),
            {"Content-Type": "application/json"},
        )
        try:
            async with asyncio.timeout(self._seconds):
                response = await self._client.post(self._url, content=body, headers=kind)
            if response.is_success:
                choice: dict[str, Any] = response.json()["choices"][0]
                choice["message"] = dict(choice["message"])
                self._answered = time.monotonic()
                return choice
        except httpx.ConnectError as error:
            raise _Failed(describe(error), status=-1) from error
        except (httpx.HTTPError, TimeoutError, ValueError, LookupError, TypeError) as error:
            raise _Failed(self._without_key(describe(error))) from error
        said = " ".join(self._without_key(response.text).split())
        raise _Failed(
            f"HTTP {response.status_code}: {said:.400}", response.status_code, _pause(response)
        )

    def _adapts(self, cause: str, sent: dict[Any, Any]) -> bool:
        """Hosts differ in the parameters that they take."""
        if "max_completion_tokens" in cause and "max_tokens" in sent and UNKNOWN.search(cause):
            self._renamed["max_tokens"] = "max_completion_tokens"
            return True
        for key in ("seed", "temperature") if UNKNOWN.search(cause) else ():
            if key in sent and re.search(rf"\b{key}\b", cause):
                if key not in self._renamed:
                    log.warning("%s takes no %s, so its own default is used.", self._model, key)
                self._renamed[key] = None
                return True
        return False

    async def _recover(self, error: _Failed, tries: int, failures: int) -> None:
        """Pause before the next try, or raise."""
        # Once others have been answered, a 403 is about this request's content.
        refusals = (401, 402, 404) if self._answered else (401, 402, 403, 404)
        if error.status in refusals or "insufficient_quota" in str(error):
            raise InputError(
                f"{self._url} refused ({error}). Check name, base_url, the key and its credit."
            )
        if error.status in (400, 413) and TOO_LONG.search(str(error)):
            raise ContextFull(f"the prompt is too long for {self._model} ({error})")
        if tries > self._retries and error.status < 0 and not self._answered:
            raise InputError(
                f"{self._url} cannot be reached ({error}). Start it, or check base_url."
            )
        if tries > self._retries or (error.status > 0 and error.status not in RETRIED):
            raise EndpointError(f"{self._url} failed after {tries} tries ({error})")
        backoff = (
            FIRST_PAUSE
            * 2 ** (min(failures - 1, 4) if error.status == 429 else tries - 1)
            * self._jitter.uniform(0.5, 1)
        )
        pause = min(backoff if error.pause is None else error.pause, LONGEST_PAUSE)
        if error.status == 429:  # it holds for every request
            self._quiet_until = max(self._quiet_until, time.monotonic() + pause)
        await asyncio.sleep(pause)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _pause(response: httpx.Response) -> float | None:
    """The seconds that the server asks for."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        if (asked := response.headers.get(name, "")).replace(".", "", 1).isdecimal():
            return float(asked) * unit
    with suppress(ValueError):
        return max(parsedate_to_datetime(asked).timestamp() - time.time(), 0.0)
    return None


@dataclass(frozen=True)
class _Chat:
    endpoint: Endpoint
    tools: Sequence[ToolSchema]

    async def reply(self, messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        if sampling.top_k:
            raise InputError("eval.top_k cannot be sent to an OpenAI-compatible endpoint.")
        request = {
            "messages": list(map(outgoing, messages)),
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "seed": seed % 2**31,
        }
        optional = {"tools": self.tools, "stop": sampling.stop, "top_p": sampling.top_p % 1}
        choice = await self.endpoint.complete(request | {k: v for k, v in optional.items() if v})
        message = choice["message"]
        thought, text = split_thinking(raw := message.get("content") or "")
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = [make_call(f.get("name"), f.get("arguments") or {}) for f in functions]
        thought = thought or message.get("reasoning_content") or message.get("reasoning") or ""
        return Reply(text, thought, calls, raw, cut=choice.get("finish_reason") == "length")
