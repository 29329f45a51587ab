"""Finding the letter that a reply to a multiple-choice question picks."""

import re
from collections.abc import Iterator, Mapping

from etude.graders.math_answers import boxes_in, last_run

DECORATION = re.compile(r"\\(?:text|math|boxed|fbox)\w*|\\[()\[\] ]|[*_`\"$(\[\]{}]")
STATED = re.compile(r"<answer>|\banswer(?: is\s*:?|\s*[:=])", re.I)
NAMED = re.compile(r"\b(?:option|choice)(?: is)?:?", re.I)
NEXT_QUESTION = re.compile(r"^(?:Question|Q):", re.M)
"""A base model goes on to a question of its own. MMLU-Pro stops generating there."""
LETTER = r"(?<![\w'’])([A-Z])(?![\w'’])(?!(?<=[AI]) (?!or |and |is |because )[a-z])"
"""A capital on its own, other than the words "A" and "I"."""
OPENING = re.compile(rf"\s*(?i:option |choice )?(?:{LETTER}|([a-z])(?=[.)]?\s*(?:$|</)))(.*)", re.M)
FORMULA = re.compile(r"\s*(?:[=+^<>≈]\s*[^/\s]|\\[a-z]|/[a-z\d]|- ?[A-Z]$)")
LISTED = re.compile(rf"[\s),;/&]+(?i:option )?{LETTER}(?!\)? (?:is|are|would|does)\b)")
OFFERED = re.compile(rf"\b(?i:or|and|maybe|perhaps|possibly|also|be),?\s+(?i:option )?{LETTER}")
DISMISSAL = re.compile(
    r"\b(?:not|never|neither|nor|wrong|incorrect|false|unlike|than|eliminate|rules? out)\b"
    r"|n[’']t\b",
    re.I,
)
REASON = re.compile(r"\b(?:because|since|as|while|whereas|which)\b")
MAX_CHARACTERS = 300


def chosen(reply: str, options: Mapping[str, str]) -> str | None:
    """The last letter that is boxed or stated; else one that opens the reply, or that it cites.

    A statement that offers several letters picks none.
    """
    reply = _before_next_question(reply)
    options = {letter: _plain(text).rstrip(".") for letter, text in options.items()}
    for statement in _statements(reply):
        if found := OPENING.match(statement):
            letter = (found[1] or found[2]).upper()
            if letter in options:
                rest = found[3].replace(options[letter], "", 1)  # an option may be "Both A and B"
                listing = _lists_options(statement[found.end() :], options)
                if not listing and not FORMULA.match(rest):
                    return None if _hedges(rest, letter, options) else letter
    return _cited(_plain(reply), options)


def _plain(text: str) -> str:
    return re.sub(r"[^\S\n]+", " ", DECORATION.sub("", text)).strip()


def _before_next_question(reply: str) -> str:
    answered = STATED.search(reply)
    question = answered and NEXT_QUESTION.search(reply, answered.end())
    return reply[: question.start()] if question else reply


def _statements(reply: str) -> Iterator[str]:
    """Texts that may begin with the chosen letter, the most decisive first."""
    run = last_run(reply, boxes_in(reply))
    if run:
        yield from _stated(_plain(reply[run[-1].end :]))
        yield ", ".join(_plain(box.content or "") for box in run)
    text = _plain(reply)
    yield from _stated(text)
    if re.match(r"[A-Za-z](?:[.:)]|$)", text):
        yield text[:MAX_CHARACTERS]


def _stated(text: str) -> list[str]:
    return [text[cue.end() : cue.end() + MAX_CHARACTERS] for cue in STATED.finditer(text)][::-1]


def _hedges(rest: str, letter: str, options: Mapping[str, str]) -> bool:
    """Whether what follows a letter on its line offers another, rather than explains the pick."""
    others = set(options) - {letter}
    if (listed := LISTED.match(rest)) and listed[1] in others:
        return True
    for sentence in re.split(r"(?<=[\w)][\w)][.!?])\s", REASON.split(rest)[0]):
        first = next((m for m in re.finditer(LETTER, sentence) if m[1] in others), None)
        offered = {m.start(1) for m in OFFERED.finditer(sentence)}
        if first and first.start(1) in offered and not DISMISSAL.search(sentence):
            return True
    labels = set(re.findall(r"\s([A-Z])[.)](?:\s|$)", rest)) & others
    repeats_options = len(labels) > 1 or bool(_citations(rest, options) & others)
    return repeats_options and not DISMISSAL.search(rest) and not REASON.search(rest)


def _lists_options(following: str, options: Mapping[str, str]) -> bool:
    """Whether the next line is one more option, and nothing else."""
    line = re.fullmatch(
        r"([A-Z])(?:[.):]+ ?(.*?)\.?)?", following.strip().partition("\n")[0].strip()
    )
    return line is not None and line[1] in options and line[2] in (None, "", options[line[1]])


def _citations(text: str, options: Mapping[str, str]) -> set[str]:
    """The letters that stand before their own option's text."""
    letters = set()
    for label in re.finditer(r"(?<![\w'’])([A-Z])[.):]+ ?", text):
        if option := options.get(label[1]):
            following = text[label.end() : label.end() + len(option) + 2]
            if re.match(rf"{re.escape(option)}(?!\w|[.,]\d)", following, re.I):
                letters.add(label[1])
    return letters


def _cited(text: str, options: Mapping[str, str]) -> str | None:
    """The one option that the reply last favours, by giving its text or as "option B"."""
    earlier: set[str] = set()
    for paragraph in reversed(text.split("\n\n")):
        letters: set[str] = set()
        for line in paragraph.split("\n"):
            letters |= _favoured(line, options)
        if earlier:  # a list of the options may have a blank line after each
            is_list = letters - earlier and re.match(r"\W*[A-Z][.):]", paragraph)
            return None if is_list else earlier.pop()
        if len(letters) > 1:
            return None
        if letters and not re.match(r"\W*[A-Z][.):]", paragraph):
            return letters.pop()
        earlier = letters
    return earlier.pop() if earlier else None


def _favoured(line: str, options: Mapping[str, str]) -> set[str]:
    for letter, option in options.items():  # "C (Chalk)" and "Chalk (C)", less their "("
        for form in (f" {letter} {option})", f" {option} {letter})"):
            line = line.replace(form, f" {letter}) {option}")
    cited = _citations(line, options)
    for letter in cited:  # the option's own words dismiss nothing
        line = re.sub(rf"(?<={letter})[.):]+ ?{re.escape(options[letter])}", ")@", line, flags=re.I)
    letters = set()
    for clause in re.split(r"(?<=[.!?;])\s|\b(?:because|since|so|but)\b|, (?=not\b)", line):
        named = (OPENING.match(clause, cue.end()) for cue in NAMED.finditer(clause))
        found = {m[1] for m in named if m} | set(re.findall(r"([A-Z])\)@", clause))
        if found and not DISMISSAL.search(clause):
            letters |= found | set(OFFERED.findall(clause))
    return letters & set(options)
