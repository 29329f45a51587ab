"""A set of skills that can be edited and searched. This one is in memory, as a rollout's is."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from etude.core.errors import suggest
from etude.skills.config import SkillsConfig
from etude.skills.search import Finder
from etude.skills.skill import BadEdit, Skill


class Conflict(BadEdit):
    """Someone else changed the skill after it was read."""


class Taken(BadEdit):
    """A skill already has that name."""


class Library:
    def __init__(self, finder: Finder | None = None, skills: Iterable[Skill] = ()) -> None:
        self._skills = {skill.name: skill for skill in skills}
        self._finder = finder or Finder(SkillsConfig())
        self._lock = threading.RLock()

    def skills(self) -> list[Skill]:
        """By name."""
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
            return self._finder.find(self._skills, task, top)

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
        """With `seen`, it raises Conflict unless the skill is still that."""
        return self._replace(name, seen, lambda old: old.changed(content, description))

    def delete(self, name: str, *, seen: Skill | None = None) -> Skill:
        return self._replace(name, seen, lambda _: None)

    def _replace(
        self, name: str, seen: Skill | None, change: Callable[[Skill], Skill | None]
    ) -> Skill:
        with self._editing(name):
            if seen and self._skills.get(name) != seen:
                raise Conflict(f"The skill {name!r} has changed since it was read.")
            new = change(old := self.get(name))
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
        self._hold(name, skill)

    def _hold(self, name: str, skill: Skill | None) -> None:
        if self._skills.get(name) != skill:
            self._finder.forget()
            self._skills.pop(name, None)
            self._skills |= {name: skill} if skill else {}
