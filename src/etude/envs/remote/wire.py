"""OpenEnv's messages, and how tasks and replies are encoded in them. Images are data URLs."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from etude.chat.tool_parsers import make_call
from etude.core.images import Image
from etude.core.policy import Reply, ToolCall
from etude.core.task import Task
from etude.data.images import as_images
from etude.data.messages import from_outside
from etude.data.tool_schemas import as_tools
from etude.system.files import to_json

EXTENSION = "x-etude"
"""The key under which an Etude server describes its environment, in the schema of actions."""
TOKEN_NAME = "ETUDE_ENV_TOKEN"
FULL = "CAPACITY_REACHED"
INVALID = "VALIDATION_ERROR"
FAILED = "EXECUTION_ERROR"


def is_address(name: str) -> bool:
    return name.startswith(("ws://", "wss://"))


def pack(kind: str, data: Any) -> str:
    return to_json({"type": kind, "data": _with_urls(data)})


def unpack(text: str | bytes) -> tuple[Any, dict[str, Any]]:
    """A message's type and data. Raises ValueError."""
    try:
        message = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(message, dict) or not isinstance(message.get("data", {}), dict):
        raise ValueError('a message is an object with "type", and an object as "data"')
    return message.get("type"), message.get("data", {})


def task_fields(task: Task) -> dict[str, Any]:
    names = ("id", "prompt", "answer", "row", "images", "history", "tools")
    return {name: getattr(task, name) for name in names}


def read_task(fields: Mapping[str, Any]) -> Task:
    """Decode `task_fields`, or the bare row that other clients send."""
    prompt = fields.get("prompt")
    if not isinstance(prompt, str | None):
        prompt = from_outside(prompt)
    images = tuple(as_images(fields.get("images"), None))
    task = Task(
        fields.get("id", 0), prompt, fields.get("answer"), dict(fields.get("row", fields)), images
    )
    if "row" not in fields:
        return task
    history = from_outside(fields["history"]) if fields.get("history") else []
    return replace(task, history=history, tools=as_tools(fields.get("tools") or []))


def reply_fields(reply: Reply) -> dict[str, Any]:
    return {
        "message": reply.raw,
        "parsed": {
            "text": reply.text,
            "thinking": reply.thinking,
            "calls": list(map(vars, reply.calls)),
            "inline_thought": reply.inline_thought,
            "unparsed": reply.unparsed,
        },
        "truncated": reply.truncated,
    }


def read_reply(action: Mapping[str, Any]) -> Reply:
    """Decode `reply_fields`: a reply that the client has parsed in its model's own format."""
    parsed = action["parsed"]
    calls = [
        ToolCall(str(c["name"]), error=str(c["error"]))
        if c.get("error")
        else make_call(c["name"], c["arguments"])
        for c in parsed.get("calls", ())
    ]
    return Reply(
        str(parsed["text"]),
        str(parsed.get("thinking", "")),
        calls,
        action["message"],
        cut=bool(action.get("truncated")),
        inline_thought=str(parsed.get("inline_thought", "")),
        unparsed=None if parsed.get("unparsed") is None else str(parsed["unparsed"]),
    )


def _with_urls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_urls(item) for item in value]
    return value.url() if isinstance(value, Image) else value
