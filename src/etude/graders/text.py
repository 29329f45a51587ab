"""Short answers, compared as SQuAD compares them: without case, punctuation or articles."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

ARTICLES = {"a", "an", "the"}


def words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", text).casefold()
    every = "".join(c for c in folded if not _is_punctuation(c)).split()
    # "A" may be the whole answer, and so may "+": neither should equal an empty reply.
    return [word for word in every if word not in ARTICLES] or every or folded.split()


def exact_match(reply: str, answers: Sequence[str]) -> float:
    return float(any(words(reply) == words(answer) for answer in answers))


def token_f1(reply: str, answers: Sequence[str]) -> float:
    """The best F1, over the answers, between the reply's words and the answer's."""
    said = Counter(words(reply))
    golds = (Counter(words(answer)) for answer in answers)
    return max(2 * (said & gold).total() / (said.total() + gold.total() or 1) for gold in golds)


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P") or character in "$+<=>^`|~"
