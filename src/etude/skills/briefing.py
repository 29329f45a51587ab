"""The environment wrapper that shows an agent the skills for its task."""

import hashlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from pathlib import Path

from etude.core.env import Env
from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.images import MARKER
from etude.core.task import Message
from etude.rollout.recorder import as_metrics
from etude.skills.config import WITHOUT_SKILLS, SkillsConfig
from etude.skills.folder import Folder
from etude.skills.library import Library
from etude.skills.search import Retriever
from etude.skills.skill import Skill

log = logging.getLogger(__name__)


def as_prompt(skills: Sequence[Skill]) -> str:
    """The skills as text for a model. Empty if there are none."""
    text = "\n\n".join(f"Skill {skill.name}:\n{skill.shown}" for skill in skills)
    return text.replace(MARKER, "[image]")  # a marker would take one of the task's images


def fitting(skills: Sequence[Skill], characters: int) -> list[Skill]:
    """The skills that fit in `characters`, in order. One that no longer fits is passed over."""
    chosen = []
    for skill in skills:
        if len(skill.shown) <= characters:
            chosen.append(skill)
            characters -= len(skill.shown)
    return chosen


class Briefing:
    """The `EpisodeHooks` that show one episode its skills, and measure what they gain.

    The task is the last user message before the first reply. Skills go just before it, and not in
    the system message, so that all episodes still share that prefix.
    """

    def __init__(
        self, library: Library, characters: int, can_pair: Callable[[], bool] = lambda: False
    ) -> None:
        """`can_pair` says whether an evaluation may compare with an episode that has no skills."""
        self._library, self._characters, self._can_pair = library, characters, can_pair
        self._was_prompted = False
        self.task: str | None = None
        self.skills: list[Skill] = []

    def edit_prompt(self, messages: list[Message]) -> None:
        self._was_prompted = True
        users = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if self.task is None and users:
            self.task = messages[users[-1]]["content"]
            self.skills = fitting(self._library.search(str(self.task)), self._characters)
        if not self.skills:
            return
        for i in users:
            if messages[i]["content"] == self.task:
                messages[i] = messages[i] | {"content": f"{as_prompt(self.skills)}\n\n{self.task}"}
                return

    async def finish(
        self, episode: Episode, replay: Callable[[], Awaitable[Episode]] | None
    ) -> None:
        if self.skills and episode.skipped:
            episode.error = f"with its skills, {episode.error}"
        is_missing = episode.reward is None and (episode.outage or episode.error is None)
        if replay and self._was_prompted and not is_missing and self._can_pair():
            baseline = await replay() if self.skills else episode
            episode.metrics |= as_metrics({WITHOUT_SKILLS: baseline.reward})


def with_library(
    cls: type[Env], make: Callable[[], Env], config: SkillsConfig
) -> tuple[Callable[[], Env], str]:
    """Wrap an environment's factory to show skills. Also returns the library's version.

    The library is read once, so all the episodes of a run see the same one.
    """
    skills = Folder(Path(str(config.library))).skills()
    if not skills:
        raise InputError(
            f"env.skills.library: there is no folder with a SKILL.md in {config.library}."
        )
    if too_long := [skill.name for skill in skills if len(skill.shown) > config.characters]:
        log.warning(
            "%d skills, such as %s, are longer than env.skills.characters, and are never shown.",
            len(too_long),
            too_long[0],
        )
    library = Library(Retriever(config), skills)
    library.search("so that no episode waits for its index")

    @cache  # to warn only once
    def can_pair() -> bool:
        if cls.score_group is Env.score_group:
            return True
        log.warning("Groups are scored whole, so no gain of skills is given.")
        return False

    def make_wrapped() -> Env:
        env = make()
        env._hooks = Briefing(library, config.characters, can_pair)
        return env

    digest = hashlib.sha256("".join(skill.text for skill in skills).encode()).hexdigest()
    return make_wrapped, f"skills {digest[:16]}"
