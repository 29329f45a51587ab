"""One turn of a curator: what it reads of an attempt, and the edits that it makes."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from etude.core.images import MARKER
from etude.core.policy import Reply, ToolCall, ToolSchema
from etude.core.task import Message
from etude.rollout.tools import BadCall, Toolbox
from etude.skills.briefing import as_prompt
from etude.skills.config import SkillsConfig
from etude.skills.library import Conflict, Library
from etude.skills.skill import BadEdit, Skill

INSTRUCTIONS = (
    "You keep a library of skills for an agent. Read its attempt, and edit the library so that it "
    "does better at related tasks. Keep skills short and general. A skill may name another as "
    "[[name]]. Make all your calls in one reply, or none."
)
ATTEMPT, RESULT = "Attempt:\n", "\n\nResult: "
TRIES = 5
"""For a turn whose skills someone else keeps changing."""

Ask = Callable[[list[Message], Sequence[ToolSchema]], Awaitable[Reply]]


@dataclass(frozen=True)
class Attempt:
    task: str
    messages: Sequence[Message]
    reward: float | None

    def shown(self, config: SkillsConfig) -> str:
        text, half = "\n".join(map(_line, self.messages)), config.trajectory_characters // 2
        if len(text) > 2 * half:
            text = f"{text[:half]}\n[...]\n{text[-half:]}"
        result = "unknown"
        if self.reward is not None:
            result = "solved" if self.reward >= config.solved else "failed"
            result += f", with reward {self.reward:g}" * (self.reward not in (0, 1))
        return ATTEMPT + text.replace(MARKER, "[image]") + RESULT + result


def _line(message: Message) -> str:
    calls = (json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ()))
    return f"{message['role']}: " + " ".join(filter(None, [message["content"].strip(), *calls]))


@dataclass
class Review:
    messages: list[Message]
    reply: Reply
    edits: list[dict[str, Any]] = field(default_factory=list)
    """For each call: its `tool`, the skill's `name`, and an `error` if it changed nothing."""
    written: list[Skill] = field(default_factory=list)


class Editor:
    """The curator's tools. It may change only the skills that it has read, as it read them."""

    def __init__(self, library: Library, shown: Sequence[Skill]) -> None:
        self._library, self._seen = library, {skill.name: skill for skill in shown}
        self.toolbox = Toolbox([self.insert_skill, self.update_skill, self.delete_skill])

    def insert_skill(self, name: str, content: str, description: str = "") -> Skill:
        """Add a skill. A name is like `check-units`."""
        self._seen[name] = self._library.insert(name, content, description or None)
        return self._seen[name]

    def update_skill(self, name: str, content: str = "", description: str = "") -> Skill:
        """Rewrite a skill."""
        changes = content or None, description or None
        self._seen[name] = self._library.update(name, *changes, seen=self._read(name))
        return self._seen[name]

    def delete_skill(self, name: str) -> None:
        """Remove a skill."""
        self._library.delete(name, seen=self._read(name))
        del self._seen[name]

    def _read(self, name: str) -> Skill:
        if name not in self._seen:
            raise BadEdit(f"{name!a:.80} is not one of the skills that were shown.")
        return self._seen[name]


async def review(
    library: Library, attempt: Attempt, ask: Ask, config: SkillsConfig
) -> list[Review]:
    """One, unless a skill changed meanwhile: the curator then reads it, and is asked again."""
    reviews = []
    for _ in range(TRIES):
        shown = library.search(attempt.task)
        text = "\n\n".join(filter(None, [as_prompt(shown), attempt.shown(config)]))
        messages = [
            {"role": "system", "content": config.instructions or INSTRUCTIONS},
            {"role": "user", "content": text},
        ]
        editor = Editor(library, shown)
        reviews.append(own := Review(messages, await ask(messages, editor.toolbox.schemas)))
        errors = [_run(call, editor, own) for call in own.reply.calls]
        if not any(isinstance(error, Conflict) for error in errors):
            break
    return reviews


def _run(call: ToolCall, editor: Editor, into: Review) -> Exception | None:
    into.edits.append(edit := {"tool": call.name, "name": call.arguments.get("name")})
    try:
        if skill := editor.toolbox.bind(call)():
            into.written.append(skill)
    except (BadCall, BadEdit) as error:
        edit["error"] = str(error)
        return error
    return None
