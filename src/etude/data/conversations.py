"""A row's conversation, in the layouts that data sets have for it. A fault is a ValueError."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.core.task import Message
from etude.data.blocks import is_block, read_content
from etude.data.cells import Row, find, is_blank, nested, plain
from etude.data.messages import as_messages, is_message, parsed

CHATS = ("messages", "conversations", "conversation", "contents")
REQUESTS = ("input", "prompt", "body", "request", "params", "responses_create_params")
"""Columns that may hold a whole request to an API, with its own `messages` and `tools`."""
ASKED = ("human", "user", "input", "instruction", "question", "prompt")
ANSWERED = ("assistant", "gpt", "output", "response", "answer")
SPEAKER = re.compile(r"(?:^\s*|\n\n|\s*### )(?:### )?(Human|Assistant): ?")


def unwrapped(row: Row) -> Row:
    """The row with the fields of a request in place of the column that holds it."""
    for key, value in row.items():
        request = nested(value) if plain(key) in REQUESTS else None
        if not isinstance(request, Mapping) or is_message(request):
            continue
        if isinstance(find(request, [*CHATS, "input"]), list):
            return {**request, **{k: v for k, v in row.items() if k != key}}
    return row


def as_prompt(value: Any, folder: Path, is_chat: bool = False) -> str | list[Message] | None:
    """A cell as text or messages. With `is_chat`, its column's name says that it is a chat."""
    value = nested(value) if is_chat and not isinstance(parsed(value), list) else parsed(value)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, Mapping) and isinstance(find(value, ["role", "from"]), list):
        # `datasets` may store a list of objects as an object of lists.
        value = [
            dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)
        ]
    if isinstance(value, list) and value:
        value = _as_list(value, is_chat)
    return as_messages(value, folder)


def _as_list(items: list[Any], is_chat: bool) -> list[Any]:
    if all(isinstance(turn, list) and all(map(is_message, turn)) for turn in items):  # BFCL
        if len(items) > 1:
            raise ValueError(
                f"its question has {len(items)} turns with no replies between them, as BFCL's "
                "multi-turn tasks do. Set env.columns.prompt = '', and let your own environment "
                "read the column"
            )
        return list(items[0])
    if all(map(is_block, items)) and not any(map(is_message, items)):
        return [{"role": "user", "content": items}]
    if not is_chat:
        return items
    if all(isinstance(item, str) for item in items):  # LIMA
        items = [nested(item) if is_message(nested(item)) else item for item in items]
        return [
            {"role": "assistant" if i % 2 else "user", "content": item}
            if isinstance(item, str)
            else item
            for i, item in enumerate(items)
        ]
    return [message for item in items for message in _exchange(item)]


def _exchange(item: Any) -> list[Any]:
    """A question and its reply, as a pair or as an object. A message is left as it is."""
    system = None
    if isinstance(item, list | tuple) and len(item) == 2:
        asked, answered = item
    elif isinstance(item, Mapping) and find(item, ["role", "from"]) is None and find(item, ASKED):
        system, asked, answered = find(item, ["system"]), find(item, ASKED), find(item, ANSWERED)
    else:
        return [item]
    by_role = {"system": system, "user": asked, "assistant": answered}
    return [{"role": role, "content": text} for role, text in by_role.items() if text is not None]


def as_history(value: Any, folder: Path) -> list[Message]:
    """Earlier turns: Alpaca's [question, reply] pairs, or messages."""
    value = nested(value)
    if is_blank(value):
        return []
    items = value if isinstance(value, list | tuple) else [value]
    messages = [message for item in items for message in _exchange(item)]
    if not all(map(is_message, messages)):
        raise ValueError("its `history` is not a list of [question, reply] pairs or of messages")
    return as_messages(messages, folder)


def as_system(value: Any) -> str:
    """The text of a system prompt that is text, Anthropic's blocks or Gemini's parts."""
    found = nested(value)
    if isinstance(found, Mapping):
        found = find(found, ["parts", "content"]) or [found]
    if isinstance(found, list | tuple) and all(map(_is_text, found)):
        return "\n\n".join(read_content([part], None).text for part in found)
    if isinstance(value, str):
        return value
    return found if isinstance(found, str) else ""


def _is_text(part: Any) -> bool:
    return isinstance(part, str) or is_block(part) or (isinstance(part, Mapping) and "text" in part)


def template_kwargs(row: Row) -> dict[str, Any]:
    """What a row asks of the chat template: TRL's `chat_template_kwargs`, or verl's one flag."""
    cell = nested(row.get("chat_template_kwargs"))
    kwargs = dict(cell) if isinstance(cell, Mapping) else {}
    flag = str(row.get("enable_thinking")).lower()
    if flag in ("true", "false"):
        kwargs.setdefault("enable_thinking", flag == "true")
    return {key: value for key, value in kwargs.items() if not is_blank(value)}


def from_transcript(text: Any) -> list[Message] | None:
    """The messages of text that begins `Human:` and goes on `Assistant:`, as in HH-RLHF."""
    if not isinstance(text, str):
        return None
    before, *turns = SPEAKER.split(text)
    if before.strip() or turns[:1] != ["Human"]:
        return None
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return as_messages([{"role": role, "content": content.strip()} for role, content in pairs])
