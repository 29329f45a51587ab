"""Finding a row's prompt, answer, images and id under the names that people usually give them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, suggest
from etude.core.images import Image, images_in
from etude.core.task import Message, Task
from etude.data.messages import as_images, as_messages, holds_images, parsed, with_images
from etude.data.names import Row, find, is_blank, plain

USUAL = {
    "prompt": (
        "prompt",
        "messages",
        "question",
        "problem",
        "problem_text",  # Geometry3K
        "query",
        "instruction",
        "input",
    ),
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
    "image": ("decoded_image", "images", "image", "image_path"),
}


class Columns:
    """How rows become tasks: the columns that the user named, and those that must be there."""

    usual: Mapping[str, tuple[str, ...]] = USUAL

    def __init__(
        self,
        named: Mapping[str, str] | None = None,
        required: Iterable[str] = (),
        preferred: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        self.usual = {k: (*(preferred or {}).get(k, ()), *names) for k, names in self.usual.items()}
        self._named = dict(named or {})
        self._required = [*required, *(field for field, name in self._named.items() if name)]

    def header_words(self) -> set[str]:
        """Names that mark a table's row as its header."""
        usual = (name for names in self.usual.values() for name in names)
        return set(map(plain, [*self._required, *self._named.values(), *usual])) - {""}

    def task(self, row: Row, index: int, where: str, folder: Path = Path()) -> Task:
        """`folder` is what the paths of the row's images are relative to."""
        found = {field: find(row, self._names(field)) for field in {*USUAL, *self._required}}
        try:
            prompt, answer = self._exchange(found, row, folder)
            images = self._images(found["image"], folder)
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
        except (TypeError, OSError) as error:
            raise InputError(f"{where} is malformed: {error!s:.200}.") from error
        for field in self._required:
            if is_blank(answer if field == "answer" else found[field]):
                raise InputError(f"{where} {self._missing(row, field)}")
        if isinstance(prompt, list):
            prompt = with_images(prompt, images)
            images = images_in(prompt)
        if not isinstance(id_ := found["id"], int | str):
            id_ = index if id_ is None else str(id_)
        return Task(id_, prompt, answer, row, tuple(images))

    def _exchange(self, found: Row, row: Row, folder: Path) -> tuple[Any, Any]:
        """The prompt and the answer."""
        prompt, answer = as_prompt(found["prompt"], folder), found["answer"]
        if isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
            # A worked chat: its last reply is the answer, and must not be shown to the model.
            *prompt, last = prompt
            answer = last["content"] if answer is None else answer
        return prompt, answer

    def _images(self, value: Any, folder: Path) -> list[Image]:
        return as_images(value, folder) if "image" in self._named or holds_images(value) else []

    def _names(self, field: str) -> Iterable[str]:
        if field in self._named:
            return filter(None, [self._named[field]])
        return self.usual.get(field, [field])

    def _missing(self, row: Row, field: str) -> str:
        wanted = {plain(name) for name in self._names(field)}
        if empty := next((key for key in row if plain(key) in wanted), None):
            return f"has no {field}: its {empty!r} is empty. Fill it in, or remove the row."
        if field in self._named:
            name = self._named[field]
            return f"has no column {name!r} (env.columns.{field}). {suggest(name, map(str, row))}"
        mend = f" Name the right one with env.columns.{field}=NAME." if field in USUAL else ""
        return f"has no {field} column. It has: {', '.join(map(str, row))}.{mend}"


def as_prompt(value: Any, folder: Path) -> str | list[Message] | None:
    value = parsed(value)
    if value is None or isinstance(value, str):
        return value
    return str(value) if isinstance(value, int | float) else as_messages(value, folder)
