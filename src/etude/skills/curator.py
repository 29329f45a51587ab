"""One turn of a curator: what it reads of an attempt, and the edits that it makes."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from etude.chat.tools import BadCall, Toolbox
from etude.core.images import MARKER
from etude.core.policy import Reply, ToolCall, ToolSchema
from etude.core.task import Message
from etude.skills.briefing import as_prompt, fitting
from etude.skills.config import SkillsConfig
from etude.skills.library import Conflict, Library, Taken
from etude.skills.skill import BadEdit, Skill

INSTRUCTIONS = (
    "You keep a library of skills for an agent. Read its attempt, and edit the library so that it "
    "does better at related tasks. Keep skills short and general. A skill may name another as "
    "[[name]]. Make all your calls in one reply, or none."
)
ATTEMPT, RESULT = "Attempt:\n", "\n\nResult: "
TRIES = 5
"""How often a curator is asked again, while someone else keeps changing its skills."""

Ask = Callable[[list[Message], Sequence[ToolSchema]], Awaitable[Reply]]


@dataclass(frozen=True)
class Attempt:
    """An agent's conversation on one task, and its reward."""

    task: str
    messages: Sequence[Message]
    reward: float | None
    solving: float = 1.0
    """The reward that solves a task."""

    def shown(self, config: SkillsConfig) -> str:
        """The attempt as the curator reads it."""
        text = "\n".join(map(_line, self.messages))
        half = config.trajectory_characters // 2
        if len(text) > 2 * half:
            text = f"{text[:half]}\n[...]\n{text[-half:]}"
        result = "unknown"
        if self.reward is not None:
            result = "solved" if self.reward >= self.solving else "failed"
            if self.reward not in (0, 1):
                result += f", with reward {self.reward:g}"
        return ATTEMPT + text.replace(MARKER, "[image]") + RESULT + result


def _line(message: Message) -> str:
    calls = (json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ()))
    return f"{message['role']}: " + " ".join(filter(None, [message["content"].strip(), *calls]))


@dataclass
class Review:
    """One reply of the curator's, and its effect on the library."""

    messages: list[Message]
    reply: Reply
    edits: list[dict[str, Any]]
    """For each call: its `tool`, the skill's `name`, and an `error` if it changed nothing."""
    written: list[Skill]
    """The skills that the turn leaves new or changed."""


class Editor:
    """The curator's tools. It may change only the skills that it has read, as it read them."""

    def __init__(self, library: Library, shown: Sequence[Skill]) -> None:
        self._library = library
        self.seen = {skill.name: skill for skill in shown}
        self.toolbox = Toolbox([self.insert_skill, self.update_skill, self.delete_skill])
        self.unread: set[str] = set()

    def run(self, call: ToolCall) -> dict[str, Any]:
        name = call.arguments.get("name")
        edit = {"tool": call.name, "name": name}
        try:
            self.toolbox.bind(call)()
        except (BadCall, BadEdit) as error:
            if isinstance(error, Conflict) or (isinstance(error, Taken) and name not in self.seen):
                self.unread.add(str(name))
            return edit | {"error": str(error)}
        return edit

    def insert_skill(self, name: str, content: str, description: str = "") -> None:
        """Add a skill. A name is like `check-units`."""
        self.seen[name] = self._library.insert(name, content, description or None)

    def update_skill(self, name: str, content: str = "", description: str = "") -> None:
        """Rewrite a skill."""
        changes = content or None, description or None
        self.seen[name] = self._library.update(name, *changes, seen=self._read(name))

    def delete_skill(self, name: str) -> None:
        """Remove a skill."""
        self._library.delete(name, seen=self._read(name))
        del self.seen[name]

    def _read(self, name: str) -> Skill:
        if name not in self.seen:
            raise BadEdit(f"{name!a:.80} is not one of the skills that were shown.")
        return self.seen[name]


async def review(
    library: Library, attempt: Attempt, ask: Ask, config: SkillsConfig, tries: int = TRIES
) -> list[Review]:
    """Ask the curator to edit the library after an attempt.

    If a call touches a skill that the curator has not read in its present form, the curator is
    shown that skill and asked again.
    """
    reviews = []
    unread: set[str] = set()
    for _ in range(tries):
        shown = fitting(library.search(attempt.task), config.characters)
        if unread:
            shown += [s for s in library.skills() if s.name in unread and s not in shown]
        text = "\n\n".join(filter(None, [as_prompt(shown), attempt.shown(config)]))
        messages = [
            {"role": "system", "content": config.curator_prompt or INSTRUCTIONS},
            {"role": "user", "content": text},
        ]
        editor = Editor(library, shown)
        reply = await ask(messages, editor.toolbox.schemas)
        edits = list(map(editor.run, reply.calls))
        written = [skill for skill in editor.seen.values() if skill not in shown]
        reviews.append(Review(messages, reply, edits, written))
        if not editor.unread:
            break
        unread |= editor.unread
    return reviews
