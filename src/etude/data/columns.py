"""From a row to a task: its prompt, answer, images and id, under their usual names."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, suggest
from etude.core.images import Image
from etude.core.task import Message, Task, images_in
from etude.data.cells import Row, find, is_blank, key_of, plain
from etude.data.conversations import CHATS, as_prompt, from_transcript, unwrapped
from etude.data.draft import Draft, EnvColumns, join_named, join_usual, read_history, read_tools
from etude.data.images import as_images, holds_images, with_images
from etude.data.unread import unread_notices

log = logging.getLogger(__name__)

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
REPLIES = ("completion", "response", "output")


class Columns:
    """How rows become tasks for RL: the columns that the user named, and those that must be there.

    `notices` counts, for each thing that the user should be told, the rows that it is true of.
    """

    usual: Mapping[str, tuple[str, ...]] = USUAL
    teaches = False

    def __init__(
        self,
        named: Mapping[str, str | Sequence[str]] | None = None,
        required: Iterable[str] = (),
        preferred: Mapping[str, Iterable[str]] | None = None,
        env: EnvColumns | None = None,
    ) -> None:
        self.usual = {k: (*(preferred or {}).get(k, ()), *names) for k, names in self.usual.items()}
        self.notices: Counter[str] = Counter()
        self._env = env or EnvColumns()
        self._named = {k: str(name) for k, name in (named or {}).items() if k != "context"}
        context = (named or {}).get("context")
        self._context = [context] if isinstance(context, str) else context
        self._required = [*required, *(field for field, name in self._named.items() if name)]
        if "answer" in self._required:
            self.usual = {**self.usual, "answer": (*self.usual["answer"], *REPLIES)}

    def header_words(self) -> set[str]:
        """Names that mark a table's row as its header."""
        usual = (name for names in self.usual.values() for name in names)
        named = [*self._required, *self._named.values(), *(self._context or ())]
        return set(map(plain, [*named, *usual])) - {""}

    def task(
        self, row: Row, index: int, where: str, folder: Path = Path(), written: Row | None = None
    ) -> Task | None:
        """The row's task, or None for a row that is not to be learned from.

        Images' paths are relative to `folder`. `written` is the row without Arrow's padding.
        """
        try:
            fields = row if written is None else written
            fields = fields if "prompt" in self._named else unwrapped(fields)
            draft = Draft(fields, folder, self._env)
            id_ = draft.take(self._names("id"))
            images = self._images(draft.take(self._names("image")), folder)
            self._read_prompt(draft)
            is_task = self._read_answer(draft, row)
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from error
        except (TypeError, OSError, RecursionError) as error:
            raise InputError(f"{where} is malformed: {error!s:.200}.") from error
        self.notices.update(draft.notices)
        if not is_task:
            return None
        for name in self._required:
            if not self._has(draft, name):
                raise InputError(f"{where} {self._missing(row, name)}")
        prompt, history = draft.prompt, draft.history
        if isinstance(prompt, list):
            prompt, history = with_images(draft.conversation(), images), []
            images = images_in(prompt)
        if isinstance(id_, float) and id_.is_integer():  # as pandas makes a column with gaps
            id_ = int(id_)
        if not isinstance(id_, int | str):
            id_ = index if id_ is None else str(id_)
        task = Task(id_, prompt, draft.answer, row, tuple(images), history, draft.tools)
        if prompt is not None and self._context != [""]:
            self.notices.update(self._unread(draft, task))
        return task

    def report(self, name: str, rows: int) -> None:
        """Tell the user what was noticed in the source `name`, once all its rows are read."""
        for notice, rows_with_it in self.notices.items():
            log.warning("In %s, %d of %d rows: %s.", name, rows_with_it, rows, notice)

    def _unread(self, draft: Draft, task: Task) -> Iterator[str]:
        return unread_notices(draft, task, self.teaches)

    def _chat_columns(self) -> Iterable[str]:
        """Where a row with no prompt column may have its conversation."""
        return (*CHATS, "chosen", "text")

    def _has(self, draft: Draft, name: str) -> bool:
        if name in ("prompt", "answer"):
            return not is_blank(getattr(draft, name))
        return draft.take(self._names(name)) is not None

    def _read_prompt(self, draft: Draft) -> None:
        draft.prompt_key = plain(key_of(draft.row, self._names("prompt")) or "")
        cell = draft.take(self._names("prompt"))
        draft.prompt = as_prompt(cell, draft.folder, draft.prompt_key in CHATS)
        if draft.prompt is None and "prompt" not in self._named:
            self._read_other_chat(draft)
        draft.answer = draft.take(self._names("answer"))
        if draft.prompt is None:
            return
        if isinstance(draft.prompt, list) and self._context:
            first = next((m for m in draft.prompt if m["role"] == "user"), draft.prompt[0])
            first["content"] = join_named(draft, first["content"], self._context)
        elif isinstance(draft.prompt, str) and self._context is not None:
            draft.prompt = join_named(draft, draft.prompt, self._context)
        elif isinstance(draft.prompt, str):
            may_repeat = draft.prompt_key == "prompt" or "prompt" in self._named
            draft.prompt = join_usual(draft, draft.prompt, may_repeat)
        read_history(draft, self.teaches)
        read_tools(draft, self.teaches)

    def _read_other_chat(self, draft: Draft) -> None:
        """Read a row with no prompt column: ShareGPT's or Gemini's chat, or a preference pair."""
        for name in filter(draft.is_unused, self._chat_columns()):
            value = find(draft.row, [name])
            try:
                chat = from_transcript(value) or as_prompt(value, draft.folder, name in CHATS)
            except (ValueError, TypeError):
                if name in CHATS and (self.teaches or "prompt" in self._required):
                    raise
                continue  # the environment needs no prompt, and the column may be its own
            if isinstance(chat, list):
                draft.take([name])
                draft.prompt_key, draft.prompt = name, chat
                return

    def _read_answer(self, draft: Draft, row: Row) -> bool:
        """Set the answer, and say whether the row is a task."""
        stored = find(row, self._names("answer"))
        if stored is not None:
            draft.answer = stored  # a reward may count on every key being there, even as null
        chat = draft.prompt
        if not isinstance(chat, list) or len(chat) < 2 or chat[-1]["role"] != "assistant":
            return True
        if self._is_prefill(draft, chat[-1]):
            draft.notices.append(
                "A prompt ends with an assistant's message, which the model is shown and "
                "continues. If that is a worked answer, put the chat under `messages`"
            )
        else:
            last = chat.pop()
            if draft.answer is None:
                draft.answer = last["content"] or last.get("tool_calls", "")
        return True

    def _is_prefill(self, draft: Draft, last: Message) -> bool:
        """Whether a chat's last message begins the reply, as in TRL, and is no worked answer."""
        if "tool_calls" in last or not last["content"]:
            return False
        if last.get("prefix") is True:  # as Mistral's and DeepSeek's APIs mark it
            return True
        if draft.prompt_key != "prompt":
            return False
        if draft.answer is None:
            return "answer" not in self._required
        return not _gives_away(last["content"].strip(), draft.answer)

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
        remedy = f" Name the right one with env.columns.{field}=NAME." if field in USUAL else ""
        return f"has no {field} column. It has: {', '.join(map(str, row))}.{remedy}"


def _gives_away(text: str, answer: Any) -> bool:
    """Whether the text is a finished reply that states the answer."""
    is_finished = text.endswith((".", "!", "}", "$", ")", "]", "*", "</answer>"))
    for accepted in answer if isinstance(answer, list) else [answer]:
        stated = rf"(?<!\w){re.escape(str(accepted).strip())}" + (r"(?!\w)" if is_finished else "$")
        if not is_blank(accepted) and re.search(stated, text, re.I):
            return True
    return False
