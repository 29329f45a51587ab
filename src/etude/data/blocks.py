"""A message's content, when it is a list of typed blocks. A fault is a ValueError."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.core.images import MARKER, Image
from etude.core.task import is_picture
from etude.data.images import as_images
from etude.data.tool_schemas import as_call

TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
THOUGHTS = ("thinking", "reasoning")
IMAGES = ("image", "image_url", "input_image")
CALLS = ("tool_use", "tool_call", "function_call")
RESULTS = ("tool_result", "function_call_output")
TYPES = (*TEXTS, *THOUGHTS, *IMAGES, *CALLS, *RESULTS, "redacted_thinking", "document")
PAYLOAD_KEYS = {"text", "value", "content", "refusal", "thinking", "summary", "data", "source"}
PAYLOAD_KEYS |= {"image", "image_url", "url", "path", "input", "arguments", "function", "output"}
OTHER_KEYS = {"id", "call_id", "tool_use_id", "name", "signature", "is_error", "status", "detail"}
OTHER_KEYS |= {"cache_control", "citations", "annotations", "logprobs", "title", "context", "index"}


@dataclass
class Content:
    """What a message's blocks hold, by kind."""

    text: str = ""
    images: list[Image] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    """Tools' results, as messages that are yet to be read."""


def is_block(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("type") in TYPES


def is_surely_block(value: Any) -> bool:
    """`is_block` where data may also stand, such as a search hit with a `type` and a `text`."""
    if not is_block(value):
        return False
    keys = {key for key, item in value.items() if item is not None} - {"type"}
    return bool(keys & PAYLOAD_KEYS) and keys <= PAYLOAD_KEYS | OTHER_KEYS


def read_content(content: Any, folder: Path | None, of_tool: bool = False) -> Content:
    """Read the blocks of OpenAI, Anthropic and Gemini. Structured data becomes JSON text."""
    if isinstance(content, Mapping) and not is_block(content):
        return Content(as_text(content))
    if not isinstance(content, list | tuple | Mapping) and not is_picture(content):
        return Content(str(content))
    parts = content if isinstance(content, list | tuple) else [content]
    if of_tool and not (any(map(is_picture, parts)) or (parts and all(map(_is_part, parts)))):
        return Content(as_text(content))
    found = Content()
    for i, part in enumerate(parts):
        if i and _is_text_block(part) and _is_text_block(parts[i - 1]) and found.text:
            found.text += "\n"  # as vLLM joins them
        if isinstance(part, str):
            found.text += part
        elif is_picture(part):
            found.text += MARKER
            found.images += as_images(part, folder)
        elif isinstance(part, Mapping):
            _add_block(found, part, folder)
        else:
            raise ValueError("a message has a part that is neither text nor an image")
    return found


def as_text(value: Any) -> str:
    """A list or an object as JSON, and anything else as Python prints it."""
    if isinstance(value, Mapping | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _is_part(value: Any) -> bool:
    return is_surely_block(value) or (isinstance(value, Mapping) and value.keys() == {"text"})


def _is_text_block(value: Any) -> bool:
    return is_block(value) and value["type"] in TEXTS


def _add_block(found: Content, block: Mapping[str, Any], folder: Path | None) -> None:
    kind = block.get("type")
    inline = block.get("inlineData") or block.get("inline_data")
    if kind in IMAGES or inline:
        if block.get("file_id"):
            raise ValueError("an image is only a `file_id`: download it, and give its path")
        found.text += MARKER
        found.images += as_images(inline or block.get("value") or block, folder)
    elif kind in THOUGHTS or block.get("thought") is True:
        keys = ("thinking", "reasoning", "text", "value", "content", "summary")
        thought = next((block[key] for key in keys if block.get(key)), "")
        pieces = thought if isinstance(thought, list) else [thought]
        found.thoughts += filter(None, (read_content(piece, folder).text for piece in pieces))
    elif kind == "redacted_thinking":
        return  # it is encrypted, and holds nothing to read
    elif kind in CALLS:
        found.calls.append(as_call(block))
    elif call := block.get("functionCall") or block.get("function_call"):
        found.calls.append(as_call(call))
    elif kind in RESULTS:
        result = {"role": "tool", "content": block.get("content", block.get("output"))}
        id_ = block.get("tool_use_id") or block.get("call_id")
        found.results.append(result | {"tool_call_id": id_, "name": block.get("name")})
    elif result := _gemini_result(block):
        found.results.append(result)
    else:
        found.text += _text(block)


def _gemini_result(block: Mapping[str, Any]) -> Any:
    response = block.get("functionResponse") or block.get("function_response")
    if not isinstance(response, Mapping):
        return None
    return {
        "role": "tool",
        "name": response.get("name"),
        "content": as_text(response.get("response")),
    }


def _text(block: Mapping[str, Any]) -> str:
    kind, source = block.get("type"), block.get("source")
    if kind == "document" and isinstance(source, Mapping) and source.get("type") == "text":
        parts = block.get("title"), block.get("context"), source.get("data")
        return "".join(f"{part}\n\n" for part in parts if part)
    keys = ("text", "value", "content", "refusal") if kind in TEXTS else ("text",)
    for key in keys:
        text = block.get(key)
        if isinstance(text, Mapping):  # OpenAI's Assistants
            text = text.get("value")
        if isinstance(text, str):
            return text
    named = f" (its type is {kind!r:.40})" if kind else ""
    raise ValueError(f"a message has a part that is neither text nor an image{named}")
