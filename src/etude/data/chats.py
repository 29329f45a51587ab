"""Rows for SFT, and how much of each is taught. A fault is a ValueError.

A whole chat becomes a task with no answer, whose messages have weights. Any other row has its reply
as its answer.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import Any

from etude.core.errors import InputError
from etude.core.task import Message, Task
from etude.data import choices
from etude.data.blocks import as_text, is_surely_block
from etude.data.cells import Row, find, is_blank, key_of, nested, plain
from etude.data.columns import REPLIES, USUAL, Columns
from etude.data.conversations import CHATS, as_prompt, from_transcript
from etude.data.draft import Draft, options_of
from etude.data.messages import as_messages, is_message, parsed
from etude.data.tool_schemas import calls_in

WHOLE_REPLIES = (*REPLIES, "reply", "chosen", "preferred_output", "chosen_response")
"""Columns that hold all that is said, so that a list in one is no list of right answers."""
THOUGHTS = (
    *("reasoning_content", "reasoning", "reasoning_trace", "thinking", "thought"),
    *("chain_of_thought", "cot", "complex_cot"),
)
ROW_WEIGHTS = ("weight", "weights", "loss_weight", "sample_weight", "loss_mask")
WEIGHTS = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable"),
)
MASKS = ("mask", "masked")
SPANS = ("train_detail", "training_detail")
"""Axolotl's, which teach a part of a message."""


class ChatColumns(Columns):
    """How rows become examples for SFT."""

    usual = USUAL | {
        "prompt": (*CHATS[:3], *USUAL["prompt"]),
        "answer": (*WHOLE_REPLIES, "solution", *USUAL["answer"]),
    }
    teaches = True

    def _read_answer(self, draft: Draft, row: Row) -> bool:
        if draft.prompt is None:
            advice = ""
            if find(row, ["text"]) is not None:
                advice = " SFT teaches replies, so split `text` into `prompt` and `completion`."
            raise ValueError(f"it {self._missing(row, 'prompt')}{advice}".rstrip("."))
        key = key_of(draft.row, self._names("answer")) or ""
        if plain(key) != "label" and _is_undesirable(draft):
            return False
        for name in filter(draft.is_unused, ROW_WEIGHTS):
            if str(draft.take([name])).lower() not in ("1", "1.0", "true"):
                draft.notices.append(
                    f"{name!r} is not read. Give a `weight` to each reply's message"
                )
        answer = draft.answer
        draft.answer = None
        draft.history = _untaught(draft.history)
        reply = read_reply(draft, answer, plain(key))
        if isinstance(draft.prompt, list) and draft.prompt[-1]["role"] == "assistant":
            chat = _ending_in_a_reply(draft, reply, key)
        elif isinstance(reply, list):
            chat = _followed_by(draft, reply)
        elif not is_blank(reply):
            thought = _thought(draft, reply)
            draft.answer = f"<think>\n{thought}\n</think>\n\n{reply}" if thought else reply
            return True
        else:
            chat = draft.conversation()
        draft.prompt = with_weights(chat)
        draft.history = []
        if not any(map(is_taught, draft.prompt[1:])):
            raise ValueError(
                "it has no assistant turn to learn from. A row for SFT is a chat with an "
                "assistant's reply, or a prompt and an answer (env.columns.answer names its column)"
            )
        return True


def _is_undesirable(draft: Draft) -> bool:
    """Whether the row shows what not to say, as KTO's data does."""
    label = str(draft.take(["kto_tag", "label"])).strip().lower()
    if label not in ("false", "0", "0.0"):
        return False
    is_kto = draft.prompt_key in CHATS or find(draft.row, ["kto_tag", "completion"]) is not None
    if is_kto and label == "false":
        draft.notices.append("The reply is labelled false, as in KTO's data, so it is not taught")
        return True
    draft.notices.append(
        f"The label is {label}, which is taken for a class, so the reply is taught. KTO's data has "
        "a `completion`, and a label of false"
    )
    return False


def read_reply(draft: Draft, answer: Any, column: str) -> str | list[Message]:
    """The row's reply: text, or messages where it is more than text."""
    value = nested(answer)
    with suppress(LookupError, TypeError):
        value = value["choices"][0]["message"]  # a logged response of OpenAI's API
    items = value if isinstance(value, list) and value else [value]
    # A reply may well be JSON text, and then one object is no block, nor any other message.
    is_text = isinstance(answer, str)
    may_be_parts = not is_text or isinstance(value, list) or _is_reply(value)
    if may_be_parts and (is_message(items[0]) or (_has_speaker(items[0]) and not is_text)):
        return as_messages(items, draft.folder)
    if column == "chosen" and (chat := from_transcript(answer)):
        return chat
    if may_be_parts and all(map(is_surely_block, items)):
        return as_messages({"role": "assistant", "content": items}, draft.folder)
    if calls := calls_in(value, draft.tools):
        return [{"role": "assistant", "content": "", "tool_calls": calls}]
    if column in WHOLE_REPLIES:
        text = "" if is_blank(answer) else as_text(answer)
    else:
        text = _first_answer(value if column == "answers" and value else answer)
        text = _as_letter(draft, answer) or text
    if calls := nested(draft.take(["tool_calls", "function_call"])):
        return as_messages({"role": "assistant", "content": text, "tool_calls": calls})
    return text


def solution_of(task: Task, column: str | None) -> list[Message]:
    """A task's worked solution, which is text or messages, from its first reply on.

    It can name no file, since a service reads it from a row that a user has sent.
    """
    cell = parsed(find(task, [column])) if column else None
    if cell is None:
        return []
    if not is_message(cell[0] if isinstance(cell, list) else cell):
        return [{"role": "assistant", "content": as_text(cell)}]
    try:
        messages = as_messages(cell, None)
    except ValueError as error:
        raise InputError(f"The {column!r} of task {task.id} is malformed: {error}.") from error
    return list(dropwhile(lambda message: message["role"] != "assistant", messages))


def _is_reply(value: Any) -> bool:
    return is_message(value) and value.get("role") == "assistant"


def _has_speaker(item: Any) -> bool:
    """Whether it is meant as a message, though its role may be mistyped."""
    shapes = {"role", "content"}, {"from", "value"}
    return isinstance(item, Mapping) and any(keys == item.keys() for keys in shapes)


def _first_answer(answer: Any) -> str:
    """The answer as text, or the first of several right ones."""
    if isinstance(answer, Mapping):
        text = find(answer, ["text"])
        return as_text(answer) if text is None else _first_answer(text)
    if isinstance(answer, list | tuple):
        return _first_answer(answer[0]) if answer else ""
    return "" if is_blank(answer) else str(answer)


def _as_letter(draft: Draft, answer: Any) -> str | None:
    """The letter of an answer that is an index, since options are shown with letters."""
    if not str(answer).isdecimal() or not isinstance(draft.prompt, str):
        return None
    options = options_of(draft.row)
    if not options or not (draft.env.has("choices") or choices.shown(options) in draft.prompt):
        return None
    is_an_option = str(answer) in options.values()
    if is_an_option and (isinstance(answer, str) or int(answer) >= len(options)):
        return None
    return choices.right_letter(draft.row, options, answer)


def _thought(draft: Draft, reply: str) -> str:
    """Thinking that has a column of its own, unless the reply already holds it."""
    names = list(filter(draft.is_unused, THOUGHTS))
    thought = find(draft.row, names)
    # One word is a setting, such as an effort of "high".
    if not isinstance(thought, str) or (thought.strip().isascii() and thought.strip().isalpha()):
        return ""
    if reply.lstrip().startswith("<think>"):
        return ""
    draft.take(names)
    thought = thought.strip().removeprefix("<think>").removesuffix("</think>").strip()
    return "" if thought in reply else thought


def _followed_by(draft: Draft, reply: list[Message]) -> list[Message]:
    """The prompt as context, and then the reply. A `chosen` chat may repeat the prompt."""
    if reply[0]["role"] in ("assistant", "tool"):
        if "reasoning_content" not in reply[0]:
            thought = _thought(draft, reply[0]["content"])
            if thought:
                reply[0]["reasoning_content"] = thought
        return [*_untaught(draft.conversation()), *reply]
    asked = [m for m in draft.conversation() if m["role"] != "system"]
    replied = [m for m in reply if m["role"] != "system"]
    if [m["content"] for m in asked[:1]] != [m["content"] for m in replied[:1]]:
        return [*_untaught(draft.conversation()), *reply]
    draft.prompt = _without_shared_turns(draft, reply)
    return draft.conversation()


def _ending_in_a_reply(draft: Draft, reply: str | list[Message], key: str) -> list[Message]:
    """A worked chat, or a prompt that begins the reply which its completion ends, as in TRL."""
    if draft.prompt_key == "chosen" and isinstance(draft.prompt, list):
        draft.prompt = _without_shared_turns(draft, draft.prompt)
        return draft.conversation()
    *before, begun = draft.conversation()
    first, *rest = reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
    continues = plain(key) in WHOLE_REPLIES and first["content"] != begun["content"]
    if continues and draft.prompt_key == "prompt" and first["role"] == "assistant":
        if "tool_calls" in begun:
            raise ValueError("its prompt ends with a tool call, which its reply cannot continue")
        whole = begun | first | {"content": begun["content"] + first["content"]}
        return [*_untaught(before), whole | {"prefill": begun["content"]}, *rest]
    if continues and plain(key) == "completion":
        raise ValueError("it has a completion, and its chat already ends with a reply")
    draft.used.discard(key)  # it is not taught, which a notice says if it matters
    return [*before, begun]


def _without_shared_turns(draft: Draft, chosen: list[Message]) -> list[Message]:
    """`chosen`, with the turns that it shares with `rejected` untaught: they are the prompt."""
    cell = find(draft.row, ["rejected"])
    rejected = from_transcript(cell) or as_prompt(cell, draft.folder)
    if not isinstance(rejected, list):
        return chosen
    pairs = zip(chosen[:-1], rejected, strict=False)
    shared = next(
        (i for i, (a, b) in enumerate(pairs) if a != b), min(len(chosen) - 1, len(rejected))
    )
    return [*_untaught(chosen[:shared]), *chosen[shared:]]


def is_taught(message: Message) -> bool:
    """Whether a message is trained on. As in OpenAI's files, `"weight": 0` makes it context."""
    has_content = not is_blank(message["content"]) or "tool_calls" in message
    return message["role"] == "assistant" and has_content and message.get("weight", 1) != 0


def _untaught(messages: Sequence[Message]) -> list[Message]:
    """The messages as mere context."""
    return [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]


def with_weights(messages: Sequence[Message]) -> list[Message]:
    """The messages, with each assistant's flags turned into one `weight`."""
    prompts = (m for m in messages if m["role"] != "assistant")
    hidden = next((v for m in prompts for k, v in m.items() if plain(k) == "mask"), None)
    weighed = []
    for message in messages:
        flags = {k: v for k, v in message.items() if plain(k) in (*WEIGHTS, *MASKS, *SPANS)}
        without_flags = {key: value for key, value in message.items() if key not in flags}
        if message["role"] == "assistant" and flags:
            weight = math.prod(_factor(plain(key), value, hidden) for key, value in flags.items())
            without_flags["weight"] = int(weight) if weight in (0, 1) else weight
        weighed.append(without_flags)
    return weighed


def _factor(name: str, value: Any, hidden: Any) -> float:
    """A flag as a weight. `hidden` is the `mask` of a message that is never taught, if any."""
    if is_blank(value):
        return 1.0
    if name in SPANS:
        raise ValueError(f"a message has `{name}`, and only whole messages can be taught")
    number = _number(name, value)
    if name not in MASKS:
        return number
    if name == "mask" and hidden is not None:
        is_masked = number == _number(name, hidden)
    elif name == "masked" or isinstance(value, bool):
        is_masked = number != 0
    else:
        raise ValueError(
            f"a message's `mask` is {value!r}, which some trainers teach and others skip. Call it "
            "`weight` if 1 is taught, or `masked` if 1 is skipped"
        )
    return 0.0 if is_masked else 1.0


def _number(name: str, value: Any) -> float:
    try:
        number = float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    except (ValueError, TypeError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"a message's `{name}` is {value!r:.40}, not a number of 0 or more")
    return number
