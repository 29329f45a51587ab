"""Rows of preferences: a chosen and a rejected reply to one prompt, or one reply with a label.

A row becomes a task whose prompt is all that its replies share. Its answer holds the messages that
follow, under `chosen`, `rejected` or both, and any `margin`.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.core.task import Message, Task
from etude.data.cells import Row, is_blank, plain
from etude.data.chats import is_taught, read_reply, with_weights
from etude.data.columns import REPLIES, USUAL, Columns
from etude.data.conversations import CHATS, from_transcript
from etude.data.draft import Draft
from etude.data.unread import unread_notices

log = logging.getLogger(__name__)

SIDES = ("chosen", "rejected")
LABELS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable", "chosen"), "chosen"),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad", "undesirable", "rejected"), "rejected"),
    **dict.fromkeys(("-1", "-1.0"), "rejected"),
}
MAX_MALFORMED = 0.05
"""Public sets have a few malformed rows, which are left out. More than this share is a mistake."""
MAX_NAMED = 20
"""How many rows are named for each fault."""


class Malformed(Exception):
    """A row that states no preference. Its message says why, and is the same for all such rows."""


class PairColumns(Columns):
    """How rows become pairs, for DPO and reward models."""

    usual = USUAL | {
        "prompt": (*USUAL["prompt"], *CHATS),
        "chosen": ("chosen", "chosen_response", "preferred_output", "response_j", "preferred"),
        "rejected": ("rejected", "rejected_response", "non_preferred_output", "response_k"),
    }
    teaches = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._required = [name for name in self._required if name not in (*SIDES, "label")]
        self._sides = [plain(name) for side in SIDES for name in self._names(side)]
        self._malformed: dict[str, list[str]] = defaultdict(list)

    def task(
        self, row: Row, index: int, where: str, folder: Path = Path(), written: Row | None = None
    ) -> Task | None:
        try:
            return super().task(row, index, where, folder, written)
        except Malformed as fault:
            self._malformed[str(fault)].append(where)
            return None

    def report(self, name: str, rows: int) -> None:
        super().report(name, rows)
        malformed, self._malformed = self._malformed, defaultdict(list)
        count = sum(map(len, malformed.values()))
        named = "".join(_naming_rows(fault, places, name) for fault, places in malformed.items())
        if count > MAX_MALFORMED * rows:
            raise InputError(
                f"In {name}, {count:,} of {rows:,} rows state no preference. Mend or remove them, "
                f"or name the right columns under env.columns.{named}"
            )
        if count:
            log.warning("In %s, %d of %d rows are left out.%s", name, count, rows, named)

    def _chat_columns(self) -> Iterable[str]:
        return self._sides

    def _unread(self, draft: Draft, task: Task) -> Iterator[str]:
        return unread_notices(draft, task, teaches=False)

    def _read_answer(self, draft: Draft, row: Row) -> bool:
        replies = self._read_replies(draft, row)
        if draft.prompt is None:
            if set(map(plain, row)) & set(map(plain, self._names("prompt"))):
                raise Malformed("the prompt is missing")
            raise ValueError(
                f"it {self._missing(row, 'prompt')} Without one, the replies must be whole chats"
            )
        if (chat := from_transcript(draft.prompt)) and not chat[-1]["content"]:
            draft.prompt = chat[:-1]  # it ends with "Assistant:"
        opening = _opening(draft, replies.values())
        chats = {
            side: _whole_chat(draft, opening, reply, self._sides) for side, reply in replies.items()
        }
        shared = _prompt_length(chats, opening)
        draft.answer = {side: with_weights(chat[shared:]) for side, chat in chats.items()}
        for side, messages in draft.answer.items():
            if is_blank(messages[0]["content"]) and not _says_more(messages[0]):
                raise Malformed(f"the {side} reply is empty")
            if not any(map(is_taught, messages)):
                raise Malformed(f"the {side} reply has no turn to learn from")
        prompt = next(iter(chats.values()))[:shared]
        if not isinstance(draft.prompt, str) or prompt != opening:
            draft.prompt, draft.history = prompt, []
        if (margin := draft.take(["margin"])) is not None:
            draft.answer["margin"] = _margin(margin)
        return True

    def _read_replies(self, draft: Draft, row: Row) -> dict[str, list[Message]]:
        """Each side's messages, which may repeat the prompt."""
        if not self._is_pair(row):
            raise ValueError(
                "it has no `chosen` and `rejected` columns, but "
                f"{', '.join(map(str, row))}. Name them with env.columns.chosen and "
                "env.columns.rejected. For single replies with a label, use algorithm.name = 'kto'"
            )
        return {side: self._read_side(draft, side, self._names(side)) for side in SIDES}

    def _is_pair(self, row: Row) -> bool:
        return any(plain(key) == name.partition(".")[0] for key in row for name in self._sides)

    def _read_side(self, draft: Draft, side: str, names: Iterable[str]) -> list[Message]:
        cell = draft.take(names)
        if cell is None:
            raise Malformed(f"the {side} reply is missing")
        reply = read_reply(draft, cell, "chosen")
        return [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply


class LabelColumns(PairColumns):
    """How rows become good and bad replies, for KTO. A pair gives one of each."""

    usual = PairColumns.usual | {"label": ("label", "kto_tag"), "answer": (*REPLIES, "reply")}

    def _read_replies(self, draft: Draft, row: Row) -> dict[str, list[Message]]:
        has_label = bool(set(map(plain, row)) & set(map(plain, self._names("label"))))
        if self._is_pair(row) and not (has_label and draft.answer is not None):
            return super()._read_replies(draft, row)
        if not has_label:
            raise ValueError(
                f"it has no `label` column, but {', '.join(map(str, row))}. Name the one that is "
                "true for a good reply with env.columns.label"
            )
        side = LABELS.get(str(draft.take(self._names("label"))).strip().lower())
        if side is None:
            raise Malformed("the label is neither true nor false")
        chat = draft.prompt
        ends_in_reply = isinstance(chat, list) and chat[-1]["role"] == "assistant"
        if draft.answer is None and ends_in_reply and draft.prompt_key != "prompt":
            return {side: draft.conversation()[-1:]}
        return {side: self._read_side(draft, side, self._names("answer"))}


def _naming_rows(fault: str, places: Sequence[str], source: str) -> str:
    shown = (place.removeprefix(f"{source}, ") for place in places[:MAX_NAMED])
    more = f", and {len(places) - MAX_NAMED:,} more" if len(places) > MAX_NAMED else ""
    return f"\n  {fault.capitalize()}: {'; '.join(shown)}{more}."


def said(message: Message) -> tuple[Any, ...]:
    """A message's text and calls, without the ids and white space that tell no replies apart."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    thought = (message.get("reasoning_content") or "").strip()
    return message["role"], message["content"].strip(), thought, calls


def _shown(message: Message) -> tuple[Any, ...]:
    return said(message), [image.digest for image in message.get("images", ())]


def _says_more(message: Message) -> bool:
    return "tool_calls" in message or "reasoning_content" in message


def _opening(draft: Draft, replies: Iterable[list[Message]]) -> list[Message]:
    """The row's prompt. A chat that was taken for it may end with one of the replies."""
    *earlier, last = opening = draft.conversation()
    if last["role"] != "assistant":
        return opening
    if any(_shown(last) == _shown(reply[-1]) for reply in replies):
        return earlier
    if draft.prompt_key != "prompt" or "tool_calls" in last:
        raise Malformed("the prompt already ends with another reply")
    return opening


def _whole_chat(
    draft: Draft, opening: list[Message], reply: list[Message], sides: Collection[str]
) -> list[Message]:
    """A side's conversation from its beginning. `sides` names the columns that hold replies."""
    first, *rest = reply
    if first["role"] == "assistant" and opening and opening[-1]["role"] == "assistant":
        *earlier, begun = opening  # the prompt begins the reply, as in TRL
        whole = first | {"content": begun["content"] + first["content"]}
        return [*earlier, whole | {"prefill": begun["content"]}, *rest]
    is_from_a_side = draft.prompt_key in sides
    start = next((message for message in opening if message["role"] != "system"), None)
    if first["role"] in ("assistant", "tool") and not (start and _shown(start) == _shown(first)):
        if is_from_a_side and not (start and start["role"] == "user"):
            raise Malformed("the two chats have different prompts")
        return [*opening, *reply]
    asked = [m["content"].strip() for m in opening if m["role"] == "user" and not is_from_a_side]
    if not all(any(text in message["content"] for message in reply) for text in asked):
        raise Malformed("a reply's chat has a different prompt from the row's")
    has_system = opening and opening[0]["role"] == "system" and first["role"] != "system"
    if has_system and (draft.history or not is_from_a_side):
        return [opening[0], *reply]
    return reply


def _prompt_length(chats: dict[str, list[Message]], opening: list[Message]) -> int:
    """How many messages come before the first reply in which the chats differ."""
    if len(chats) == 1:
        (chat,) = chats.values()
        start = len(opening) - any(message["role"] == "assistant" for message in opening[-1:])
        replies = (i for i in range(start, len(chat)) if chat[i]["role"] == "assistant")
        shared = next(replies, len(chat))
    else:
        chosen, rejected = ([_shown(message) for message in chats[side]] for side in SIDES)
        if chosen == rejected:
            raise Malformed("the two replies are equal")
        pairs = enumerate(zip(chosen, rejected, strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(chosen), len(rejected)))
    for side, chat in chats.items():
        if shared == len(chat):
            raise Malformed(f"the {side} chat ends before a reply of its own")
    if any(chat[shared]["role"] != "assistant" for chat in chats.values()):
        raise Malformed("the two chats have different prompts")
    if not shared:
        raise Malformed("nothing comes before the replies")
    return shared


def _margin(value: Any) -> float:
    try:
        margin = float(value)
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise Malformed("the margin is not a number")
    return margin
