"""Episodes as a run folder has them. One is addressed by its step, its kind and its line."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from etude.core.episode import thread_name
from etude.dashboard.registry import Missing, RunLocation

FOLDERS = ("episodes", "eval_episodes")
GROUP = re.compile(rb'\{"step": \d+, "group": (\d+),')
DEFAULT_ROLE = "agent"
"""The role of an episode in which nobody spoke."""
SHORT = 80
"""A tool's argument that is longer than this gets lines of its own."""
DAMAGE = (ValueError, LookupError, TypeError, RecursionError, OverflowError)


class TurnHeader(BaseModel):
    role: str = DEFAULT_ROLE
    start: int = 0
    end: int = 0
    advantage: float | None = None


class StoredTurn(TurnHeader):
    model_config = ConfigDict(extra="allow")

    policy: str = "default"
    text: str = ""
    branch: int = 0
    logprobs: list[float | None] = []
    reward: float | None = 0
    trained: bool = False
    message: int = 0
    thread: int = 0


class EpisodeHeader(BaseModel):
    """The part of an episode that the index needs. Tokens, most of a line, are not read."""

    group: int = Field(0, ge=0, lt=1 << 40)
    task_id: int | str
    part: str | None = None
    reward: float | None
    messages: list[dict[str, Any]]
    conversations: dict[str, list[dict[str, Any]]] = {}
    rewards: dict[str, float | None] = {}
    error: str | None = None
    turns: Sequence[TurnHeader] = []

    @property
    def task(self) -> str:
        name = f"{self.part}/{self.task_id}" if self.part else str(self.task_id)
        return name.encode(errors="backslashreplace").decode()

    @property
    def roles(self) -> list[str]:
        """The roles that spoke."""
        return list(dict.fromkeys(turn.role for turn in self.turns))

    @property
    def role(self) -> str:
        return next(iter(self.rewards), self.turns[0].role if self.turns else DEFAULT_ROLE)

    def advantage_of(self, role: str) -> float | None:
        """The mean over the role's tokens."""
        pairs = [(t.advantage, t.end - t.start) for t in self.turns if t.role == role]
        sized = [(value, size) for value, size in pairs if value is not None and size > 0]
        return sum(v * n for v, n in sized) / sum(n for _, n in sized) if sized else None

    def text(self) -> str:
        threads = self.conversations.values() or [self.messages]
        return "\n".join([*(_full_text(m) for thread in threads for m in thread), self.error or ""])


class StoredEpisode(EpisodeHeader):
    """A whole stored episode, with a default for whatever the page can do without."""

    turns: list[StoredTurn] = []
    branches: list[list[int]] = []
    metrics: dict[str, float | None] = {}
    truncated: bool = False
    skipped: bool = False
    tools: list[dict[str, Any]] = []

    def threads(self) -> dict[str, list[dict[str, Any]]]:
        return self.conversations or {self.role: self.messages}

    def turns_of(self, thread: str) -> dict[int, int]:
        """For each reply in a conversation, from its message's index to its turn's."""
        return {
            turn.message: i
            for i, turn in enumerate(self.turns)
            if thread_name(turn.role, turn.thread) == thread
        }

    def reward_of(self, role: str) -> float | None:
        return self.rewards.get(role, self.reward if role == self.role else None)

    def transcript(self) -> str:
        """Each message after who spoke it. Several conversations each come under their name."""
        threads, lines = self.threads(), []
        for name, messages in threads.items():
            if len(threads) > 1:
                lines.append(f"[{name}]")
            lines += [f"{message.get('role')}: {_full_text(message)}" for message in messages]
        return "\n".join(lines)

    def row(self, role: str | None = None) -> dict[str, Any]:
        """The episode's row in a list, as one role saw it."""
        role = role or self.role
        messages, turns = self.threads().get(role, []), self.turns_of(role)
        first, last = min(turns, default=len(messages)), max(turns, default=-1)
        prompts = [message for message in messages[:first] if message.get("role") == "user"]
        return {
            "task": self.task,
            "group": self.group,
            "role": role,
            "reward": self.reward_of(role),
            "advantage": self.advantage_of(role),
            "turns": len(self.turns),
            "prompt": text_of(prompts[-1])[:300] if prompts else "",
            "reply": text_of(messages[last])[:300] if 0 <= last < len(messages) else "",
            "truncated": self.truncated,
            "error": self.error,
        }


def _full_text(message: dict[str, Any]) -> str:
    """A message's text with its thinking and its tool calls, whose newlines are not escaped."""
    parts = [message.get("reasoning_content"), message.get("content")]
    calls = message.get("tool_calls")
    if isinstance(calls, list):
        for head, blocks in map(format_call, calls):
            parts += [head, *(f"{name}:\n{text}" for name, text in blocks)]
    return "\n".join(str(part) for part in parts if part)


def text_of(message: dict[str, Any]) -> str:
    """A message on one line, with its tool calls."""
    text, calls = str(message.get("content") or ""), message.get("tool_calls")
    return (
        " ".join(filter(None, [text, *map(_call_text, calls)])) if isinstance(calls, list) else text
    )


def _call_text(call: Any) -> str:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return str(call)
    return f"{function.get('name')}({json.dumps(function.get('arguments'), ensure_ascii=False)})"


def format_call(call: Any) -> tuple[str, list[tuple[str, str]]]:
    """A call on one line; or, if it holds code or long text, its name and each argument as text."""
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return str(call), []
    arguments = function.get("arguments")
    if isinstance(arguments, str):  # as OpenAI's API has them
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not _holds_text(arguments):
        return f"{function.get('name')}({json.dumps(arguments, ensure_ascii=False)})", []
    return str(function.get("name")), list(_blocks(arguments, ""))


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and (len(value) > SHORT or bool(re.search(r'[\n\t"\\]', value)))


def _blocks(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield path or "arguments", value
    elif not _holds_text(value):
        yield path, json.dumps(value, ensure_ascii=False)
    else:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _blocks(item, f"{path}.{key}" if path else str(key))


def file_of(step: int, evaluation: bool) -> str:
    return f"{FOLDERS[evaluation]}/step-{step:06}.jsonl"


def parse(line: bytes) -> StoredEpisode:
    """Parse a line with `json`, which unlike pydantic's parser takes a lone surrogate."""
    return StoredEpisode.model_validate(json.loads(line))


def address_of(row: Any) -> dict[str, Any]:
    """The step, kind and line of the episode at a row of the index."""
    return {"step": row["place"] // 2, "evaluation": row["place"] % 2, "line": row["line"]}


def read(
    location: RunLocation, rows: Iterable[Any]
) -> Iterator[tuple[dict[str, Any], StoredEpisode | None]]:
    """The episodes at rows of the index, with None where a file has changed since it was read."""
    for place, file_rows in groupby(rows, lambda row: row["place"]):
        try:
            file = location.open(file_of(place // 2, place % 2))
        except Missing:
            yield from ((address_of(row), None) for row in file_rows)
            continue
        with file:
            for row in file_rows:
                file.seek(row["offset"])
                try:
                    record = parse(file.readline())
                except DAMAGE:
                    record = None
                yield address_of(row), record


def record_at(location: RunLocation, step: int, evaluation: bool, line: int) -> StoredEpisode:
    name = file_of(step, evaluation)
    with location.open(name) as file:
        try:
            return parse(next(islice(file, line, None)))
        except (StopIteration, *DAMAGE):
            raise Missing(f"Line {line + 1} of {name} is missing or damaged.") from None


def group_at(
    location: RunLocation, step: int, evaluation: bool, group: int
) -> Iterator[tuple[int, StoredEpisode]]:
    """A group's episodes with their line numbers. Damaged ones are left out."""
    with location.open(file_of(step, evaluation)) as file:
        for line, text in enumerate(file):
            start = GROUP.match(text)
            if start and int(start[1]) != group:  # which saves parsing most lines
                continue
            try:
                record = parse(text)
            except DAMAGE:
                continue
            if record.group == group:
                yield line, record
