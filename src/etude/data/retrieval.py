"""BM25 search over a list of texts."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def words(text: str) -> list[str]:
    """A text's words, without case or accents. With no spaces, as in Chinese, its characters."""
    folded = unicodedata.normalize("NFKD", text.casefold())
    return re.findall(
        r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+", re.sub(r"[\u0300-\u036f]", "", folded)
    )


class Bm25Index:
    """An index of texts, or of their `words`. Any thread may search it."""

    def __init__(self, texts: Sequence[str | list[str]]) -> None:
        import bm25s

        split = [words(text) if isinstance(text, str) else text for text in texts]
        self._size = len(texts)
        self._ranker = bm25s.BM25() if any(split) else None
        if self._ranker:
            self._ranker.index(split, show_progress=False)

    def search(self, query: str, count: int) -> list[int]:
        """The indices of the best texts that share a word with the query."""
        return best_of(self.scores(query), count)

    def scores(self, query: str) -> NDArray[Any]:
        ranker = self._ranker
        known = [word for word in words(query) if word in ranker.vocab_dict] if ranker else []
        return np.asarray(ranker.get_scores(known)) if ranker and known else np.zeros(self._size)


def best_of(scores: NDArray[Any], count: int) -> list[int]:
    """The indices of the highest scores above 0; of equals, the first."""
    count = min(count, len(scores))
    if not count:
        return []
    indices = np.flatnonzero((scores >= np.partition(scores, -count)[-count]) & (scores > 0))
    best: list[int] = indices[np.argsort(-scores[indices], kind="stable")[:count]].tolist()
    return best
