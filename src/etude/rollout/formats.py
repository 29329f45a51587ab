"""Reading a reply: its thinking, its text and its tool calls, in each family's own format.

A reader never raises. A call that it cannot read carries an error, which the model is shown.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from etude.core.errors import InputError
from etude.core.policy import ToolCall, ToolSchema
from etude.data import limits

Reader = Callable[[str, Sequence[ToolSchema]], tuple[str, list[ToolCall]]]
"""From a reply without its thinking to its text and its calls."""

TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.S)
CHANNEL = re.compile(r"(.*?)<\|message\|>(.*?)(?:<\|end\|>|<\|call\|>|<\|return\|>|\Z)", re.S)
THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
)
UNKNOWN = "unknown"


@dataclass(frozen=True)
class Format:
    name: str
    read: Reader
    stops: tuple[str, ...] = ()
    """Tokens that end a reply with a call, besides the template's usual one."""


def split_thinking(reply: str, prompt: str = "") -> tuple[str, str]:
    """The thinking, and the rest. The prompt may have opened the thought."""
    if "<|channel|>" in reply.partition("<|message|>")[0]:
        return _split_channels(reply)
    for opening, closing in THINKING_TAGS:
        if reply.lstrip().startswith(opening) or prompt.rstrip().endswith(opening):
            thinking, _, rest = reply.lstrip().removeprefix(opening).partition(closing)
            return thinking.strip(), rest.lstrip()
    return "", reply


def open_thought(prompt: str) -> str | None:
    """The tag that closes the thought that a prompt ends by opening."""
    return next((end for start, end in THINKING_TAGS if prompt.rstrip().endswith(start)), None)


def _split_channels(reply: str) -> tuple[str, str]:
    """gpt-oss writes a row of messages, each with a header that names its channel."""
    thoughts: list[str] = []
    rest: list[str] = []
    for message in CHANNEL.finditer(reply if "<|message|>" in reply else ""):
        header, body = message.groups()
        if " to=" in header:
            rest.append(message[0])
            break
        (thoughts if "analysis" in header else rest).append(body)
    return "\n".join(thoughts), "\n".join(rest)


def _json(text: str) -> Any:
    try:
        value = json.loads(text, strict=False)
        limits.check_row(value, "it")
    except (ValueError, RecursionError, InputError) as error:
        raise ValueError(f"the call is not valid JSON ({error})") from None
    return value


def make_call(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not name.strip():
        return ToolCall(UNKNOWN, error='a call is a JSON object with "name" and "arguments"')
    try:
        arguments = _json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        return ToolCall(name, error=str(error))
    if not isinstance(arguments, dict):
        return ToolCall(name, error="the arguments must be a JSON object")
    return ToolCall(name.strip(), arguments)


def _from_object(value: Any) -> ToolCall:
    fields = value if isinstance(value, dict) else {}
    return make_call(fields.get("name"), fields.get("arguments", fields.get("parameters", {})))


def _from_json(text: str) -> ToolCall:
    try:
        return _from_object(_json(text))
    except ValueError as error:
        return ToolCall(UNKNOWN, error=str(error))


def _tagged(read_call: Callable[[str, Sequence[ToolSchema]], ToolCall]) -> Reader:
    def read(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
        calls = [read_call(body, tools) for body in TAGGED.findall(reply)]
        return (TAGGED.sub("", reply).strip() if calls else reply), calls

    return read


def _xml(name_pattern: str, opening: str, argument_pattern: str) -> Reader:
    """Values are bare text, so only the tool's schema tells the string 007 from a number."""

    def read_call(body: str, tools: Sequence[ToolSchema]) -> ToolCall:
        name = re.match(name_pattern, body)
        pairs = re.findall(argument_pattern, body, re.S)
        if not name or len(pairs) != body.count(opening):
            return ToolCall(name[1] if name else UNKNOWN, error="the call's tags are not complete")
        known = (tool["function"] for tool in tools if tool["function"]["name"] == name[1])
        schemas: dict[str, Any] = next(
            (function.get("parameters", {}).get("properties", {}) for function in known), {}
        )
        return ToolCall(name[1], {key: _typed(text, schemas.get(key, {})) for key, text in pairs})

    return _tagged(read_call)


def _typed(text: str, schema: dict[str, Any]) -> Any:
    types = (option.get("type") for option in schema.get("anyOf", [schema]))
    kinds = [kind for own in types for kind in (own if isinstance(own, list) else [own])]
    if "null" in kinds and text in ("null", "None"):
        return None
    try:
        return text if "string" in kinds else _json(text)
    except ValueError:
        return text


def _read_llama(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    body = reply.strip().removeprefix("<|python_tag|>")
    if body != reply.strip() or re.match(
        r'\{\s*"(name"\s*:.*"parameters|type"\s*:\s*"function)"', body, re.S
    ):
        return "", [_from_json(body)]
    return reply, []


def _read_harmony(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    header, found, body = reply.partition("<|message|>")
    if not found or not (target := re.search(r" to=(?:functions\.)?([^\s<]+)", header)):
        return reply, []
    text = re.split(r"<\||\sto=", header, maxsplit=1)[0].strip()
    return text, [make_call(target[1], body.removesuffix("<|end|>"))]


def _read_mistral(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    text, *parts = reply.split("[TOOL_CALLS]")
    calls = []
    for part in parts:
        name, found, arguments = part.partition("[ARGS]")
        if found:
            calls.append(make_call(name.partition("[CALL_ID]")[0], arguments))
            continue
        try:
            listed = _json(part)
            calls += map(_from_object, listed if isinstance(listed, list) and listed else [listed])
        except ValueError as error:
            calls.append(ToolCall(UNKNOWN, error=str(error)))
    return text, calls


HERMES = Format("hermes", _tagged(lambda body, _: _from_json(body)))
"""Qwen's format, and the one that is prompted where a template has none."""

NATIVE = (
    HERMES,
    Format(
        "glm",
        _xml(
            r"\s*([^\s<{]+)",
            "<arg_key>",
            r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>",
        ),
        ("<|observation|>",),
    ),
    Format(
        "qwen-xml",
        _xml(
            r"\s*<function=([^>\s]+)>",
            "<parameter=",
            r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>",
        ),
    ),
    Format("llama", _read_llama, ("<|eom_id|>",)),
    Format("harmony", _read_harmony, ("<|call|>",)),
    Format("mistral", _read_mistral),
)


def declared_by(tokenizer: Any) -> list[Format]:
    """The format that a tokenizer describes in its own `response_template`, if it has one."""

    def read(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
        try:
            message = tokenizer.parse_response(reply, prefix="", tools=list(tools))
        except Exception as error:  # its parsers raise whatever their libraries do
            return reply, [ToolCall(UNKNOWN, error=f"the call could not be read ({error})")]
        calls = [_from_object(call.get("function")) for call in message.get("tool_calls") or ()]
        return (message.get("content") or "") if calls else reply, calls

    return [Format("declared", read)] if getattr(tokenizer, "response_template", None) else []
