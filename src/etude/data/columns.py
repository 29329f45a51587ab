"""Finding a row's prompt, answer and id under the names that people usually give them."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from etude.core.errors import InputError, suggest
from etude.core.task import Message, Task

USUAL = {
    "prompt": ("prompt", "messages", "question", "problem", "query", "instruction", "input"),
    "answer": (
        "answer",
        "answers",
        "final_answer",
        "ground_truth",
        "reward_model.ground_truth",  # verl
        "reward_spec.ground_truth",  # SkyRL
        "solution",
        "target",
    ),
    "id": ("id", "task_id", "unique_id", "uid"),
}
ROLES = ("system", "developer", "user", "assistant", "tool")
Row = Mapping[str, Any]


@lru_cache(maxsize=4096)
def plain(name: object) -> str:
    """A column's name without regard to case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value != value or (isinstance(value, list) and not value)


def find(row: Row, names: Iterable[str]) -> Any:
    """The first value under one of `names` that is not blank. A dot reaches into an object."""
    keys = {plain(key): key for key in reversed(list(row))}
    for name in names:
        key = name if name in row else keys.get(plain(name))
        value = None if key is None else row[key]
        outer, _, inner = name.partition(".")
        if key is None and inner and isinstance(nested := find(row, [outer]), Mapping):
            value = find(nested, [inner])
        if not is_blank(value):
            return value
    return None


class Columns:
    """How rows become tasks: the columns that the user named, and those that must be there."""

    def __init__(self, named: Mapping[str, str] | None = None, required: Iterable[str] = ()):
        self._named = dict(named or {})
        self._required = [*required, *self._named]

    def header_words(self) -> set[str]:
        """Names that mark a table's row as its header."""
        names = [*self._required, *self._named.values(), *(n for v in USUAL.values() for n in v)]
        return set(map(plain, names))

    def task(self, row: Row, index: int, where: str) -> Task:
        found = {field: find(row, self._names(field)) for field in {*USUAL, *self._required}}
        prompt, answer, id_ = _prompt(found["prompt"], where), found["answer"], found["id"]
        if isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            # A worked chat: its last reply is the answer, and must not be shown to the model.
            *prompt, last = prompt
            answer = last["content"] if answer is None else answer
        for field in self._required:
            if is_blank(answer if field == "answer" else found[field]):
                raise InputError(f"{where} {self._missing(row, field)}")
        if not isinstance(id_, int | str):
            id_ = index if id_ is None else str(id_)
        return Task(id_, prompt, answer, row)

    def _names(self, field: str) -> Iterable[str]:
        return [self._named[field]] if field in self._named else USUAL.get(field, [field])

    def _missing(self, row: Row, field: str) -> str:
        wanted = {plain(name) for name in self._names(field)}
        if empty := next((key for key in row if plain(key) in wanted), None):
            return f"has no {field}: its {empty!r} is empty. Fill it in, or remove the row."
        if field in self._named:
            name = self._named[field]
            return f"has no column {name!r} (env.columns.{field}). {suggest(name, map(str, row))}"
        mend = f" Name the right one with env.columns.{field}=NAME." if field in USUAL else ""
        return f"has no {field} column. It has: {', '.join(map(str, row))}.{mend}"


def _prompt(value: Any, where: str) -> str | list[Message] | None:
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"(role|content)"\s*:', value):
        try:  # a conversation in a table's cell
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{where}: its conversation is not valid JSON ({error}).") from error
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return str(value)
    try:
        return as_messages(value)
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from error


def as_messages(value: Any) -> list[Message]:
    """Text, a message or a list of messages, as a checked list of messages with text content."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    messages = []
    for given in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(given, Mapping):
            raise ValueError(f"expected text or messages with role and content, not {given!r:.60}")
        role, content = find(given, ["role"]), find(given, ["content"])
        if plain(role) not in ROLES:
            raise ValueError(f"a message's role is {role!r}, not one of {', '.join(ROLES)}")
        if isinstance(content, list):
            if not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
                raise ValueError("a message has a part that is not text, and only text is served")
            content = "".join(part["text"] for part in content)
        if content is None and not {"content", "tool_calls"} & set(map(plain, given)):
            raise ValueError(f"a {role} message has no content")
        rest = {
            k: v for k, v in given.items() if v is not None and plain(k) not in ("role", "content")
        }
        if "tool_calls" in rest:
            rest["tool_calls"] = [_tool_call(call) for call in rest["tool_calls"]]
        text = (given.get("content") or "") if content is None else content
        messages.append({"role": plain(role), "content": str(text), **rest})
    return messages


def _tool_call(call: Any) -> dict[str, Any]:
    """OpenAI writes a call's arguments as JSON text. Templates want the object."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise ValueError(f"a tool call has no name: {call!r:.60}")
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a tool call's arguments are not valid JSON ({error})") from error
    named = {"id": call["id"]} if call.get("id") else {}
    return {
        **named,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }
