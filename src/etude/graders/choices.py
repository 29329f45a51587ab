"""Finding the letter that a reply to a multiple-choice question picks."""

import re
from collections.abc import Collection

from etude.graders.math_answers import BOX, final_answer

LETTER = r"[\s*(\[$]*(?:\\text\w*\{)?\(?([A-Z])\b[})\]$*]*"
STATED = re.compile(
    rf"(?i:<answer>|\b(?:answer|option|choice)\**(?: is)?\**\s*:?){LETTER}"
    r"(?!\s*(?:or|and|,|/)\W*[A-Z]\b)"
)
ALONE = re.compile(rf"{LETTER}(?:[.:)]\s.*|\.?\s*)")


def chosen(reply: str, letters: Collection[str]) -> str | None:
    """A boxed letter; else the last one stated; else a one-line reply that opens with one."""
    if BOX.search(reply):
        found = ALONE.fullmatch(final_answer(reply) or "")
    else:
        found = next(reversed(list(STATED.finditer(reply))), None) or ALONE.fullmatch(reply.strip())
    return found[1] if found and found[1] in letters else None
