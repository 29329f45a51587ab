"""Rows to imitate. A whole chat becomes a task with no answer; any other has its reply as text."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.core.policy import ToolSchema
from etude.core.task import Message
from etude.data.cells import listed, nested
from etude.data.columns import USUAL, Columns, as_prompt
from etude.data.messages import as_messages, parsed
from etude.data.names import Row, find, is_blank

REPLIES = ("completion", "response", "output", "reply")


class ChatColumns(Columns):
    usual = USUAL | {
        "prompt": ("messages", "conversations", "conversation", *USUAL["prompt"]),
        "answer": (*REPLIES, "solution", *USUAL["answer"]),
    }

    def _exchange(self, found: Row, row: Row, folder: Path) -> tuple[Any, Any]:
        prompt, answer = as_prompt(found["prompt"], folder), parsed(found["answer"])
        if prompt is None:
            raise ValueError(f"it {self._missing(row, 'prompt').rstrip('.')}")
        tools_of(row)
        if prompt == find(row, ["instruction"]) and isinstance(more := find(row, ["input"]), str):
            prompt = f"{prompt}\n\n{more}"  # Alpaca's layout
        prompt = _with_opening(prompt, row)
        if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            if find(row, ["completion"]) is not None:
                raise ValueError("it has a completion, and its prompt already ends with a reply")
        elif _is_chat(answer):
            prompt = [*map(_untaught, as_messages(prompt)), *as_messages(answer, folder)]
        elif not is_blank(text := _reply(answer, whole=found["answer"] is find(row, REPLIES))):
            return prompt, text
        if not isinstance(prompt, list) or not any(map(is_taught, prompt[1:])):
            raise ValueError(
                "it has no assistant turn to learn from. A row for SFT is a chat with an "
                "assistant's reply, or a prompt and an answer (env.columns.answer names its column)"
            )
        return prompt, None


def _with_opening(prompt: str | list[Message], row: Row) -> str | list[Message]:
    """With a system prompt or Alpaca's `history`, where these have columns of their own."""
    opening: list[Message] = []
    has_system = isinstance(prompt, list) and prompt[0]["role"] == "system"
    if isinstance(system := find(row, ["system", "system_prompt"]), str) and not has_system:
        opening.append({"role": "system", "content": system})
    for pair in listed(find(row, ["history"])):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError("its `history` is not a list of [question, reply] pairs")
        opening.append({"role": "user", "content": str(pair[0])})
        opening.append(_untaught({"role": "assistant", "content": str(pair[1])}))
    return [*opening, *as_messages(prompt)] if opening else prompt


def _untaught(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def is_taught(message: Message) -> bool:
    """As in OpenAI's files, `"weight": 0` makes an assistant's message mere context."""
    said = not is_blank(message["content"]) or "tool_calls" in message
    return message["role"] == "assistant" and said and message.get("weight", 1) != 0


def tools_of(row: Row) -> list[ToolSchema]:
    """The schemas in the row's `tools` column."""
    tools = nested(find(row, ["tools"])) or []
    try:
        functions = [_without_nulls(tool.get("function") or tool) for tool in tools]
        if all(isinstance(function["name"], str) for function in functions):
            return [{"type": "function", "function": function} for function in functions]
    except (ValueError, RecursionError, TypeError, AttributeError, KeyError):
        pass
    raise ValueError("its `tools` is not a list of tool schemas, each with a name")


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping) and find(first, ["role", "from"]) is not None


def _reply(answer: Any, whole: bool = False) -> str:
    """Of several right answers, the first. With `whole`, a list or an object is the reply."""
    if whole and isinstance(answer, Mapping | list | tuple):
        return json.dumps(answer, ensure_ascii=False, default=str)
    if isinstance(answer, Mapping):
        text = find(answer, ["text"])
        return json.dumps(answer, ensure_ascii=False, default=str) if text is None else _reply(text)
    if isinstance(answer, list | tuple):
        return _reply(answer[0]) if answer else ""
    return "" if is_blank(answer) else str(answer)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each schema the keys of all the others."""
    if not isinstance(value, Mapping):
        return value
    return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "default"}
