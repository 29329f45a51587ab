"""OpenEnv's messages, and how tasks, replies and episodes travel in them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.chat.tool_parsers import make_call
from etude.core.episode import Episode
from etude.core.images import Image
from etude.core.policy import Reply, ToolCall
from etude.core.task import Task
from etude.data.images import as_images
from etude.data.messages import from_outside
from etude.data.tool_schemas import as_tools
from etude.system.files import to_json

OURS = "x-etude"
"""In the schema of actions, what an Etude server says of its environment."""
TOKEN_NAME = "ETUDE_ENV_TOKEN"
FULL = "CAPACITY_REACHED"
INVALID = "VALIDATION_ERROR"
FAILED = "EXECUTION_ERROR"


def is_address(name: str) -> bool:
    return name.startswith(("ws://", "wss://"))


def pack(kind: str, data: Any) -> str:
    return to_json({"type": kind, "data": _with_urls(data)})


def unpack(text: str | bytes) -> tuple[Any, dict[str, Any]]:
    try:
        message = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(message, dict) or not isinstance(data := message.get("data", {}), dict):
        raise ValueError('a message is an object with "type", and an object as "data"')
    return message.get("type"), data


def task_fields(task: Task) -> dict[str, Any]:
    names = ("id", "prompt", "answer", "row", "images", "history", "tools")
    return {name: getattr(task, name) for name in names}


def read_task(fields: Mapping[str, Any]) -> Task:
    """Other clients send only a row."""
    prompt = fields.get("prompt")
    prompt = prompt if prompt is None or isinstance(prompt, str) else from_outside(prompt)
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
    """Of an action with `parsed`, which the client has read in its model's own format."""
    parsed = action["parsed"]
    calls = [
        ToolCall(str(c["name"]), error=str(c["error"]))
        if c.get("error")
        else make_call(c["name"], c["arguments"])
        for c in parsed.get("calls", ())
    ]
    text, thinking = str(parsed["text"]), str(parsed.get("thinking", ""))
    return Reply(
        text,
        thinking,
        calls,
        action["message"],
        cut=bool(action.get("truncated")),
        inline_thought=str(parsed.get("inline_thought", "")),
        unparsed=None if parsed.get("unparsed") is None else str(parsed["unparsed"]),
    )


def episode_fields(episode: Episode) -> dict[str, Any]:
    return episode.record() | {"rewards": episode.rewards, "conversations": episode.conversations}


def read_episode(fields: Mapping[str, Any]) -> Episode:
    episode = Episode.from_record({**fields, "conversations": {"": []}}, "", Path())
    episode.conversations = {
        k: from_outside(v) if v else [] for k, v in fields["conversations"].items()
    }
    return episode


def _with_urls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_urls(item) for item in value]
    return value.url() if isinstance(value, Image) else value
