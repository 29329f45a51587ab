"""Conversations as people write them, turned into one shape. A fault is a ValueError.

In that shape `content` is always text. A message's `images`, if any, stand at its `<image>` marks.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.core.policy import call_id
from etude.core.task import Message, is_picture, showing
from etude.data import blocks
from etude.data.cells import nested, plain
from etude.data.images import as_images
from etude.data.tool_schemas import as_call, from_json, python_calls

ROLES = ("system", "developer", "user", "assistant", "tool")
CALLERS = ("function_call", "tool_call")
"""Roles whose text is a call, in LLaMA-Factory and ms-swift."""
OTHER_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", *CALLERS), "assistant"
    ),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "environment"), "tool"),
}
CONTENT_KEYS = ("content", "value", "parts", "text", "refusal")
CALL_KEYS = ("tool_calls", "function_call", "function_calls")
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
WRAPPED_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.S)
CHAT_IN_A_CELL = re.compile(r"""\s*\[[\s\[]*\{\s*["'](role|content|from)["']\s*:""")


def from_outside(value: Any) -> list[Message]:
    """A list of messages that came over a network, and so may name no file."""
    if not isinstance(value, list) or not value:
        raise ValueError("expected a list of messages")
    try:
        return as_messages(value, None)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"a message is malformed ({error})") from error


def as_messages(value: Any, folder: Path | None = Path()) -> list[Message]:
    """Messages from text, images, a message or a list. Images' paths are relative to `folder`."""
    if type(value) is str:
        return [{"role": "user", "content": value}]
    items = list(value) if isinstance(value, list | tuple) else [value]
    if all(map(_is_plain, items)):
        return [{"role": item["role"], "content": item["content"]} for item in items]
    if (len(items) == 1 and isinstance(items[0], str)) or any(map(is_picture, items)):
        items = [{"role": "user", "content": items}]
    messages: list[Message] = []
    reply_is_open = False
    for item in items:
        with_role = _with_role(item)
        is_piece = with_role is not item or plain(with_role.get("role")) == "tool_call"
        for message in _read(with_role, folder, messages):
            follows_reply = bool(messages) and messages[-1]["role"] == "assistant"
            if message["role"] == "assistant" and follows_reply and (is_piece or reply_is_open):
                message = _joined(messages.pop(), message)
            messages.append(message)
        reply_is_open = with_role is not item and "tool_calls" not in messages[-1]
    if folder is not None:
        messages = [part for message in messages for part in _unwrapped(message)]
    _pair_results(messages)
    return messages


def _is_plain(item: Any) -> bool:
    """Whether a message is only a role and text, as nearly all are, and so needs no reading."""
    return (
        type(item) is dict
        and len(item) == 2
        and type(item.get("role")) is str
        and item["role"] in ("system", "developer", "user", "assistant")
        and type(item.get("content")) is str
    )


def _unwrapped(message: Message) -> list[Message]:
    """Results without the tags that Hermes's data has, and that a template would add again."""
    results = WRAPPED_RESULT.findall(message["content"]) if message["role"] == "tool" else []
    if not results or "images" in message or WRAPPED_RESULT.sub("", message["content"]).strip():
        return [message]
    return [message | {"content": result.strip()} for result in results]


def _pair_results(messages: list[Message]) -> None:
    """Give ids to calls that are made at once, by which some templates find each one's result."""
    unanswered: list[str] = []
    for i, message in enumerate(messages):
        calls = message.get("tool_calls", ())
        if len(calls) > 1 and not any("id" in call for call in calls):
            unanswered = [call_id(i, place) for place in range(len(calls))]
            message["tool_calls"] = [{"id": a, **c} for a, c in zip(unanswered, calls, strict=True)]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        elif message["role"] == "assistant":
            unanswered = []


def parsed(value: Any) -> Any:
    """A conversation that a table's cell holds as text. Any other value is left as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    found = nested(value)
    if CHAT_IN_A_CELL.match(value):
        return found if isinstance(found, list) else from_json(value, "its conversation")
    return found if isinstance(found, list) and found and all(map(is_message, found)) else value


def is_message(value: Any) -> bool:
    """Whether a value is a message, or an item of OpenAI's Responses API."""
    if not isinstance(value, Mapping):
        return False
    keys = {plain(key): item for key, item in value.items() if item is not None}
    role = plain(keys.get("role", keys.get("from")))
    if role in ROLES or role in OTHER_ROLES:
        return bool({*CONTENT_KEYS, *CALL_KEYS} & set(map(plain, value)))
    return keys.get("type") in ("reasoning", "function_call", "function_call_output")


def _with_role(item: Any) -> Mapping[str, Any]:
    """A thought, a call or a result that stands alone among messages, as a message."""
    if not isinstance(item, Mapping):
        raise ValueError(f"expected text or messages with role and content, not {item!r:.60}")
    if item.get("role") == "assistant" and item.get("channel") == "analysis":  # gpt-oss
        return {"role": "assistant", "content": [{**item, "type": "reasoning"}]}
    if item.get("role") is None and item.get("type") in (*blocks.THOUGHTS, *blocks.CALLS):
        return {"role": "assistant", "content": [item]}
    if item.get("role") is None and item.get("type") in blocks.RESULTS:
        return {"role": "user", "content": [item]}
    return item


def _read(original: Mapping[str, Any], folder: Path | None, before: list[Message]) -> list[Message]:
    """One message, after a message for each tool's result that it holds."""
    fields = {plain(key): value for key, value in original.items() if value is not None}
    named = fields.get("role", fields.get("from"))
    role = OTHER_ROLES.get(plain(named), plain(named))
    if role not in ROLES:
        raise ValueError(f"a message's role is {named!r}, not one of {', '.join(ROLES)}")
    if not {*CONTENT_KEYS, *CALL_KEYS, *THOUGHT_KEYS} & set(map(plain, original)):
        raise ValueError(f"a {role} message has no content")
    source = next((key for key in CONTENT_KEYS if fields.get(key, "") != ""), "content")
    content = blocks.read_content(fields.get(source, ""), folder, of_tool=role == "tool")
    content.images += as_images(fields.get("images"), folder)
    if content.images and role == "assistant":
        raise ValueError("an assistant message holds an image, which a model cannot write")
    if plain(named) in CALLERS and content.text:
        content.calls += _calls(content.text)
        content.text = ""
    if calls := next((fields[key] for key in CALL_KEYS if fields.get(key)), None):
        content.calls += _calls(calls)
    thoughts = [fields[key] for key in THOUGHT_KEYS if isinstance(fields.get(key), str)]
    read = {"role", "from", "content", "value", source, "images", *CALL_KEYS}
    read |= {key for key in THOUGHT_KEYS if isinstance(fields.get(key), str)}
    message: Message = {"role": role, "content": content.text}
    message |= {k: v for k, v in original.items() if v is not None and plain(k) not in read}
    if thought := "\n\n".join(dict.fromkeys(filter(None, [*thoughts, *content.thoughts]))):
        message["reasoning_content"] = thought
    if content.calls:
        message["tool_calls"] = content.calls
    results = [
        read_result
        for result in content.results
        for read_result in _read(_with_name(result, [*before, message]), folder, before)
    ]
    if results and not (content.text or content.calls):
        return results
    message = showing(message, content.images)
    return [message, *results] if role == "assistant" else [*results, message]


def _calls(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str) and re.match(r"\s*[\w.]+\(", value):
        return python_calls(value)
    calls = from_json(value, "a tool call") if isinstance(value, str) else value
    return [as_call(nested(call)) for call in (calls if isinstance(calls, list) else [calls])]


def _with_name(result: Message, before: list[Message]) -> Message:
    """A tool's result with the name of the call that it answers, which some templates write."""
    calls = (call for message in reversed(before) for call in message.get("tool_calls", ()))
    answered = next((c for c in calls if c.get("id", "") == result.get("tool_call_id")), None)
    return result | {"name": answered["function"]["name"]} if answered else result


def _joined(first: Message, second: Message) -> Message:
    """One reply from two pieces."""
    joined = first | second | {"content": first["content"] + second["content"]}
    if "reasoning_content" in first and "reasoning_content" in second:
        joined["reasoning_content"] = (
            f"{first['reasoning_content']}\n\n{second['reasoning_content']}"
        )
    if "tool_calls" in first and "tool_calls" in second:
        joined["tool_calls"] = [*first["tool_calls"], *second["tool_calls"]]
    return joined
