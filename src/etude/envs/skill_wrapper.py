"""Any environment with a skill library: one to read, or one that a curator builds."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from etude.core.env import Env
from etude.core.errors import InputError
from etude.skills.briefing import Briefing
from etude.skills.config import EXECUTOR, JUDGE, SkillsConfig
from etude.skills.folder import Folder
from etude.skills.library import Library
from etude.skills.search import Finder
from etude.skills.stream import Curation
from etude.skills.vectors import embedder

log = logging.getLogger(__name__)


def briefed(make: Callable[[], Env], config: SkillsConfig) -> tuple[Callable[[], Env], str]:
    """Also the library's version. It is read once, so a run's episodes all meet the same one."""
    if not (skills := Folder(Path(str(config.library))).skills()):
        raise InputError(
            f"env.skills.library: there is no folder with a SKILL.md in {config.library}."
        )
    if long := [skill.name for skill in skills if len(skill.shown) > config.characters]:
        log.warning(
            "%d skills, such as %s, are longer than env.skills.characters, and are never shown.",
            len(long),
            long[0],
        )
    library = Library(Finder(config), skills)
    library.search("so that no episode waits for its index")

    def make_briefed() -> Env:
        env = make()
        env._brief = Briefing(library, config.characters)
        return env

    digest = hashlib.sha256("".join(skill.text for skill in skills).encode()).hexdigest()
    return make_briefed, f"skills {digest[:16]}"


def curated(
    cls: type[Env], make: Callable[[], Env], declared: Callable[[str], Any], config: SkillsConfig
) -> type[Curation]:
    if config.retrieval != "bm25":
        embedder(config.embedding)
    asks = [EXECUTOR, *cls.roles[1:], *declared("asks"), *[JUDGE] * bool(config.judge_weight)]
    own = {"config": config, "inner": cls, "make_inner": staticmethod(make), "asks": tuple(asks)}
    return type(cls.__name__, (Curation,), own | {"needs_sandbox": declared("needs_sandbox")})
