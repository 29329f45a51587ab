"""Finding the one final answer in a maths reply, or in a worked gold solution."""

import re
from typing import NamedTuple

from etude.graders.quantities import (
    MAX_ANSWER,
    NUMBER,
    SCALES,
    several_numbers,
    with_plain_signs,
)

FRACTION = r"\\[dt]?frac\{\d+\}\{\d+\}"
QUANTITY = re.compile(
    rf"(?:\\pm\s*|±\s*)?(?:-?{FRACTION}|(?<![\w.])(?:{NUMBER}))"
    rf"(?::\d\d ?(?i:[ap]\.?m)\b|[/:^]\d+|[eE][-+]?\d+| \d+/\d+| ?{FRACTION}| ?(?:\\?pi\b|π)"
    r"| ?\\sqrt\{\d+\}| ?√\d+|[²³])*"
    rf"(?: (?:{'|'.join(SCALES)})\b)?"
)
FILLER = re.compile(
    r"(?:(?:therefore|thus|then|simply|just|about|approximately),?\s+|\s|\\?[$€£](?=[-.\d]))*"
)
MATH_SPAN = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
DISPLAY = re.compile(r"(?<!\\)\\\[.{0,1000}?\\\]|\$\$.{0,1000}?\$\$", re.S)
STATED = re.compile(
    r"<answer>((?s:.{0,1000}?))</answer>"
    r"|^\s*####[ \t]*(?=[-$\\(.\d*])(?!\d+\.\s+\w|\*+[a-z])(.+)"  # and not a Markdown heading
    r"|\banswer\b\**(?: is\b\**:?|\s*[:=])\**\s*(?!\s|\d+\.\s+\w)(.+)",  # nor a list
    re.I | re.M,
)
LATEX_WORDS = re.compile(r"\\(text|mbox|mathrm|begin|end)\w*\{.*?\}|\\[a-zA-Z]+")
WORD = re.compile(r"[^\W\d_]{2}")
EQUALS = re.compile(r"=|\b(?:is|are|equals)\b")
UNIT_POWER = re.compile(r"(?:(?<=\b[ckm]m|\bft|\bin)|(?<=\d m)|(?<=units))\^\{?[23]\}?")
SECOND = re.compile(r",? (?:and(?: also)?|to) ")
JOINED = re.compile(rf"(?<![\w.])(?:{NUMBER})\$?,? (?:or|and) \$?(?:[a-z] ?= ?)?$")
"""A number that the next one is joined to."""
BOX = re.compile(r"\\(?:boxed|fbox)\s*(\{|\s?[^\s${]+)")
SPACING = re.compile(r"\\(?:text\w*|q?quad|[()\[\],; ])|[\s${}*]")
JOINING = re.compile(r"(?:[,;]|[,;]?(?:and|or)(?:maybe|possibly|perhaps)?)(?:[a-zA-Z](?:_\w)?=)?")
MAX_BOXES = 100


class Box(NamedTuple):
    """A `boxed` or `fbox` answer, and where it is in a text."""

    start: int
    end: int
    content: str | None
    """None if the text is cut off inside it."""


def final_answer(reply: str, values: int = 1) -> str | None:
    """The last box; else what the last "####" or "answer is" states; else the last quantity.

    Where several `values` are asked for, a reply with that many boxes answers with all of them.
    """
    reply = _tidied(reply)
    if boxes := boxes_in(reply):
        each = len({box.content for box in boxes}) == values
        return _joined(boxes if each else last_run(reply, boxes))
    for line in reversed(statements(reply)):
        if answer := _stated(line):
            return answer
    if "\n" not in reply and _is_formula(reply):
        return _bare(reply)
    return _last_value(reply)


def gold_answer(answer: str) -> str:
    """The answer itself. Of a worked solution, what follows "####", or its last line's boxes."""
    answer = _tidied(answer)
    if boxes := boxes_in(answer):
        start = min(answer.rfind("\n", 0, boxes[-1].start), last_run(answer, boxes)[0].start)
        return _joined([box for box in boxes if box.start >= start]) or answer
    return _bare(answer.rpartition("####")[2])


def statements(reply: str) -> list[str]:
    """What follows each "answer is", "####" or the like."""
    found = STATED.finditer(reply)
    return [next(part for part in match.groups() if part is not None) for match in found]


def _tidied(text: str) -> str:
    text = DISPLAY.sub(lambda display: " ".join(display[0].split()), with_plain_signs(text))
    return re.sub(r"\\boxed\{\s*\}", "", text).strip()  # an echo of the instruction


def _joined(boxes: list[Box]) -> str | None:
    if boxes[-1].content is None:
        return None
    return ", ".join(dict.fromkeys(box.content for box in boxes if box.content))


def _stated(line: str) -> str | None:
    sentence = re.split(r"(?<![ap]\.m)\.\s", line[:MAX_ANSWER].replace("**", ""), maxsplit=1)[0]
    sentence = sentence.strip().removesuffix(".")
    if _is_formula(sentence):
        return _bare(sentence)
    if re.search(r"\bor\b", sentence):  # a hedge is taken whole, and so matches neither guess
        return sentence
    # Only a value that comes at once, or after the last "is", is the answer. Others are working.
    outside = MATH_SPAN.sub(lambda span: "_" * len(span[0]), sentence)
    ends = [found.end() for found in EQUALS.finditer(outside)]
    for start in (0, *ends[-1:]):
        if value := _opening_value(sentence[start:]):
            return value
    if len(sentence.split()) == 1:
        return _bare(sentence)
    return _last_value(sentence) if MATH_SPAN.search(sentence) else None


def _opening_value(text: str) -> str | None:
    """The value or values that a text begins with, without the words that follow."""
    text = text.strip()
    if several_numbers(text):
        return text
    parts = re.split(r",? and |, (?=\$|\\\()", text)
    if len(parts) > 1 and all(_is_formula(part) for part in parts):
        return ", ".join(map(_bare, parts))
    if (span := MATH_SPAN.match(text)) and _is_formula(span[0]):
        is_subject = EQUALS.match(text[span.end() :].lstrip()) or _is_variable(span[0])
        return None if is_subject and re.search(r"\d", text[span.end() :]) else _bare(span[0])
    text = FILLER.sub("", text, count=1)
    quantity = QUANTITY.match(text)
    if not quantity:
        return None
    joining = SECOND.match(text, quantity.end())
    if joining and (second := QUANTITY.match(text, joining.end())):
        return text[: second.end()].replace(" also", "")
    working, equals, result = text.rpartition("=")
    if equals and re.search(r"[-+*/×÷]|\\[a-z]| x \d", working[quantity.end() :]):
        return _opening_value(result)
    word = WORD.search(LATEX_WORDS.sub(lambda found: "#" * len(found[0]), text), quantity.end())
    formula = text[: word.start() if word else None].rstrip(" ,;:(-/")
    goes_on = re.match(r"\s*[-+*/^×÷\\]|[a-zA-Z(]", formula[quantity.end() :])
    return formula if goes_on else quantity[0]


def _last_value(text: str) -> str | None:
    ending = text[-MAX_ANSWER:]
    for span in reversed(list(MATH_SPAN.finditer(ending))):
        if re.search(r"\d", ending[span.end() :]) or not _is_formula(span[0]):
            break
        before = ending[: span.start()]
        if not _is_variable(span[0]) or re.search(r"(?:\b(?:is|to|equals|get)|[:=])\s*$", before):
            return _with_joined(before, _bare(span[0]))
    text = UNIT_POWER.sub("", text)
    quantities = list(QUANTITY.finditer(text))
    if not quantities:
        return None
    before, after = text[: quantities[-1].start()], text[quantities[-1].start() :]
    if before.endswith(("^", "_", "√", "}{", "sqrt{", "^{", "_{")):  # it is part of a formula
        return _bare(before.split()[-1] + after.split()[0])
    return _with_joined(before, quantities[-1][0])


def _with_joined(before: str, value: str) -> str:
    """The value with any that is joined to it: the second of "4 or 9" is no answer alone."""
    joined = JOINED.search(before[-100:])
    return joined[0].replace("$", "") + value if joined else value


def _is_variable(span: str) -> bool:
    return bool(re.fullmatch(r"(?:[a-zA-Z]|\\(?!pi|infty)[a-z]+)(?:_\w|\([a-z]\))?", _bare(span)))


def _is_formula(text: str) -> bool:
    """Whether text has no words, outside LaTeX's commands and its text boxes."""
    return not WORD.search(LATEX_WORDS.sub(" ", text))


def _bare(text: str) -> str:
    text = text.strip().removesuffix(".").strip()
    span = MATH_SPAN.fullmatch(text.removesuffix("$") if text.endswith("$$") else text)
    return next(filter(None, span.groups())).strip().rstrip(".,").strip() if span else text


def boxes_in(text: str) -> list[Box]:
    """A text's innermost boxes. An empty one only echoes the instruction, and is left out."""
    openings = list(BOX.finditer(text))[-MAX_BOXES:]
    ends = [*(opening.start() for opening in openings[1:]), len(text)]
    boxes = [_box(text, opening, end) for opening, end in zip(openings, ends, strict=False)]
    closed = [box for box in boxes[:-1] if box.content is not None]
    return [box for box in closed + boxes[-1:] if box.content != ""]


def last_run(text: str, boxes: list[Box]) -> list[Box]:
    """The last box, with those that only a comma, "and" or "or" joins to it."""
    run = boxes[-1:]
    for box in reversed(boxes[:-1]):
        if not JOINING.fullmatch(SPACING.sub("", text[box.end : run[0].start])):
            break
        run.insert(0, box)
    return run


def _box(text: str, opening: re.Match[str], limit: int) -> Box:
    if opening[1] != "{":
        return Box(opening.start(), opening.end(), opening[1].strip())
    depth = 1
    for token in re.compile(r"\\.|[{}]").finditer(text, opening.end(), limit):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if depth == 0:
            return Box(opening.start(), token.end(), text[opening.end() : token.start()].strip())
    return Box(opening.start(), limit, None)
