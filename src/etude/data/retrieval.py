"""BM25 search over a list of texts."""

import re
import unicodedata
from collections.abc import Sequence


def words(text: str) -> list[str]:
    """Without case or accents. In scripts with no spaces, each character is a word."""
    folded = unicodedata.normalize("NFKD", text.casefold())
    return re.findall(
        r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+", re.sub(r"[\u0300-\u036f]", "", folded)
    )


class Index:
    """Any thread may search it."""

    def __init__(self, texts: Sequence[str]) -> None:
        import bm25s

        self._ranker = bm25s.BM25()
        self._ranker.index([words(text) for text in texts], show_progress=False)

    def search(self, query: str, count: int) -> list[int]:
        """The places of the best texts that share a word with the query."""
        if not (known := [word for word in words(query) if word in self._ranker.vocab_dict]):
            return []
        scores = self._ranker.get_scores(known)
        best = (-scores).argpartition(min(count, len(scores)) - 1)[:count].tolist()
        return sorted((i for i in best if scores[i] > 0), key=lambda i: (-scores[i], i))
