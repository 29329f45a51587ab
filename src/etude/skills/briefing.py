"""Showing an agent the skills for its task."""

from collections.abc import Sequence

from etude.core.images import MARKER
from etude.core.task import Message
from etude.skills.library import Library
from etude.skills.skill import Skill


def as_prompt(skills: Sequence[Skill]) -> str:
    """Empty if there are none."""
    text = "\n\n".join(f"Skill {skill.name}:\n{skill.shown}" for skill in skills)
    return text.replace(MARKER, "[image]")  # which would take an image of the task's


def fitting(skills: Sequence[Skill], characters: int) -> list[Skill]:
    kept = []
    for skill in skills:
        if len(skill.shown) <= characters:
            kept.append(skill)
            characters -= len(skill.shown)
    return kept


class Briefing:
    """One episode's. The task is the last user message before the first reply.

    Skills go just before it, and not in the system message, which all episodes then still share.
    """

    def __init__(self, library: Library, characters: int) -> None:
        self._library, self._characters = library, characters
        self.task: str | None = None
        self.skills: list[Skill] = []

    def __call__(self, messages: list[Message]) -> bool:
        asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if self.task is None and asked:
            self.task = messages[asked[-1]]["content"]
            self.skills = fitting(self._library.search(str(self.task)), self._characters)
        for i in [i for i in asked if self.skills and messages[i]["content"] == self.task][:1]:
            messages[i] = messages[i] | {"content": f"{as_prompt(self.skills)}\n\n{self.task}"}
        return bool(self.skills)
