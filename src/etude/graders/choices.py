"""Finding the letter that a reply to a multiple-choice question picks."""

import re
from collections.abc import Mapping

from etude.graders.math_answers import BOX, final_answer

DECORATION = re.compile(r"\\(?:text|math)\w*|\\[()\[\]]|[*_`\"$(\[\]{}]")
STATED = re.compile(r"<answer>|\banswer(?: is\s*:?|\s*[:=])", re.I)
NAMED = re.compile(r"\b(?:option|choice)(?: is)?:?(?! [A-Z] is (?:not|wrong|incorrect))", re.I)
OPENING = re.compile(
    r"\s*(?i:option |choice )?(?:([A-Z])(?![\w'’])|([a-z])(?=[.)]?\s*(?:$|</)))(.*)", re.M
)
ANOTHER = re.compile(
    r"(?:^[\s),;/&]+|\b(?:or|and)\s+|[.)]\s.*\s(?=[A-Z][.)]\s))([A-Z])(?![\w'’])(?!(?<=[AI]) [a-z])"
)
"""A second letter in the same statement. The words "I" and "A" are not one."""


def chosen(reply: str, options: Mapping[str, str]) -> str | None:
    """A boxed letter; else the last stated answer; else an opening letter, or a named one."""
    text = DECORATION.sub("", reply).strip()
    boxed = [DECORATION.sub("", final_answer(reply) or "")] if BOX.search(reply) else []
    stated, named = (
        [text[m.end() :][:300] for m in cue.finditer(text)][::-1] for cue in (STATED, NAMED)
    )
    alone = [text[:300]] if re.match(r"[A-Za-z](?:[.:)]|$)", text) else []
    for statement in (*boxed, *stated, *alone, *named):
        if found := OPENING.match(statement):
            letter, rest = (found[1] or found[2]).upper(), found[3]
            is_word = letter in "AI" and re.match(r" (?!or |and |is |because )[a-z]", rest)
            if letter in options and not is_word:
                rest = rest.replace(DECORATION.sub("", options[letter]), "", 1)  # "Both A and B"
                hedges = set(ANOTHER.findall(rest)) & set(options) - {letter}
                return None if hedges else letter
    return None
