"""Episodes as a run folder has them. One is addressed by its step, its kind and its line."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from etude.core.episode import thread_name
from etude.dashboard.shelf import Missing, Place

FOLDERS = ("episodes", "eval_episodes")
GROUP = re.compile(rb'\{"step": \d+, "group": (\d+),')
FIRST = "agent"
"""The role of an episode in which nobody spoke."""
DAMAGE = (ValueError, LookupError, TypeError, RecursionError, OverflowError)


class Speaker(BaseModel):
    role: str = FIRST


class Turn(Speaker):
    model_config = ConfigDict(extra="allow")

    policy: str = "default"
    text: str = ""
    branch: int = 0
    start: int = 0
    end: int = 0
    logprobs: list[float | None] = []
    reward: float | None = 0
    advantage: float | None = None
    trained: bool = False
    message: int = 0
    thread: int = 0


class Heading(BaseModel):
    """What the index needs. The tokens, which are most of a line, are not read."""

    group: int = Field(0, ge=0, lt=1 << 40)
    task_id: int | str
    part: str | None = None
    reward: float | None
    messages: list[dict[str, Any]]
    conversations: dict[str, list[dict[str, Any]]] = {}
    rewards: dict[str, float | None] = {}
    error: str | None = None
    turns: Sequence[Speaker] = []

    @property
    def task(self) -> str:
        name = f"{self.part}/{self.task_id}" if self.part else str(self.task_id)
        return name.encode(errors="backslashreplace").decode()

    @property
    def roles(self) -> list[str]:
        """Those that spoke."""
        return list(dict.fromkeys(turn.role for turn in self.turns))

    def text(self) -> str:
        threads = self.conversations.values() or [self.messages]
        return "\n".join([*(_whole(m) for thread in threads for m in thread), self.error or ""])


class Record(Heading):
    turns: list[Turn] = []
    branches: list[list[int]] = []
    metrics: dict[str, float | None] = {}
    truncated: bool = False
    skipped: bool = False
    tools: list[dict[str, Any]] = []

    @property
    def role(self) -> str:
        return next(iter(self.rewards), self.turns[0].role if self.turns else FIRST)

    def threads(self) -> dict[str, list[dict[str, Any]]]:
        return self.conversations or {self.role: self.messages}

    def turns_of(self, thread: str) -> dict[int, int]:
        """From a message's place to its turn's."""
        own = (i for i, t in enumerate(self.turns) if thread_name(t.role, t.thread) == thread)
        return {self.turns[i].message: i for i in own}

    def reward_of(self, role: str) -> float | None:
        return self.rewards.get(role, self.reward if role == self.role else None)

    def advantage_of(self, role: str) -> float | None:
        """The mean over the role's tokens."""
        pairs = [(t.advantage, t.end - t.start) for t in self.turns if t.role == role]
        sized = [(value, size) for value, size in pairs if value is not None and size > 0]
        return sum(v * n for v, n in sized) / sum(n for _, n in sized) if sized else None

    def row(self, role: str | None = None) -> dict[str, Any]:
        """For a list, as one role saw it."""
        role = role or self.role
        messages, turns = self.threads().get(role, []), self.turns_of(role)
        first, last = min(turns, default=len(messages)), max(turns, default=-1)
        asked = [message for message in messages[:first] if message.get("role") == "user"]
        return {
            "task": self.task,
            "group": self.group,
            "reward": self.reward_of(role),
            "advantage": self.advantage_of(role),
            "turns": len(self.turns),
            "prompt": text_of(asked[-1])[:300] if asked else "",
            "reply": text_of(messages[last])[:300] if 0 <= last < len(messages) else "",
            "truncated": self.truncated,
            "error": self.error,
        }


def _whole(message: dict[str, Any]) -> str:
    """With its thinking, and with a call's lines as lines and not as escapes."""
    text = text_of(message)
    if message.get("tool_calls"):
        text = re.sub(r"(?<!\\)\\[nt]", "\n", text)
    return f"{thought}\n{text}" if (thought := message.get("reasoning_content")) else text


def text_of(message: dict[str, Any]) -> str:
    text, calls = str(message.get("content") or ""), message.get("tool_calls")
    return " ".join(filter(None, [text, *map(written, calls)])) if isinstance(calls, list) else text


def written(call: Any) -> str:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict):
        return str(call)
    return f"{function.get('name')}({json.dumps(function.get('arguments'), ensure_ascii=False)})"


def file_of(step: int, evaluation: bool) -> str:
    return f"{FOLDERS[evaluation]}/step-{step:06}.jsonl"


def parse(line: bytes) -> Record:
    """Through `json`, which unlike pydantic's parser takes half of a character."""
    return Record.model_validate(json.loads(line))


def record_at(place: Place, step: int, evaluation: bool, line: int) -> Record:
    with place.open(name := file_of(step, evaluation)) as file:
        try:
            return parse(next(islice(file, line, None)))
        except (StopIteration, *DAMAGE):
            raise Missing(f"Line {line + 1} of {name} is missing or damaged.") from None


def group_at(place: Place, step: int, evaluation: bool, group: int) -> Iterator[tuple[int, Record]]:
    """With their lines. Damaged ones are left out."""
    with place.open(file_of(step, evaluation)) as file:
        for line, text in enumerate(file):
            if (found := GROUP.match(text)) is None or int(found[1]) == group:
                try:
                    if (record := parse(text)).group == group:
                        yield line, record
                except DAMAGE:
                    continue
