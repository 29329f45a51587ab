"""A task while it is read from its row, and the parts that a row keeps beside its prompt.

The parts are passages, options, history and tools. The draft records which columns have been used.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.core.policy import ToolSchema
from etude.core.task import Message
from etude.data import choices
from etude.data.blocks import as_text
from etude.data.cells import Row, find, is_blank, key_of, nested, plain
from etude.data.conversations import as_history, as_system
from etude.data.tool_schemas import as_tools

EVERY = "*"
CONTEXTS = ("context", "passage")
PASSAGES = (*CONTEXTS, "contexts", "passages", "article", "story", "paragraph")
BEFORE = ("instruction", *PASSAGES, "body")
AFTER = ("input",)
OPTIONS = (*choices.LISTS, "A", "option_a", "choice_a", "opa")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systemInstruction")
HISTORIES = ("history", "chat_history")
TOOLS = ("tools", "functions", "function", "available_tools")


@dataclass(frozen=True)
class EnvColumns:
    """What an environment does with a row by itself."""

    reads: frozenset[str] = frozenset()
    """The columns that it reads, as `plain` spells them, or EVERY."""
    opens: bool = True
    """Whether it can show them to the model. A reward function cannot."""
    shows_tools: bool = False
    """Whether the row's tools are offered for it."""

    def has(self, name: str) -> bool:
        return EVERY in self.reads or plain(name) in self.reads


@dataclass
class Draft:
    """The parts of a task that have been read from a row so far."""

    row: Row
    folder: Path
    """What the paths of its images are relative to."""
    env: EnvColumns
    prompt_key: str = ""
    """The prompt's column, as `plain` spells it."""
    prompt: str | list[Message] | None = None
    answer: Any = None
    history: list[Message] = field(default_factory=list)
    tools: list[ToolSchema] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._names = set(map(plain, self.row))

    def take(self, names: Iterable[str]) -> Any:
        """The first of these columns that is filled in, which then counts as used."""
        names = [n for n in names if plain(n) in self._names or "." in n]
        key = key_of(self.row, names)
        if key is None:
            return None
        self.used.add(key)
        return find(self.row, names)

    def is_unused(self, name: str) -> bool:
        """Whether the column is filled in, and nothing has taken it."""
        if plain(name) not in self._names:
            return False
        key = key_of(self.row, [name])
        return key is not None and key not in self.used

    def is_free(self, name: str) -> bool:
        """Whether the column is unused, and is not the environment's own business.

        A column called `prompt` is whole if a reward function reads the others, as in TRL.
        """
        if not self.is_unused(name):
            return False
        return not (self.env.has(name) and (self.env.opens or self.prompt_key == "prompt"))

    def conversation(self) -> list[Message]:
        """The history and the prompt together, with the system message first."""
        if not isinstance(self.prompt, list):
            return [*self.history, {"role": "user", "content": self.prompt}]
        if self.prompt[0]["role"] == "system":
            return [self.prompt[0], *self.history, *self.prompt[1:]]
        return [*self.history, *self.prompt]


def join_usual(draft: Draft, prompt: str, may_repeat: bool) -> str:
    """The prompt, with the columns that usually hold a part of it.

    With `may_repeat`, the prompt may have been made from them, so what it holds is not added again.
    """

    def texts(names: Iterable[str]) -> list[str]:
        found = [part_text(draft.take([name])) for name in names if draft.is_free(name)]
        return [t for t in found if t != prompt and not (may_repeat and _holds(prompt, t.strip()))]

    pieces = [*texts(BEFORE), prompt, *texts(AFTER)]
    if any(map(draft.is_free, OPTIONS)) and (options := options_of(draft.row)):
        draft.used |= {key for key in draft.row if plain(key) in map(plain, choices.COLUMNS)}
        if not (may_repeat and all(option in prompt for option in options.values())):
            pieces.append(choices.shown(options))
    for name in filter(draft.is_free, choices.LISTS):  # they may be written out, as in MathQA
        text = find(draft.row, [name])
        if isinstance(text, str) and re.match(r"\s*\(?[aA] ?[).:]", text):
            pieces += texts([name])
    return "\n\n".join(pieces)


def _holds(prompt: str, part: str) -> bool:
    """Whether a prompt holds a part. A word or a number counts only on a line of its own."""
    if len(part.split()) > 1 or len(part) > 20:
        return part in prompt
    return part in map(str.strip, prompt.splitlines())


def join_named(draft: Draft, prompt: str, names: Sequence[str]) -> str:
    """The prompt after the columns of env.columns.context."""
    for name in filter(None, names):
        if plain(name.partition(".")[0]) not in map(plain, draft.row) and name not in draft.row:
            draft.notices.append(f"There is no column {name!r}, which env.columns.context names")
    texts = (part_text(draft.take([name])) for name in filter(None, names))
    return "\n\n".join([*filter(None, texts), prompt])


def read_history(draft: Draft, teaches: bool) -> None:
    """Read a system prompt and earlier turns. For RL, a `history` of another shape is left."""
    is_available = draft.is_unused if teaches else draft.is_free
    systems = list(SYSTEMS)
    if isinstance(draft.prompt, list) or draft.prompt_key == "input":
        systems.append("instructions")  # OpenAI's Responses API
    if isinstance(draft.prompt, list) and draft.prompt[0]["role"] == "system":
        systems = []
    for name in filter(is_available, systems):
        if text := as_system(find(draft.row, [name])):
            draft.take([name])
            draft.history.append({"role": "system", "content": text})
            break
    for name in filter(is_available, HISTORIES):
        try:
            draft.history += as_history(find(draft.row, [name]), draft.folder)
            draft.take([name])
        except ValueError:
            if teaches:
                raise


def read_tools(draft: Draft, teaches: bool) -> None:
    """Read the tools. Their names have other meanings, so only SFT's `tools` must be valid."""
    candidates = {name: find(draft.row, [name]) for name in filter(draft.is_unused, TOOLS)}
    if isinstance(draft.prompt, list):
        for message in draft.prompt:  # OLMo's and Phi's templates read them from a message
            for name in message.keys() & {"tools", "functions"}:
                in_message = message.pop(name)
                candidates[name] = candidates.get(name) or in_message
    for name, value in candidates.items():
        try:
            draft.tools = as_tools(value)
        except ValueError as error:
            if teaches and name == "tools":
                raise ValueError(f"its `tools` {error}") from error
            continue
        draft.take([name])
        if not draft.tools:
            continue
        offers = draft.env.opens and (draft.env.has(name) or draft.env.has("tools"))
        if not (teaches or offers or draft.env.shows_tools):
            draft.notices.append(
                f"The model is not shown the tools in {name!r}, but only those that the "
                "environment offers. Your own can offer task.tools"
            )
        return


def part_text(value: Any) -> str:
    """A column's value as the model is shown it. A list of passages has blank lines between."""
    if is_blank(value):
        return ""
    if isinstance(value, Mapping) and {"title", "sentences"} <= value.keys():  # HotpotQA
        value = [list(pair) for pair in zip(value["title"], value["sentences"], strict=True)]
    if isinstance(value, Mapping) and "contexts" in value:  # PubMedQA, whose other keys are labels
        value = value["contexts"]
    if isinstance(value, list | tuple) and all(map(_passage, value)):
        return "\n\n".join(map(_passage, value))
    return as_text(value)


def _passage(item: Any) -> str:
    """The text of a passage, after its title if it has one. Anything else gives nothing."""
    title = None
    if isinstance(item, Mapping):
        title, item = find(item, ["title"]), find(item, ["text", "content", "paragraph_text"])
    elif isinstance(item, list) and len(item) == 2 and isinstance(item[1], list):
        title, item = item[0], " ".join(str(sentence).strip() for sentence in item[1])
    if not isinstance(item, str):
        return ""
    return f"{title}: {item}" if title else item


def options_of(row: Row) -> dict[str, str]:
    """A row's options by letter, if it plainly has some. `options` may also mean settings."""
    options = nested(find(row, choices.LISTS))
    if options is None:
        series = {"A", "B", "C"} <= row.keys() or find(row, ["option_a", "choice_a", "opa"])
        if not series:
            return {}
    elif isinstance(options, Mapping):
        if "text" not in options and not all(len(str(key)) == 1 for key in options):
            return {}
    elif (
        not isinstance(options, list | tuple)
        or len(options) > 26
        or any(isinstance(item, Mapping) and "text" not in item for item in options)
    ):
        return {}
    found = choices.choices_of(row)
    return found if len(found) > 1 else {}


def without_context(text: str, row: Row) -> str:
    """A joined prompt without the passage that opens it."""
    return text.removeprefix(part_text(find(row, CONTEXTS)) + "\n\n")
