"""A frozen policy behind an OpenAI-compatible endpoint."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from etude.chat.openai import JSON_OBJECT
from etude.chat.openai_writer import encode_message
from etude.chat.thinking import split_thinking
from etude.chat.tool_parsers import make_call
from etude.core.engines import SamplingParams
from etude.core.errors import EtudeError, InputError
from etude.core.formats import FormatFailed, OutputFormat
from etude.core.policy import Reply, ToolSchema
from etude.core.task import Message
from etude.sampler.format_check import fits
from etude.system.http import secret

if TYPE_CHECKING:
    from etude.rollout.policies.endpoint_client import EndpointClient

CUT = ("length", "model_length", "max_tokens", "model_context_window_exceeded")
"""The finish reasons of a reply that reached a limit."""
WITHHELD = re.compile(r"filter|refusal|safety|recitation|sensitive|prohibited|blocklist", re.I)
"""Matches the finish reasons of a reply that the host withheld, in whole or in part."""


class Endpoint:
    """A hosted model as a policy. Use it on one event loop, and close it."""

    def __init__(
        self, model: str, url: str, key_name: str | None, retries: int, at_once: int, seconds: float
    ) -> None:
        # The openai package is slow to import.
        from etude.rollout.policies.endpoint_client import EndpointClient

        key = secret(key_name, "api_key_env")
        self._client = EndpointClient(model, url, key, retries, at_once, seconds)

    def chat(self, tools: Sequence[ToolSchema]) -> "_EndpointSession":
        return _EndpointSession(self._client, tools)

    async def close(self) -> None:
        await self._client.close()


class _EndpointTurn(NamedTuple):
    """A reply as the conversation holds it, and as the host wrote it."""

    in_conversation: Message
    from_host: Message


@dataclass
class _EndpointSession:
    """One conversation with a hosted model."""

    client: "EndpointClient"
    tools: Sequence[ToolSchema]
    turns: tuple[_EndpointTurn, ...] = ()

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        choice = await self.client.complete(self._request(messages, sampling, seed))
        message, finish = choice["message"], str(choice.get("finish_reason"))
        written = _parts(message.get("content"), "text")
        if refusal := message.get("refusal") or _parts(message.get("content"), "refusal"):
            raise EtudeError(f"the hosted model refused to reply ({refusal!s:.200})")
        if WITHHELD.search(finish):
            raise EtudeError(f"the host withheld the reply (finish_reason {finish:.60})")

        raw = written + _swallowed_stop(written, choice, sampling.stop)
        cut = finish in CUT
        if ends := [raw.index(stop) + len(stop) for stop in sampling.stop if stop in raw]:
            raw = raw[: min(ends)]
            cut = False
        if len(raw) < len(written):  # the calls came after the stop string
            message = {key: value for key, value in message.items() if key != "tool_calls"}
        if raw != written:
            message = message | {"content": raw}

        thought, text = split_thinking(raw)
        functions = [call.get("function") or {} for call in message.get("tool_calls") or ()]
        calls = [make_call(f.get("name"), f.get("arguments") or {}) for f in functions]
        reply = Reply(text, thought or _reasoning(choice["message"]), calls, raw, cut=cut)
        if sampling.format and not (cut or calls or _obeys(sampling.format, text)):
            raise FormatFailed(
                f"the host did not hold its reply to the {sampling.format.kind} ({text!r:.200})"
            )
        self.turns = (*self.turns, _EndpointTurn(reply.message(0), message))
        return reply

    def _request(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> dict[str, Any]:
        if messages[-1].get("prefix"):
            raise InputError(
                "The conversation ends with the start of the assistant's reply, which an "
                "OpenAI-compatible endpoint cannot be asked to continue."
            )
        request: dict[str, Any] = {
            "messages": self._history(messages),
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "seed": seed % 2**31,
        }
        if self.tools:
            request["tools"] = self.tools
        if sampling.stop:
            request["stop"] = sampling.stop
        if sampling.top_p < 1:
            request["top_p"] = sampling.top_p
        if sampling.format:
            request |= _format_fields(sampling.format)
        if sampling.thinking_budget is not None and sampling.thinking_budget < sampling.max_tokens:
            request["thinking_token_budget"] = sampling.thinking_budget
        return request

    def _history(self, messages: Sequence[Message]) -> list[Message]:
        """The messages to send. The host's replies go back as they came, as it may check them."""
        history = []
        unused = list(self.turns)
        host_ids: dict[str, str] = {}
        for message in messages:
            sent = encode_message(message)
            if turn := next(
                (turn for turn in unused if _same(turn.in_conversation, message)), None
            ):
                unused.remove(turn)
                ids = [call.get("id") for call in message.get("tool_calls", ())]
                sent = {"role": "assistant", **turn.from_host}
                if ids:
                    pairs = list(zip(ids, sent["tool_calls"], strict=True))
                    sent["tool_calls"] = [call | {"id": call.get("id") or id} for id, call in pairs]
                    host_ids |= {id: call.get("id") or id for id, call in pairs}
            elif "reasoning_content" in message:
                sent["reasoning_content"] = message["reasoning_content"]
            elif sent.get("tool_call_id") in host_ids:
                sent["tool_call_id"] = host_ids[sent["tool_call_id"]]
            history.append(sent)
        return history


def _format_fields(output_format: OutputFormat) -> dict[str, Any]:
    """A schema as OpenAI takes it, and the other formats as vLLM does."""
    kind, text = output_format.kind, output_format.text
    if kind != "json_schema":
        return {"structured_outputs": {kind: text if kind == "regex" else json.loads(text)}}
    if (schema := json.loads(text)) == JSON_OBJECT:
        return {"response_format": {"type": "json_object"}}
    return {"response_format": {"type": kind, kind: {"name": "answer", "schema": schema}}}


def _obeys(output_format: OutputFormat, text: str) -> bool:
    """A host may ignore what it does not know. JSON is only parsed, since each has its layout."""
    if output_format.kind != "json_schema":
        return fits(output_format, text) or fits(output_format, text.strip())
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _same(first: Message, second: Message) -> bool:
    def gist(message: Message) -> tuple[Any, ...]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message["role"], message["content"], calls

    return gist(first) == gist(second)


def _parts(content: Any, kind: str) -> str:
    """The text of a content's parts of one type. A plain string is one part of type `text`."""
    if not isinstance(content, list):
        return str(content or "") if kind == "text" else ""
    found = [part.get(kind) for part in content if part.get("type") == kind]
    return "".join(_parts(inner, "text") for inner in found)


def _reasoning(message: Message) -> str:
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return reasoning if isinstance(reasoning, str) else _parts(message.get("content"), "thinking")


def _swallowed_stop(text: str, choice: dict[str, Any], stops: Sequence[str]) -> str:
    """The stop string that a host has left out, with which a local model's reply would end.

    vLLM and SGLang say which it was. With other hosts, a tag that was left open does.
    """
    if choice.get("finish_reason") != "stop" or any(stop in text for stop in stops):
        return ""
    for stop in stops:
        if stop in (choice.get("stop_reason"), choice.get("matched_stop")):
            return stop
    opened = {text.rfind(stop.replace("</", "<")): stop for stop in stops if stop.startswith("</")}
    opened.pop(-1, None)
    return opened[max(opened)] if opened else ""
