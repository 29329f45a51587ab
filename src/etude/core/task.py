"""Tasks, and the chat messages that their prompts are made of."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from etude.core.images import MARKER, Image

Message = dict[str, Any]
"""A chat message in OpenAI's shape: `role`, `content`, and perhaps `tool_calls` or `images`."""
RowKind = Literal["tasks", "chats", "pairs", "labels"]
"""What rows hold: tasks to play, examples for SFT, preference pairs, or replies with a label."""


@dataclass(frozen=True, slots=True)
class Task(Mapping[str, Any]):
    """One row of the user's data, with the prompt and the answer that were found in it.

    `task[name]` reads any column of the row, unchanged. `task["id"]`, `task["prompt"]` and
    `task["answer"]` also work when the row calls them otherwise.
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
        """Copy the lists and dicts. Other objects may not be copyable, so they are shared."""
        return Task(
            self.id,
            _copied(self.prompt),
            _copied(self.answer),
            _copied(self.row),
            self.images,
            _copied(self.history),
            _copied(self.tools),
        )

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


def is_picture(value: Any) -> bool:
    """Whether `value` is an `Image` or a Pillow image."""
    return isinstance(value, Image) or hasattr(value, "getbands")


def images_in(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    return [image for message in messages for image in message.get("images", ())]


def showing(message: Mapping[str, Any], images: Iterable[Image]) -> Message:
    """A copy of the message with these images. Those that its text does not mark go first."""
    images = list(images)
    if not images:
        return dict(message)
    unmarked = max(len(images) - message["content"].count(MARKER), 0)
    return {**message, "content": MARKER * unmarked + message["content"], "images": images}


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value
