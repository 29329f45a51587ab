"""A task: one row of the user's data, and the prompt and answer that were found in it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from etude.core.images import Image, showing

Message = dict[str, Any]
"""A chat message in OpenAI's shape: `role`, `content`, and perhaps `tool_calls` or `images`."""


@dataclass(frozen=True, slots=True)
class Task(Mapping[str, Any]):
    """`task[name]` reads any column of the row, unchanged.

    `task["id"]`, `task["prompt"]` and `task["answer"]` also work when the row calls them otherwise.
    """

    id: int | str = 0
    prompt: str | list[Message] | None = None
    answer: Any = None
    row: Mapping[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()
    history: list[Message] = field(default_factory=list)
    """What comes before a prompt that is plain text: a system message, and earlier turns."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas of the row's tools, in OpenAI's shape."""

    @property
    def messages(self) -> list[Message]:
        """The prompt as a conversation: a copy that the caller may change."""
        if isinstance(self.prompt, str) or (self.prompt is None and self.images):
            return self.asking(self.prompt or "")
        return [dict(message) for message in self.prompt or []]

    def asking(self, text: str) -> list[Message]:
        """The task's history, after which the user shows its images and says `text`."""
        return [*map(dict, self.history), showing({"role": "user", "content": text}, self.images)]

    def copy(self) -> "Task":
        """With its own lists and dicts. Other objects, which may not be copyable, are shared."""
        prompt, answer, row = map(_copied, (self.prompt, self.answer, self.row))
        history, tools = _copied(self.history), _copied(self.tools)
        return Task(self.id, prompt, answer, row, self.images, history, tools)

    def __getitem__(self, name: str) -> Any:
        if name in self.row:
            return self.row[name]
        if name in ("id", "prompt", "answer") and getattr(self, name) is not None:
            return getattr(self, name)
        raise KeyError(f"task {self.id} has no column {name!r}; it has {', '.join(self.row)}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.row)

    def __len__(self) -> int:
        return len(self.row)

    def __bool__(self) -> bool:
        return True


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value
