"""Anthropic's Messages API, as a translation of chat completions."""

import json
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from etude.chat.openai import ApiBody, ChatRequest, RequestRefused, check_extra, unsupported
from etude.chat.translation import (
    Body,
    ChatApi,
    PartWriter,
    ReplyPart,
    function_tool,
    hosted_tool,
    response_format,
)

IGNORED = {
    "metadata",
    "service_tier",
    "speed",
    "cache_control",
    "inference_geo",
    "diagnostics",
    "user_profile_id",
    "workspace_id",
}
ACCEPTED_VALUES: dict[str, tuple[Any, ...]] = {"mcp_servers": ([],)}
SHARED = {"model", "max_tokens", "temperature", "top_p", "top_k", "stream"}
"""The parameters that chat completions have under the same name."""
BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code sends this as a system block, for the server and not for the model."""
SIGNATURE = "unsigned"
"""Clients send back only the thinking that has a signature. Nothing checks it."""


class AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Body]


class AnthropicToolChoice(BaseModel):
    model_config = ConfigDict(extra="allow")

    type: str = "auto"
    disable_parallel_tool_use: bool | None = None


class ContextManagement(BaseModel):
    edits: list[Body] = []


class MessagesBody(ApiBody):
    """What the translation reads of the body of `/v1/messages`."""

    messages: list[AnthropicMessage]
    system: str | list[Body] = ""
    tools: list[Body] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    stop_sequences: list[str] = []
    thinking: Body = {}
    output_config: Body = {}
    context_management: ContextManagement = ContextManagement()


class MessagesApi(ChatApi):
    NAMES: ClassVar = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "thinking_token_budget": "thinking.budget_tokens",
    }

    def __init__(self, body: Body) -> None:
        parsed = MessagesBody.parse(body)
        check_extra(parsed, IGNORED | SHARED, ACCEPTED_VALUES)
        for key, value in parsed.output_config.items():
            if key not in ("effort", "format") and value is not None:
                raise unsupported(f"output_config.{key}", value)
        for edit in parsed.context_management.edits:
            if not (str(edit.get("type")).startswith("clear_thinking") and _keeps_all(edit)):
                raise unsupported("context_management", edit)
        super().__init__(
            {key: body[key] for key in SHARED & body.keys()}
            | {
                "messages": _messages(parsed),
                "tools": _tools(parsed),
                "tool_choice": parsed.tool_choice.type,
                "parallel_tool_calls": not parsed.tool_choice.disable_parallel_tool_use,
                "stop": parsed.stop_sequences,
                "response_format": response_format(parsed.output_config.get("format")),
                "thinking_token_budget": parsed.thinking.get("budget_tokens"),
            }
        )
        self.hints = {"output_config.effort": parsed.output_config.get("effort")}
        if "budget_tokens" not in parsed.thinking:
            self.hints["thinking"] = parsed.thinking or None
        self._shows_thinking = parsed.thinking.get("type") != "disabled"

    def writer(self, request: ChatRequest, prompt_tokens: int) -> "MessagesWriter":
        return MessagesWriter(request.model, prompt_tokens, self._shows_thinking)


def _keeps_all(edit: Body) -> bool:
    return edit.get("keep") in ("all", {"type": "all"})


def _messages(body: MessagesBody) -> list[Body]:
    system = body.system
    if not isinstance(system, str):
        system = [b for b in system if not str(b.get("text")).startswith(BILLING_HEADER)]
    if not body.messages:
        raise RequestRefused("messages", "there must be at least one")
    messages = [{"role": "system", "content": system}] if system else []
    for message in body.messages:
        content = message.content
        if not isinstance(content, str):
            content = list(map(_readable, content))
        messages.append({"role": message.role, "content": content})
    return messages


def _readable(block: Body) -> Body:
    """A block that `data.blocks` can read: a result's references to tools become text."""
    if block.get("type") != "tool_result" or not isinstance(block.get("content"), list):
        return block
    parts = [
        {"type": "text", "text": f"The tool {name} is now available."}
        if (name := _referenced_tool(part))
        else part
        for part in block["content"]
    ]
    return block | {"content": parts or ""}


def _referenced_tool(part: Any) -> str | None:
    is_reference = isinstance(part, dict) and part.get("type") == "tool_reference"
    return str(part.get("tool_name")) if is_reference else None


def _tools(body: MessagesBody) -> list[Body]:
    """The tools that the model sees. A deferred one waits until a result refers to it."""
    loaded = {
        _referenced_tool(part)
        for message in body.messages
        if not isinstance(message.content, str)
        for block in message.content
        if isinstance(block.get("content"), list)
        for part in block["content"]
    }
    tools = []
    for tool in body.tools:
        if tool.get("type") not in (None, "custom"):
            raise hosted_tool(tool["type"])
        if not tool.get("defer_loading") or str(tool.get("name")) in loaded:
            keys = "name", "description", "input_schema", "strict"
            tools.append(function_tool(*map(tool.get, keys)))
    return tools


class MessagesWriter(PartWriter):
    def __init__(self, model: str, prompt_tokens: int, shows_thinking: bool) -> None:
        super().__init__()
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "model": model}
        self._prompt_tokens = prompt_tokens
        self._shows_thinking = shows_thinking

    def _pieces(self, delta: Body) -> Iterator[ReplyPart]:
        return (p for p in super()._pieces(delta) if self._shows_thinking or p.kind != "thinking")

    def _body(self) -> Body:
        content = list(map(_block, self.parts))
        reply = {"role": "assistant", "content": content, "usage": self._counts()}
        return self._head | reply | self._stop()

    def _counts(self) -> Body:
        sampled = self.usage["completion_tokens"] if self.usage else 0
        return {"input_tokens": self._prompt_tokens, "output_tokens": sampled}

    def _stop(self) -> Body:
        reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        reason = reasons.get(self.last_choice.get("finish_reason", ""))
        if reason == "end_turn" and (sequence := self.last_choice.get("stop_reason")):
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        return {"stop_reason": reason, "stop_sequence": None}

    def _start(self) -> Iterator[Body]:
        yield {"type": "message_start", "message": self._body()}

    def _open(self, index: int, part: ReplyPart) -> Iterator[Body]:
        yield {"type": "content_block_start", "index": index, "content_block": _block(part)}

    def _delta(self, index: int, piece: ReplyPart) -> Body:
        delta = {"type": f"{piece.kind}_delta", piece.kind: piece.text}
        if piece.kind == "call":
            delta = {"type": "input_json_delta", "partial_json": piece.text}
        return {"type": "content_block_delta", "index": index, "delta": delta}

    def _close(self, index: int, part: ReplyPart) -> Iterator[Body]:
        if part.kind == "thinking":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def _finish(self) -> Iterator[Body]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._counts()}
        yield {"type": "message_stop"}


def _block(part: ReplyPart) -> Body:
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    if part.kind == "thinking":
        signature = SIGNATURE if part.text else ""
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    name, arguments = part.call["function"]["name"], json.loads(part.text or "{}")
    return {"type": "tool_use", "id": part.call["id"], "name": name, "input": arguments}
