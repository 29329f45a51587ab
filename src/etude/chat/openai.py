"""Reads the requests of OpenAI's completion APIs, for both the agents' proxy and the service.

What cannot be honoured is refused by name. `openai_writer.py` writes the responses.
"""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from etude.core.formats import OutputFormat
from etude.core.policy import Reply, ToolSchema, tool_schema
from etude.core.task import Message
from etude.data.messages import from_outside
from etude.sampler.format_check import check_format

Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], Field(fail_fast=True)]
StopString = Annotated[str, Field(min_length=1, max_length=256)]
StopStrings = StopString | Annotated[list[StopString], Field(max_length=64)]
MaxTokens = Annotated[int, Field(ge=1, lt=1 << 31)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Zero = Annotated[float, Field(ge=0, le=0)]

IGNORED = {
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
"""Chat parameters that have no bearing on a reply."""
ACCEPTED_VALUES: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("auto", "none"),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "functions": ([],),
    "function_call": ("auto", "none"),
}
"""Chat parameters that are refused with any other value."""
HINTS = {
    "n": "Send one request for each reply",
    "response_format": "Its type may be text, json_object or json_schema",
    "structured_outputs": "It may have one of json, json_object, regex or choice",
    "context_management": "Shorten the conversation in the agent",
    "truncation": "Shorten the conversation in the agent",
    "tool_choice": "Use 'auto' or 'none': a forced call would not be the policy's own",
    "reasoning_effort": "Set model.chat_template_kwargs in the recipe",
    "chat_template_kwargs": "Set model.chat_template_kwargs in the recipe",
    "functions": "Use tools",
}
JSON_OBJECT = {"type": "object"}


class RequestRefused(ValueError):
    """A request that cannot be served because of one of its parameters."""

    def __init__(self, parameter: str, cause: str) -> None:
        super().__init__(f"{parameter}: {cause}")
        self.parameter = parameter
        self.cause = cause


def unsupported(parameter: str, value: Any) -> RequestRefused:
    hint = HINTS.get(parameter, "Leave it out")
    return RequestRefused(parameter, f"{json.dumps(value):.60} cannot be honoured. {hint}")


class StreamOptions(BaseModel):
    include_usage: bool = False


class ApiBody(BaseModel):
    """The body of a request."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, body: Any) -> Any:
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        """Validates a decoded body, or raises RequestRefused."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            problem = error.errors()[0]
            parameter = str(problem["loc"][0]) if problem["loc"] else "the body"
            raise RequestRefused(parameter, problem["msg"]) from None


def check_extra(
    body: ApiBody, ignored: Collection[str], accepted: Mapping[str, tuple[Any, ...]]
) -> None:
    """Refuses a parameter that is no field of the body, unless it or its value is harmless."""
    for key, value in (body.model_extra or {}).items():
        if key not in ignored and value not in accepted.get(key, ()):
            raise unsupported(key, value)


class CompletionRequest(ApiBody):
    """The parameters that chat and text completions share."""

    model_config = ConfigDict(extra="forbid")

    model: str = Field(max_length=512)
    n: int = Field(1, ge=1, le=128)
    temperature: float = Field(1, ge=0, le=1e3)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    seed: int | None = None
    stop: StopStrings = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    frequency_penalty: Zero = 0
    presence_penalty: Zero = 0
    response_format: dict[str, Any] = {"type": "text"}
    structured_outputs: dict[str, Any] = {}

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    @property
    def has_format(self) -> bool:
        structured = _read_structured_outputs(self.structured_outputs)
        return bool(structured) or self.response_format.get("type") != "text"

    def output_format(self) -> OutputFormat | None:
        """The format that is asked for, or RequestRefused. A large one takes a while to check."""
        parameter, given = "response_format", _read_response_format(self.response_format)
        if structured := _read_structured_outputs(self.structured_outputs):
            if given:
                raise RequestRefused("structured_outputs", "it cannot go with a response_format")
            parameter, given = "structured_outputs", structured
        try:
            if output_format := OutputFormat.of(**given):
                check_format(output_format)
        except ValueError as error:
            raise RequestRefused(parameter, str(error)) from None
        return output_format


def _read_response_format(given: dict[str, Any]) -> dict[str, Any]:
    """As arguments of `OutputFormat.of`."""
    match given:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"}:
            return {"json_schema": JSON_OBJECT}
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return {"json_schema": schema}
        case {"type": "json_schema"}:
            raise RequestRefused("response_format", "its type is json_schema, and it has no schema")
    raise unsupported("response_format", given)


def _read_structured_outputs(given: dict[str, Any]) -> dict[str, Any]:
    """vLLM's parameter, as arguments of `OutputFormat.of`."""
    given = {key: value for key, value in given.items() if value is not None and value is not False}
    given.pop("disable_any_whitespace", None)  # as it always is
    if given.keys() - {"json", "json_object", "regex", "choice"} or len(given) > 1:
        raise unsupported("structured_outputs", list(given))
    if "json_object" in given:
        return {"json_schema": JSON_OBJECT}
    return {"json_schema" if key == "json" else key: value for key, value in given.items()}


class TextRequest(CompletionRequest):
    """The body of `/v1/completions`."""

    prompt: str | Tokens | Annotated[list[str | Tokens], Field(max_length=1024)]
    max_tokens: int = Field(16, ge=0, lt=1 << 31)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}
    user: str = ""

    @property
    def prompts(self) -> list[Any]:
        """Each prompt, as text or as token ids."""
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]
        return list(self.prompt)


class ChatRequest(CompletionRequest):
    """The body of `/v1/chat/completions`."""

    model_config = ConfigDict(extra="allow")

    messages: list[Any]
    tools: list[Any] = []
    parallel_tool_calls: bool = True
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    thinking_token_budget: Annotated[int, Field(ge=0, lt=1 << 31)] | None = None
    min_p: Zero = 0
    repetition_penalty: float = Field(1, ge=1, le=1)

    @classmethod
    def read(cls, body: dict[str, Any], needs_reply: bool = True) -> Self:
        """Validates and normalises a decoded body, or raises RequestRefused."""
        request = cls.parse(body)
        request.normalize(needs_reply)
        return request

    def normalize(self, needs_reply: bool = True) -> None:
        """Converts the messages to Etude's shape, and refuses unsupported parameters.

        This is apart from validation because it can be slow, so a server may want a thread for it.
        """
        check_extra(self, IGNORED, ACCEPTED_VALUES)
        if (self.model_extra or {}).get("tool_choice") == "none":
            self.tools = []
        if not all(map(_is_function, self.tools)):
            raise RequestRefused("tools", "each must be a function, with a name and a JSON schema")
        self.messages = _read_messages(self.messages)
        if needs_reply and self.messages[-1]["role"] == "assistant":
            raise RequestRefused(
                "messages", "the last is the assistant's, and a reply cannot be begun for it"
            )

    @cached_property
    def tool_schemas(self) -> list[ToolSchema]:
        functions = (tool["function"] for tool in self.tools)
        return [
            tool_schema(f["name"], f.get("description"), f.get("parameters")) for f in functions
        ]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def stop_reason(self, reply: Reply) -> dict[str, str]:
        """The field of a choice that names the stop string that cut its reply, as in vLLM."""
        text = reply.text if reply.unparsed is None else reply.unparsed
        found = [stop for stop in self.stop_strings if stop in text]
        return {"stop_reason": min(found, key=text.index)} if found else {}

    def visible_reply(self, reply: Reply) -> tuple[Reply, bool]:
        """Returns what the client gets of a reply, and whether that is all of it."""
        if any(call.error for call in reply.calls):  # Other servers also give such a call as text.
            reply = replace(reply, text=reply.unparsed or reply.text, calls=(), unparsed=None)
        text = cut_at_stop(reply.text, self.stop_strings)
        calls = reply.calls if self.parallel_tool_calls else reply.calls[:1]
        is_whole = text == reply.text and len(calls) == len(reply.calls)
        return replace(reply, text=text, calls=calls), is_whole


def _is_function(tool: Any) -> bool:
    function = tool.get("function") if isinstance(tool, dict) else None
    return (
        isinstance(function, dict)
        and isinstance(function.get("name"), str)
        and isinstance(function.get("parameters") or {}, dict)
    )


def _read_messages(raw: list[Any]) -> list[Message]:
    try:
        messages = from_outside(raw)
    except ValueError as error:
        raise RequestRefused("messages", str(error)) from None
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    if not all(isinstance(call["function"]["name"], str) for call in calls):
        raise RequestRefused("messages", "a tool call's name must be text")
    names = {str(call["id"]): call["function"]["name"] for call in calls if "id" in call}
    for message in messages:
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
    return messages


def cut_at_stop(text: str, stop_strings: Iterable[str]) -> str:
    """Returns the text before the first stop string in it."""
    starts = [text.index(stop) for stop in stop_strings if stop in text]
    return text[: min(starts, default=None)]
