r"""The `\boxed{}` answers in a text."""

import re
from typing import NamedTuple

BOX = re.compile(r"\\(?:boxed|fbox)\s*(\{|\s?[^\s${]+)")
SPACING = re.compile(r"\\(?:text\w*|q?quad|[()\[\],; ])|[\s${}*]")
JOINING = re.compile(r"(?:[,;]|[,;]?(?:and|or)(?:maybe|possibly|perhaps)?)(?:[a-zA-Z](?:_\w)?=)?")
MOST_BOXES = 100


class Box(NamedTuple):
    start: int
    end: int
    content: str | None
    """None if the text is cut off inside it."""


def boxes_in(text: str) -> list[Box]:
    """Of nested boxes, the innermost. An empty one only echoes the instruction, and is left out."""
    openings = list(BOX.finditer(text))[-MOST_BOXES:]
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
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return Box(opening.start(), token.end(), text[opening.end() : token.start()].strip())
    return Box(opening.start(), limit, None)
