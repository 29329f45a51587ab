"""Retrieval of the skills for a task: by BM25, by embeddings, or by both."""

import hashlib
import sqlite3
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray

from etude.core.errors import InputError, describe
from etude.core.paths import cache_folder
from etude.data.retrieval import Bm25Index, best_of
from etude.skills.config import SkillsConfig
from etude.skills.skill import Skill
from etude.system.user_code import need

FUSED, FUSION_OFFSET = 50, 60
"""Reciprocal rank fusion, over this many of the best by each ranking."""
SUB_SKILLS_EACH = 3
"""A search gives at most this many sub-skills for each skill that it may find."""
MIN_TEXTS_ON_DISK = 100
"""A smaller library, such as a curator's in training, has its vectors cached only in memory."""
SPARE_VECTORS = 4096
"""How many vectors stay in memory, beyond those of the latest library."""

Vectors = NDArray[np.float32]


class Embedder:
    """Turns texts into unit vectors. Those of skills and tasks are cached in the user's folder."""

    def __init__(self, name: str) -> None:
        library = need("sentence_transformers", "dense")
        try:
            self._model = library.SentenceTransformer(name, device="cpu")
        except Exception as error:  # the hub's client and the loaders raise many kinds
            cause = describe(error).splitlines()[0]
            raise InputError(f"Could not load the embedding model {name!r}: {cause}") from error
        self._lock = threading.Lock()  # a tokenizer is not safe across threads
        self._in_memory: dict[bytes, Vectors] = {}
        # The cache is named by what the model computes, since a name may get new weights.
        stamp = hashlib.sha256(self.query("Etude").round(3).tobytes() + name.encode()).hexdigest()
        self._file = cache_folder() / "vectors" / f"{stamp[:16]}.sqlite"

    def query(self, text: str) -> Vectors:
        vector: Vectors = self._encode([text])[0]
        return vector

    def documents(self, texts: Sequence[str]) -> Vectors:
        keyed = [(hashlib.sha256(text.encode(errors="replace")).digest(), text) for text in texts]
        known = {key: self._in_memory[key] for key, _ in keyed if key in self._in_memory}
        missing = {key: text for key, text in keyed if key not in known}
        if missing:
            known |= self._read_cache(list(missing))
        new = {key: text for key, text in missing.items() if key not in known}
        if new:
            vectors = dict(zip(new, self._encode(list(new.values())), strict=True))
            if len(texts) >= MIN_TEXTS_ON_DISK:
                self._write_cache(vectors)
            known |= vectors
        self._in_memory = (
            known if len(self._in_memory) > len(known) + SPARE_VECTORS else self._in_memory | known
        )
        return np.stack([known[key] for key, _ in keyed])

    def _encode(self, texts: list[str]) -> Vectors:
        plain = [text.encode(errors="replace").decode() for text in texts]
        with self._lock:
            found = self._model.encode(plain, normalize_embeddings=True, show_progress_bar=False)
        return np.asarray(found, np.float32)

    def _read_cache(self, keys: Sequence[bytes]) -> dict[bytes, Vectors]:
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._file)) as store:
            rows = (store.execute("select * from vectors where key = ?", [key]) for key in keys)
            return {key: np.frombuffer(data, np.float32) for result in rows for key, data in result}
        return {}

    def _write_cache(self, vectors: dict[bytes, Vectors]) -> None:
        with suppress(OSError, sqlite3.Error):  # it is only a cache
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._file)) as store, store:
                store.execute(
                    "create table if not exists vectors (key blob primary key, data blob)"
                )
                rows = [(key, vector.tobytes()) for key, vector in vectors.items()]
                store.executemany("insert or replace into vectors values (?, ?)", rows)


@cache
def embedder(name: str) -> Embedder:
    return Embedder(name)


class Ranking:
    """Ranks a fixed list of texts against a query."""

    def __init__(
        self,
        texts: Sequence[str],
        words: Sequence[list[str]],
        config: SkillsConfig,
    ) -> None:
        self._index = None if config.retrieval == "dense" else Bm25Index(words)
        self._embedder = None if config.retrieval == "bm25" else embedder(config.embedding)
        self._vectors = self._embedder.documents(texts) if self._embedder else None

    def best(self, query: str, count: int, among: NDArray[np.bool_] | bool = True) -> list[int]:
        """The indices of the best `count` texts, of those that the mask `among` allows."""
        scores = [self._index.scores(query)] if self._index else []
        if self._embedder and self._vectors is not None:
            scores.append(2 + self._vectors @ self._embedder.query(query))  # so each is above 0
        if len(scores) == 1:
            return best_of(scores[0] * among, count)
        fused: Counter[int] = Counter()
        for method_scores in scores:
            ranked = enumerate(best_of(method_scores * among, max(count, FUSED)), FUSION_OFFSET)
            fused.update({index: 1 / rank for rank, index in ranked})
        return [index for index, _ in fused.most_common(count)]


class Retriever:
    """Searches one library. The index is rebuilt at the first search after a change."""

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
