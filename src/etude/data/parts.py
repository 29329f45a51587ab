"""The parts of a task that a row keeps beside its prompt: passages, options, history and tools."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etude.data import choices
from etude.data.blocks import as_text
from etude.data.cells import nested
from etude.data.conversations import as_history, as_system
from etude.data.draft import Draft
from etude.data.names import Row, find, is_blank, plain
from etude.data.tool_schemas import as_tools

CONTEXTS = ("context", "passage")
PASSAGES = (*CONTEXTS, "contexts", "passages", "article", "story", "paragraph")
BEFORE = ("instruction", *PASSAGES, "body")
AFTER = ("input",)
OPTIONS = (*choices.LISTS, "A", "option_a", "choice_a", "opa")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systemInstruction")
HISTORIES = ("history", "chat_history")
TOOLS = ("tools", "functions", "function", "available_tools")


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
        if isinstance(text := find(draft.row, [name]), str) and re.match(
            r"\s*\(?[aA] ?[).:]", text
        ):
            pieces += texts([name])
    return "\n\n".join(pieces)


def _holds(prompt: str, part: str) -> bool:
    """A word or a number may be in a prompt by chance, so it must have a line of its own."""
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
    """A system prompt and earlier turns. For RL, a `history` of another shape is left alone."""
    is_ours = draft.is_unused if teaches else draft.is_free
    systems = list(SYSTEMS)
    if isinstance(draft.prompt, list) or draft.prompt_key == "input":
        systems.append("instructions")  # OpenAI's Responses API
    if isinstance(draft.prompt, list) and draft.prompt[0]["role"] == "system":
        systems = []
    for name in filter(is_ours, systems):
        if text := as_system(find(draft.row, [name])):
            draft.take([name])
            draft.history.append({"role": "system", "content": text})
            break
    for name in filter(is_ours, HISTORIES):
        try:
            draft.history += as_history(find(draft.row, [name]), draft.folder)
            draft.take([name])
        except ValueError:
            if teaches:
                raise


def read_tools(draft: Draft, teaches: bool) -> None:
    """These names have other meanings too, so only SFT's `tools` must hold schemas."""
    given = {name: find(draft.row, [name]) for name in filter(draft.is_unused, TOOLS)}
    for message in draft.prompt if isinstance(draft.prompt, list) else ():
        for name in message.keys() & {"tools", "functions"}:  # as OLMo's and Phi's templates read
            own = message.pop(name)
            given[name] = given.get(name) or own
    for name, value in given.items():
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
    """Text, or a title and its text. Anything else gives nothing."""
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
    given = nested(find(row, choices.LISTS))
    if given is None:
        series = {"A", "B", "C"} <= row.keys() or find(row, ["option_a", "choice_a", "opa"])
        if not series:
            return {}
    elif isinstance(given, Mapping):
        if "text" not in given and not all(len(str(key)) == 1 for key in given):
            return {}
    elif (
        not isinstance(given, list | tuple)
        or len(given) > 26
        or any(isinstance(item, Mapping) and "text" not in item for item in given)
    ):
        return {}
    found = choices.choices_of(row)
    return found if len(found) > 1 else {}


def without_context(text: str, row: Row) -> str:
    """A joined prompt without the passage that opens it."""
    return text.removeprefix(part_text(find(row, CONTEXTS)) + "\n\n")
