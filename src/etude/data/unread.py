"""Finding columns that hold text of a task, and that the model is not shown."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from etude.core.task import Task
from etude.data.cells import find, is_blank, nested, plain
from etude.data.draft import Draft

TASK_TEXT = re.compile(
    r"contexts?|passages?|body|instructions?|inputs?|choices|options|history|system|system_prompt"
    r"|premise|hypothesis|sentence_?\d?|text|article|paragraphs?|story|documents?|table|facts?_?\d?"
    r"|hints?|question_?\d?|problem|dialog(ue)?|messages|conversations?|schema|constraints"
    r"|(option|choice|ending|sol|answer)_?[a-e\d]|endings|claim|statement|scenario|background"
)
"""Names that say so, however short the text is."""
METADATA = re.compile(
    r"(.*_)?(id|ids|idx|index|uid|uuid|hash|url|link|path|file|filename|source|dataset|split|license"
    r"|title|titles|topic|subject|category|categories|domain|tags?|type|kind|level|difficulty|author"
    r"|name|model|date|time|timestamp|language|lang|meta|metadata|info|kwargs|config|notes?|comments?"
    r"|remarks?|scores?|rating|labels?|reward|spec|ability|style|images?|tests?|rubrics?|criteria"
    r"|feedback|critique|etude)|(rejected|non_preferred|incorrect|wrong|distractor|original|raw).*"
)
REPLY_TEXT = re.compile(
    r"(.*_)?(answers?|solutions?|explanation|rationale|reasoning|thinking|thought|cot|target|truth"
    r"|responses?|outputs?|completions?|repl(y|ies)|generations?|chosen|reference|gold|expected"
    r"|equation|formula|summary|highlights|facts|support)(_.*)?"
)
"""Names of what RL keeps from the model on purpose, and SFT may be meant to teach."""
WORKED = ("extra_info.answer", "extra_info.solution")
MESSAGE_KEYS = ("role", "content", "reasoning_content", "tool_calls", "images", "prefill")


def unread_notices(draft: Draft, task: Task, teaches: bool) -> Iterator[str]:
    """A notice for each column whose text would be lost."""
    for name in _unread_text(draft, task, teaches):
        if _kind(str(name).rpartition(".")[2]) == "reply":
            yield f"{name!r} holds text that is not taught. env.columns.answer names the reply"
        else:
            yield (
                f"{name!r} holds text that the model never sees. env.columns.context names the "
                "columns to put before the prompt, or with '', none"
            )


def _unread_text(draft: Draft, task: Task, teaches: bool) -> list[str]:
    """The columns, and the keys of messages, whose text would be lost."""
    unread = {key: value for key, value in draft.row.items() if key not in draft.used}
    if "extra_info" in unread:  # verl's, which may have the worked solution of a bare answer
        unread |= {name: find(draft.row, [name]) for name in WORKED}
    if not (teaches and task.answer is None):  # a whole chat is taught without the environment
        unread = {key: value for key, value in unread.items() if not draft.env.has(key)}
    messages = task.messages
    for message in messages:
        unread |= {key: value for key, value in message.items() if key not in MESSAGE_KEYS}
    if not unread:
        return []
    texts = [m[key] for m in messages for key in ("content", "reasoning_content") if key in m]
    shown = "\n".join(map(str, [*texts, "" if task.answer is None else task.answer]))
    asked = next((m["content"] for m in messages if m["role"] == "user"), "").split("\n\n")
    if len(max(asked, key=len)) >= 20:  # a column that holds the whole prompt is a copy of it
        copies = [k for k, v in unread.items() if isinstance(v, str) and all(a in v for a in asked)]
        unread = {key: value for key, value in unread.items() if key not in copies}
    return [k for k, v in unread.items() if _holds_unshown_text(str(k), v, shown, teaches)]


def _holds_unshown_text(name: str, value: Any, shown: str, with_replies: bool) -> bool:
    """Whether a column looks like part of the task, by its name or as prose, and is not `shown`."""
    kind = _kind(name.rpartition(".")[2])
    if kind == "metadata" or (kind == "reply" and not with_replies) or is_blank(value):
        return False
    value = nested(value)
    if isinstance(value, list) and not with_replies:
        value = [v for v in value if not (isinstance(v, Mapping) and v.get("role") == "assistant")]
    unshown = (text for text in _texts(value) if text.strip() not in shown)
    return any(kind == "task" or _is_prose(text) for text in unshown)


@lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    name = plain(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))
    for kind, pattern in (("task", TASK_TEXT), ("metadata", METADATA), ("reply", REPLY_TEXT)):
        if pattern.fullmatch(name):
            return kind
    return "unknown"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in ("role", "from") and _kind(str(key)) != "metadata":
                yield from _texts(item)


def _is_prose(text: str) -> bool:
    """Whether text is a sentence or a longer phrase. Chinese and Japanese have no spaces."""
    head = text[:400]
    words = len(head.split()) + len(re.findall(r"[\u3040-\u30ff\u4e00-\u9fff]", head)) // 2
    return words >= 6 or (words >= 3 and text.rstrip().endswith((".", "?", "!", "。", "？")))
