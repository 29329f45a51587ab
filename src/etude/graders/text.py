"""Short answers, compared as SQuAD compares them: without case, punctuation or articles."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

ARTICLES = {"a", "an", "the"}
MEANINGFUL = re.compile(r"(?<!\S)-(?=\d)|(?<=\d)[./](?=\d)|(?<=\b[a-z])[-+#](?!\w)")
"""SQuAD would make -5 equal 5, 3.5 equal 35, and A+ equal A-. These marks are kept."""


def words(text: str) -> list[str]:
    folded = unicodedata.normalize("NFKC", text).casefold()
    meaningful = {found.start() for found in MEANINGFUL.finditer(folded)}
    every = "".join(
        c for i, c in enumerate(folded) if i in meaningful or not _is_punctuation(c)
    ).split()
    # "A" may be the whole answer, and so may "+": neither should equal an empty reply.
    return [word for word in every if word not in ARTICLES] or every or folded.split()


def exact_match(reply: str, answers: Sequence[str]) -> float:
    return float(any(words(reply) == words(answer) for answer in answers))


def token_f1(reply: str, answers: Sequence[str]) -> float:
    """The best F1, over the answers, between the reply's words and the answer's."""
    predicted = Counter(words(reply))
    golds = (Counter(words(answer)) for answer in answers)
    return max(
        2 * (predicted & gold).total() / (predicted.total() + gold.total() or 1) for gold in golds
    )


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P") or character in "$+<=>^`|~"
