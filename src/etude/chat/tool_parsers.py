"""Tool parsers: reading the calls in a reply, in each family's own format.

A parser never raises. A call that it cannot read carries an error, which the model is shown. A
value may hold the tags that end it, so a call ends where its syntax does, not at the first tag.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from etude.chat import tool_arguments
from etude.chat.thinking import INKLING_CALL, split_thinking
from etude.core.policy import Reply, ToolCall, ToolSchema

Parser = Callable[[str, Sequence[ToolSchema]], tuple[str, list[ToolCall]]]
"""From a reply without its thinking to its text and its calls."""
BlockParser = Callable[[str, int, Sequence[ToolSchema]], tuple[list[ToolCall], int]]
"""From a reply and the position after an opening tag to the calls there, and where they end."""
ThinkingParser = Callable[[str], tuple[str, str]]
"""From a reply to its thinking and the rest."""

UNKNOWN = "unknown"


@dataclass(frozen=True)
class ToolParser:
    """One family's format for tool calls."""

    name: str
    read: Parser
    stops: tuple[str, ...] = ()
    """Tokens that end a reply with a call, besides the template's usual one."""

    @property
    def openings(self) -> tuple[str, ...]:
        """What a reply that is only a call begins with. Empty where no tag marks one."""
        if isinstance(self.read, _Blocks) and not self.read.wrapper:
            return (self.read.opening,)
        return ("<|channel|>commentary to=", " to=") if self.read is _read_harmony else ()


def parse_reply(
    raw: str,
    tools: Sequence[ToolSchema],
    parser: ToolParser | None = None,
    thinking_parser: ThinkingParser | None = None,
    inlines_thinking: bool = False,
) -> Reply:
    """A reply's text, split into its thinking, its calls and the rest."""
    thinking, rest = (thinking_parser or split_thinking)(raw)
    text, calls = (parser or HERMES).read(rest, tools) if tools else (rest, [])
    inline = inlines_thinking and raw.endswith(rest)
    return Reply(
        text,
        thinking,
        calls,
        raw,
        inline_thought=raw.removesuffix(rest) if inline else "",
        unparsed=rest if any(call.error for call in calls) else None,
    )


def make_call(name: Any, arguments: Any) -> ToolCall:
    """A call from a name, and arguments as a dict or as JSON. A fault becomes its `error`."""
    if not isinstance(name, str) or not name.strip():
        return ToolCall(UNKNOWN, error='a call is a JSON object with "name" and "arguments"')
    try:
        arguments = tool_arguments.read_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        return ToolCall(name, error=str(error))
    if not isinstance(arguments, dict):
        return ToolCall(name, error="the arguments must be a JSON object")
    return ToolCall(name.strip(), arguments)


def _from_object(value: Any) -> ToolCall:
    fields = value if isinstance(value, dict) else {}
    found = (fields[key] for key in ("arguments", "parameters", "args") if key in fields)
    return make_call(fields.get("name"), next(found, {}))


@dataclass(frozen=True)
class _Blocks:
    """A `Parser` of calls that each stand between two tags."""

    opening: str
    closing: str
    read_block: BlockParser
    wrapper: str = ""
    """A pattern for any further markup around them all."""

    def __call__(self, reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
        opening, closing = self.opening, self.closing
        end_of_block = re.compile(rf"\s*(?:{re.escape(closing)}|\Z)" if closing else "")
        text = ""
        calls = []
        position = 0
        while (start := reply.find(opening, position)) >= 0:
            text += reply[position:start]
            position = start + len(opening)
            try:
                found, end = self.read_block(reply, position, tools)
                closed = end_of_block.match(reply, end)
                if not closed:
                    raise ValueError(f"the call is not followed by {closing}")
                calls += found
                position = closed.end()
            except ValueError as error:
                calls.append(ToolCall(UNKNOWN, error=str(error)))
                end = reply.find(closing, position) if closing else -1
                position = len(reply) if end < 0 else end + len(closing)
        if not calls:
            return reply, []
        return re.sub(self.wrapper, "", text + reply[position:]).strip(), calls


def _json_block(reply: str, start: int, tools: Sequence[ToolSchema]) -> tuple[list[ToolCall], int]:
    value, end = tool_arguments.read_json_at(reply, start)
    return [_from_object(value)], end


@dataclass(frozen=True)
class _Xml:
    """A format in which a call's name is followed by each argument between tags of its own."""

    opening: str
    closing: str
    name: str
    """A pattern for what follows `opening`, with the tool's name as its group."""
    argument: str
    """A pattern for what comes before a value, with the group `key`."""
    argument_end: str
    end: str = ""
    """A pattern for what stands between the last argument and `closing`."""
    padded: bool = False
    """A value is on lines of its own."""

    def parser(self, wrapper: str = "") -> Parser:
        return _Blocks(self.opening, self.closing, self._read, wrapper)

    def _read(
        self, reply: str, start: int, tools: Sequence[ToolSchema]
    ) -> tuple[list[ToolCall], int]:
        name = re.compile(self.name).match(reply, start)
        if not name:
            raise ValueError("the call names no tool")
        known = (tool["function"] for tool in tools if tool["function"]["name"] == name[1])
        schema = next((function.get("parameters") or {} for function in known), {})
        values: dict[str, Any] = {}
        position = name.end()
        while argument := re.compile(rf"\s*{self.argument}").match(reply, position):
            key, end = argument["key"], self._value_end(reply, argument.end(), schema)
            if key in values:
                raise ValueError(f"the argument {key} is given twice")
            text = reply[argument.end() : end]
            if self.padded:
                text = text.removeprefix("\n").removesuffix("\n")
            value_schema = tool_arguments.property_of(schema, key, schema)
            if argument.groupdict().get("string") == "true" and not value_schema["anyOf"]:
                value_schema = {"type": "string"}
            values[key] = tool_arguments.from_bare_text(text, value_schema, schema)
            position = end + len(self.argument_end)
        last = re.compile(self.end).match(reply, position)
        if not last:
            raise ValueError("the call's tags are not complete")
        return [ToolCall(name[1], values)], last.end()

    def _value_end(self, reply: str, start: int, schema: tool_arguments.Schema) -> int:
        """The first closing tag that has the rest of a call after it, and no open tag before it."""
        tags = re.compile(rf"{self.argument}|{re.escape(self.argument_end)}")
        unclosed: list[str] = []
        fallback = None
        for tag in tags.finditer(reply, start):
            if tag["key"]:
                unclosed.append(tag["key"])
                continue
            if self._goes_on(reply, tag.end()):
                if not unclosed:
                    return tag.start()
                # A tag of the tool's own that is left open is a mistake. Any other is mere text.
                if fallback is None and not set(unclosed) & set(schema.get("properties") or ()):
                    fallback = tag.start()
            del unclosed[-1:]
        if fallback is None:
            raise ValueError("the call's tags are not complete")
        return fallback

    def _goes_on(self, reply: str, position: int) -> bool:
        """Whether another argument begins here, or the call ends with no stray tag after it."""
        if re.compile(rf"\s*{self.argument}").match(reply, position):
            return True
        ending = re.compile(rf"{self.end}\s*(?:{re.escape(self.closing)}|\Z)").match(
            reply, position
        )
        if not ending:
            return False
        return self.argument_end not in reply[ending.end() :].partition(self.opening)[0]


def _python_block(
    reply: str, start: int, tools: Sequence[ToolSchema]
) -> tuple[list[ToolCall], int]:
    """Read `f(a=1), g(b=2)`, on one line or several, perhaps in square brackets."""
    calls: list[ToolCall] = []
    position = start
    while name := re.compile(r"[\s,\[]*([\w.-]+)\(").match(reply, position):
        position = _bracket_end(reply, name.end(), tool_arguments.PYTHON_STRING, "()")
        inside = reply[name.end() : position - 1]
        calls.append(make_call(name[1], tool_arguments.read_python(f"{{{inside}}}")))
    if not calls:
        raise ValueError("a call is written as NAME(KEY=VALUE, ...)")
    return calls, len(reply) - len(reply[position:].lstrip().removeprefix("]"))


def _gemma_block(reply: str, start: int, tools: Sequence[ToolSchema]) -> tuple[list[ToolCall], int]:
    name = re.compile(r"\s*call:([^\s{]+)\{").match(reply, start)
    if not name:
        raise ValueError("a call is written as call:NAME{KEY:VALUE,...}")
    end = _bracket_end(reply, name.end(), tool_arguments.GEMMA_STRING, "{}")
    return [make_call(name[1], tool_arguments.read_gemma(reply[name.end() - 1 : end]))], end


def _bracket_end(reply: str, start: int, string: str, brackets: str) -> int:
    """The end of the bracket that closes one opened before `start`, passing over strings."""
    depth = 1
    for token in re.compile(rf"{string}|[{brackets}]", re.S).finditer(reply, start):
        if token[0] == brackets[0]:
            depth += 1
        elif token[0] == brackets[1]:
            depth -= 1
        if depth == 0:
            return token.end()
    raise ValueError(f"the call has no closing {brackets[1]}")


def _mistral_block(
    reply: str, start: int, tools: Sequence[ToolSchema]
) -> tuple[list[ToolCall], int]:
    named = re.compile(r"([^\[{]+)(?:\[CALL_ID\]\w*)?\[ARGS\]").match(reply, start)
    value, end = tool_arguments.read_json_at(reply, named.end() if named else start)
    if named:
        return [make_call(named[1], value)], end
    return list(map(_from_object, value if isinstance(value, list) and value else [value])), end


def _read_llama(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    body = reply.strip().removeprefix("<|python_tag|>")
    looks_like_call = r'\{\s*"(name"\s*:.*"parameters|type"\s*:\s*"function)"'
    if body == reply.strip() and not re.match(looks_like_call, body, re.S):
        return reply, []
    try:
        return "", [_from_object(tool_arguments.read_json(body))]
    except ValueError as error:
        return "", [ToolCall(UNKNOWN, error=str(error))]


def _read_harmony(reply: str, tools: Sequence[ToolSchema]) -> tuple[str, list[ToolCall]]:
    header, found, body = reply.partition("<|message|>")
    target = re.search(r" to=(?:functions\.)?([^\s<]+)", header)
    if not found or not target:
        return reply, []
    text = re.split(r"<\||\sto=", header, maxsplit=1)[0].strip()
    return text, [make_call(target[1], body.removesuffix("<|end|>"))]


HERMES = ToolParser("hermes", _Blocks("<tool_call>", "</tool_call>", _json_block))
"""Qwen's format, and the one that is prompted where a template has none."""

_GLM = _Xml(
    "<tool_call>",
    "</tool_call>",
    name=r"\s*([^\s<{]+)",
    argument=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>",
    argument_end="</arg_value>",
)
_QWEN = _Xml(
    "<tool_call>",
    "</tool_call>",
    name=r"\s*<function=([^>\s]+)>",
    argument=r"<parameter=(?P<key>[^<>\n]+)>",
    argument_end="</parameter>",
    end=r"\s*(?:</function>)?",
    padded=True,
)
_DEEPSEEK = _Xml(
    "<｜DSML｜ invoke ",
    "</｜DSML｜ invoke>",
    name=r'name="([^"]+)">',
    argument=r'<｜DSML｜ parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">',
    argument_end="</｜DSML｜ parameter>",
)
_MUSE = _Xml(
    "<atem:invoke ",
    "</atem:invoke>",
    name=r'name="([^"]+)">',
    argument=r'<atem:parameter name="(?P<key>[^"]+)">',
    argument_end="</atem:parameter>",
)

KNOWN_PARSERS = (
    HERMES,
    ToolParser("glm", _GLM.parser(), ("<|observation|>",)),
    ToolParser("qwen-xml", _QWEN.parser()),
    ToolParser("llama", _read_llama, ("<|eom_id|>",)),
    ToolParser("harmony", _read_harmony, ("<|call|>",)),
    ToolParser("mistral", _Blocks("[TOOL_CALLS]", "", _mistral_block)),
    ToolParser(
        "gemma", _Blocks("<|tool_call>", "<tool_call|>", _gemma_block), ("<|tool_response>",)
    ),
    ToolParser("lfm", _Blocks("<|tool_call_start|>", "<|tool_call_end|>", _python_block)),
    ToolParser("olmo", _Blocks("<function_calls>", "</function_calls>", _python_block)),
    ToolParser("deepseek", _DEEPSEEK.parser(wrapper="</?｜DSML｜ calls>")),
    ToolParser("muse", _MUSE.parser(wrapper="</?atem:function_calls>")),
    ToolParser("inkling", _Blocks(INKLING_CALL, "", _json_block)),
)


def declared_parser(tokenizer: Any) -> ToolParser | None:
    """The format that a tokenizer describes in its own `response_template`, if it has one."""
    if not getattr(tokenizer, "response_template", None):
        return None
    return ToolParser("declared", partial(_read_declared, tokenizer))


def _read_declared(
    tokenizer: Any, reply: str, tools: Sequence[ToolSchema]
) -> tuple[str, list[ToolCall]]:
    try:
        message = tokenizer.parse_response(reply, prefix="", tools=list(tools))
    except Exception as error:  # its parsers raise whatever their libraries do
        return reply, [ToolCall(UNKNOWN, error=f"the call could not be read ({error})")]
    calls = [_from_object(call.get("function")) for call in message.get("tool_calls") or ()]
    return (message.get("content") or "") if calls else reply, calls


def split_declared_thinking(tokenizer: Any, reply: str) -> tuple[str, str]:
    """As `split_thinking`, for markup that only the tokenizer's `response_template` describes."""
    fields = tokenizer.response_template.get("fields", {})
    thinking_fields = {
        key: fields[key] for key in fields.keys() & {"reasoning_content", "thinking"}
    }
    rest = {"content": {"content": "text", "content_args": {"strip": False}}}
    try:
        schema = {**tokenizer.response_template, "fields": thinking_fields | rest}
        message = tokenizer.parse_response(reply, schema, prefix="")
    except Exception:  # as above
        return split_thinking(reply)
    thinking = message.get("reasoning_content") or message.get("thinking")
    return (thinking, (message.get("content") or "").lstrip()) if thinking else ("", reply)
