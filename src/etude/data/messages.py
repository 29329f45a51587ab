"""Conversations as people write them, turned into one shape. A fault is a ValueError.

In that shape `content` is always text. A message's `images`, if any, stand at its `<image>` marks.
"""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.core.images import MARKER, Image, is_picture, showing
from etude.core.paths import expanded
from etude.core.task import Message
from etude.data.cells import nested
from etude.data.names import find, is_blank, plain

ROLES = ("system", "developer", "user", "assistant", "tool")
SHARE_GPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}
IMAGE_NAME = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)\s*$", re.I)
CHAT_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def from_outside(value: Any) -> list[Message]:
    """A list of messages that came over a network, and so may name no file."""
    if not isinstance(value, list) or not value:
        raise ValueError("expected a list of messages")
    try:
        return as_messages(value, None)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"a message is malformed ({error})") from error


def as_messages(value: Any, folder: Path | None = Path()) -> list[Message]:
    """Text, images, a message or a list of messages. Images' paths are relative to `folder`."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if (len(items) == 1 and isinstance(items[0], str)) or any(map(is_picture, items)):
        items = [{"role": "user", "content": items}]
    return [_message(item, folder) for item in items]


def parsed(value: Any) -> Any:
    """A conversation that a table's cell holds as text. Any other value is left as it is."""
    if isinstance(value, str) and CHAT_IN_A_CELL.match(value):
        found = nested(value)
        return found if isinstance(found, list) else _json(value, "its conversation")
    return value


def as_images(value: Any, folder: Path | None) -> list[Image]:
    """One image or a list: paths, data URLs, bytes, or the records that `datasets` writes."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['")):
        value = nested(value)
    if isinstance(value, list | tuple):
        return [image for item in value for image in as_images(item, folder)]
    if isinstance(value, Mapping):
        return as_images(find(value, ["bytes", "image", "image_url", "url", "path"]), folder)
    if isinstance(value, Image):
        return [value]
    if is_blank(value):
        return []
    if not isinstance(value, str):
        return [Image(value)]
    if value.startswith("data:"):
        return [Image(base64.b64decode(value.partition(",")[2]))]
    if folder is None:
        raise ValueError("an image must be sent as a data URL")
    if re.match(r"https?://", value):
        raise ValueError(f"images are not fetched: download {value:.80}, and give its path")
    path = folder / expanded(value.strip().removeprefix("file://"))
    return [Image(path if path.exists() else str(path).replace("\\", "/"))]


def holds_images(value: Any) -> bool:
    """A column called `image` may well name a container."""
    if isinstance(value, list | tuple):
        return any(map(holds_images, value))
    if isinstance(value, Mapping):
        return any(map(holds_images, value.values()))
    if isinstance(value, str):
        return bool(IMAGE_NAME.search(value.rstrip("\"'] ")))
    return isinstance(value, bytes) or is_picture(value)


def with_images(messages: Sequence[Message], images: Sequence[Image]) -> list[Message]:
    """A row's images fill its conversation's marks in order. The rest go to the first question."""
    free = [
        0 if "images" in m or m["role"] == "assistant" else m["content"].count(MARKER)
        for m in messages
    ]
    first = next((i for i, m in enumerate(messages) if m["role"] == "user"), 0)
    free[first] += max(len(images) - sum(free), 0)
    left, filled = list(images), []
    for message, count in zip(messages, free, strict=True):
        filled.append(showing(message, [*left[:count], *message.get("images", ())]))
        del left[:count]
    return filled


def _message(given: Any, folder: Path | None) -> Message:
    if not isinstance(given, Mapping):
        raise ValueError(f"expected text or messages with role and content, not {given!r:.60}")
    fields = {plain(key): value for key, value in given.items() if value is not None}
    named = fields.get("role", fields.get("from"))
    role = SHARE_GPT_ROLES.get(plain(named), plain(named))
    if role not in ROLES:
        raise ValueError(f"a message's role is {named!r}, not one of {', '.join(ROLES)}")
    if not {"content", "value", "tool_calls", "function_call"} & set(map(plain, given)):
        raise ValueError(f"a {role} message has no content")
    text, images = _content(fields.get("content", fields.get("value", "")), folder)
    images += as_images(fields.get("images"), folder)
    if images and role == "assistant":
        raise ValueError("an assistant message holds an image, which a model cannot write")
    read = ("role", "from", "content", "value", "images")
    rest = {k: v for k, v in given.items() if v is not None and plain(k) not in read}
    for key in ("thinking", "reasoning"):
        if isinstance(rest.get(key), str):
            rest.setdefault("reasoning_content", rest.pop(key))
    if plain(named) == "function_call":  # ShareGPT's: the text is the call
        text, rest["function_call"] = "", _json(text, "a function_call")
    if call := rest.pop("function_call", None):
        rest["tool_calls"] = call if isinstance(call, list) else [call]
    if calls := rest.pop("tool_calls", None):
        rest["tool_calls"] = [_tool_call(call) for call in calls]
    return showing({"role": role, "content": text, **rest}, images)


def _content(content: Any, folder: Path | None) -> tuple[str, list[Image]]:
    if not isinstance(content, list | tuple) and not is_picture(content):
        return str(content), []
    text = ""
    images: list[Image] = []
    for part in content if isinstance(content, list | tuple) else [content]:
        fields = part if isinstance(part, Mapping) else {}
        if is_picture(part) or fields.get("type") in ("image", "image_url", "input_image"):
            text, images = text + MARKER, images + as_images(part, folder)
        elif isinstance(written := fields.get("text", part), str):
            text += written
        else:
            raise ValueError("a message has a part that is neither text nor an image")
    return text, images


def _json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} must be valid JSON ({error})") from error


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI writes a call's arguments as JSON text. Templates want the object."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise ValueError(f"a tool call has no name: {call!r:.60}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _json(arguments, "a tool call's arguments")
    named = {"id": call["id"]} if call.get("id") else {}
    return {
        **named,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
