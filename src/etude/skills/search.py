"""Finding the skills for a task: by BM25, by embeddings, or by both."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from etude.data.retrieval import Bm25Index, best_of
from etude.skills.config import SkillsConfig
from etude.skills.skill import Skill
from etude.skills.vectors import embedder

FUSED, FUSION_OFFSET = 50, 60
"""Reciprocal rank fusion, over this many of the best by each ranking."""
SUB_SKILLS_EACH = 3
"""A search gives at most this many sub-skills for each skill that it may find."""


class Ranking:
    """Over fixed texts."""

    def __init__(
        self,
        texts: Sequence[str],
        words: Sequence[list[str]],
        config: SkillsConfig,
    ) -> None:
        self._index = None if config.retrieval == "dense" else Bm25Index(words)
        self._embedder = None if config.retrieval == "bm25" else embedder(config.embedding)
        self._vectors = self._embedder.stored(texts) if self._embedder else None

    def best(self, query: str, count: int, among: NDArray[np.bool_] | bool = True) -> list[int]:
        scores = [self._index.scores(query)] if self._index else []
        if self._embedder and self._vectors is not None:
            scores.append(2 + self._vectors @ self._embedder.query(query))  # so each is above 0
        if len(scores) == 1:
            return best_of(scores[0] * among, count)
        fused: Counter[int] = Counter()
        for own in scores:
            ranked = enumerate(best_of(own * among, max(count, FUSED)), FUSION_OFFSET)
            fused.update({place: 1 / rank for rank, place in ranked})
        return [place for place, _ in fused.most_common(count)]


class Finder:
    """One library's. Its index is built again at the first search after a change."""

    def __init__(self, config: SkillsConfig) -> None:
        self._config = config
        self._ranking: Ranking | None = None
        self._ranked: list[Skill] = []

    def forget(self) -> None:
        self._ranking = None

    def find(self, skills: Mapping[str, Skill], query: str, top: int | None) -> list[Skill]:
        if not skills or not query.strip():
            return []
        if self._ranking is None:
            self._ranked = ranked = [skills[name] for name in sorted(skills)]
            texts = [f"{skill.name}: {skill.shown}" for skill in ranked]
            words = [skill.words for skill in ranked]
            self._ranking = Ranking(texts, words, self._config)
        top = top or self._config.top
        found = [self._ranked[i] for i in self._ranking.best(query, top)]
        most = len(found) + SUB_SKILLS_EACH * top
        for skill in found:  # which grows, nearest links first
            linked = (skills[name] for name in skill.links if name in skills)
            found += [other for other in linked if other not in found][: most - len(found)]
        return found
