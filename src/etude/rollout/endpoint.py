"""A frozen policy behind an OpenAI-compatible endpoint."""

import asyncio
import base64
import json
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from etude.core.engines import Sampling
from etude.core.errors import EtudeError, InputError, describe
from etude.core.images import MARKER
from etude.core.policy import Reply, ToolSchema
from etude.core.task import Message
from etude.rollout.formats import make_call, split_thinking

RETRIED = {408, 409, 429, 500, 502, 503, 504, 529}
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0


class EndpointError(EtudeError):
    """It leaves the episode unscored."""


class Endpoint:
    def __init__(
        self, model: str, url: str, key_name: str | None, retries: int, at_once: int, seconds: float
    ) -> None:
        self._key = os.environ.get(key_name or "", "").strip()
        if key_name and not self._key:
            raise InputError(f"The environment variable {key_name} (api_key_env) is not set.")
        self._model, self._url, self._retries = (
            model,
            f"{url.rstrip('/')}/chat/completions",
            retries,
        )
        self._places, self._seconds = asyncio.Semaphore(at_once), seconds
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        local = httpx.URL(url).host in ("127.0.0.1", "localhost", "::1")  # no proxy could reach it
        limits = httpx.Limits(max_connections=at_once)
        self._client = httpx.AsyncClient(
            headers=headers, timeout=None, limits=limits, trust_env=not local
        )

    def chat(self, tools: Sequence[ToolSchema]) -> "_Chat":
        return _Chat(self, tools)

    async def close(self) -> None:
        await self._client.aclose()

    async def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        """The first choice. A pause holds its place, so that a rate limit slows every caller."""
        body = json.dumps({"model": self._model, **request})
        async with self._places:
            for attempt in range(self._retries + 1):
                pause = FIRST_PAUSE * 2**attempt * random.uniform(0.5, 1)
                try:
                    async with asyncio.timeout(self._seconds):
                        response = await self._client.post(
                            self._url, content=body, headers={"Content-Type": "application/json"}
                        )
                    if response.is_success:
                        choice: dict[str, Any] = response.json()["choices"][0]
                        return choice | {"message": dict(choice["message"])}
                    cause = f"HTTP {response.status_code}: {self._without_key(response.text):.200}"
                    if response.status_code in (401, 403, 404):
                        raise InputError(
                            f"{self._url} refused ({cause}). Check name, base_url and the key."
                        )
                    if response.status_code not in RETRIED:
                        break
                    asked = response.headers.get("Retry-After", "")
                    pause = float(asked) if asked.replace(".", "", 1).isdecimal() else pause
                except (httpx.HTTPError, TimeoutError, ValueError, LookupError, TypeError) as error:
                    cause = self._without_key(describe(error))
                if attempt < self._retries:
                    await asyncio.sleep(min(pause, LONGEST_PAUSE))
        raise EndpointError(f"{self._url} failed after {attempt + 1} tries ({cause})")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


@dataclass(frozen=True)
class _Chat:
    endpoint: Endpoint
    tools: Sequence[ToolSchema]

    async def reply(self, messages: Sequence[Message], sampling: Sampling, seed: int) -> Reply:
        if sampling.top_k:
            raise InputError("eval.top_k cannot be sent to an OpenAI-compatible endpoint.")
        request = {
            "messages": list(map(_outgoing, messages)),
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


def _outgoing(message: Message) -> Message:
    sent: Message = {
        key: message[key] for key in ("role", "content", "tool_call_id") if key in message
    }
    if images := message.get("images"):
        first, *texts = message["content"].split(MARKER, len(images))
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for image, text in zip(images, texts, strict=True):
            kind, data = image.name.partition(".")[2], base64.b64encode(image.data()).decode()
            url = f"data:image/{kind};base64,{data}"
            parts += [
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": text},
            ]
        sent["content"] = [part for part in parts if part.get("text") != ""]
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = [
            call
            | {
                "function": call["function"]
                | {"arguments": json.dumps(call["function"]["arguments"])}
            }
            for call in calls
        ]
    return sent
