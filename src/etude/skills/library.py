"""A set of skills in memory, which any thread may edit and search."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from etude.core.errors import suggest
from etude.skills.config import SkillsConfig
from etude.skills.search import Retriever
from etude.skills.skill import BadEdit, Skill


class Conflict(BadEdit):
    """Someone else changed the skill after it was read."""


class Taken(BadEdit):
    """A skill already has that name."""


class Library:
    """Skills by name. `Folder` overrides `_reading`, `_editing` and `_store` to use the disk."""

    def __init__(self, retriever: Retriever | None = None, skills: Iterable[Skill] = ()) -> None:
        self._skills = {skill.name: skill for skill in skills}
        self._retriever = retriever or Retriever(SkillsConfig())
        self._lock = threading.RLock()

    def skills(self) -> list[Skill]:
        """All the skills, sorted by name."""
        with self._reading():
            return [self._skills[name] for name in sorted(self._skills)]

    def get(self, name: str) -> Skill:
        with self._reading(name):
            if name not in self._skills:
                raise BadEdit(f"There is no skill {name!a:.80}. {suggest(name[:80], self._skills)}")
            return self._skills[name]

    def search(self, task: str, top: int | None = None) -> list[Skill]:
        """The best skills, and then their sub-skills."""
        with self._reading():
            return self._retriever.find(self._skills, task, top)

    def insert(self, name: str, content: str, description: str | None = None) -> Skill:
        skill = Skill.new(name, content, description)
        with self._editing(name):
            if name in self._skills:
                raise Taken(f"There is already a skill {name!r}. Update it.")
            self._store(name, skill)
        return skill

    def update(
        self,
        name: str,
        content: str | None = None,
        description: str | None = None,
        *,
        seen: Skill | None = None,
    ) -> Skill:
        """Change a skill. With `seen`, raise Conflict if the skill is no longer that."""
        return self._replace(name, seen, lambda old: old.changed(content, description))

    def delete(self, name: str, *, seen: Skill | None = None) -> Skill:
        return self._replace(name, seen, lambda _: None)

    def _replace(
        self, name: str, seen: Skill | None, change: Callable[[Skill], Skill | None]
    ) -> Skill:
        with self._editing(name):
            if seen and self._skills.get(name) != seen:
                raise Conflict(f"The skill {name!r} has changed since it was read.")
            old = self.get(name)
            new = change(old)
            if new and (new.description, new.content) == (old.description, old.content):
                raise BadEdit(f"That would not change the skill {name!r}.")
            self._store(name, new)
        return new or old

    @contextmanager
    def _reading(self, name: str = "") -> Iterator[None]:
        with self._lock:
            yield

    @contextmanager
    def _editing(self, name: str) -> Iterator[None]:
        with self._lock:
            yield

    def _store(self, name: str, skill: Skill | None) -> None:
        """Save a skill, or with None delete it."""
        self._set_in_memory(name, skill)

    def _set_in_memory(self, name: str, skill: Skill | None) -> None:
        if self._skills.get(name) != skill:
            self._retriever.forget()
            self._skills.pop(name, None)
            if skill:
                self._skills[name] = skill
