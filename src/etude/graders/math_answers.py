"""Finding the one final answer in a maths reply, or in a worked gold solution."""

import re
from fractions import Fraction

NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|-?\.\d+"
QUANTITY = re.compile(
    rf"(?:\\pm\s*|±\s*)?(?<![\w.])(?:{NUMBER})(?::\d\d ?(?i:[ap]\.?m)\b|[/:^]\d+|[eE][-+]?\d+)*"
)
MATH_SPAN = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
BOX = re.compile(r"\\(?:boxed|fbox)\s*(\{|\s?[^\s${]+)")
STATED = re.compile(
    r"<answer>(.{0,1000}?)</answer>"
    r"|^\s*####[ \t]*(?=[-$\\(.\d*])(?!\d+\.\s+\w|\*+[a-z])(.+)"  # and not a Markdown heading
    r"|\banswer\b\**(?: is\b\**:?|\s*[:=])\**\s*(.+)",
    re.I | re.M,
)
MAX_ANSWER = 1000


def final_answer(reply: str) -> str | None:
    """The last box; else what the last "####" or "answer is" states; else the last quantity."""
    reply = reply.replace("\N{MINUS SIGN}", "-").strip()
    if boxes := list(BOX.finditer(reply)):
        return _boxed(reply, boxes[-1])
    for statement in reversed(list(STATED.finditer(reply))):
        if answer := _stated(next(part for part in statement.groups() if part is not None)):
            return answer
    if "\n" not in reply and _is_formula(reply):
        return _bare(reply)
    spans = list(MATH_SPAN.finditer(reply[-MAX_ANSWER:]))
    if spans and not re.search(r"\d", reply[-MAX_ANSWER:][spans[-1].end() :]):
        span = next(filter(None, spans[-1].groups()))
        if _is_formula(span):
            return span
    quantities = QUANTITY.findall(reply)
    return quantities[-1] if quantities else None


def gold_answer(answer: str) -> str:
    """The answer itself, out of GSM8K's or MATH's worked solution if it is one."""
    if BOX.search(answer):
        return final_answer(answer) or answer
    return _bare(answer.rpartition("####")[2].replace("\N{MINUS SIGN}", "-"))


def plain_number(answer: str) -> Fraction | None:
    """The value of an answer that is one decimal or one simple fraction."""
    text = re.sub(r"\\?\$|\\!|\\,|\\?%$", "", answer.strip()).replace("{,}", ",")
    if len(text) > MAX_ANSWER or not re.fullmatch(rf"{NUMBER}|-?\d+/0*[1-9]\d*", text):
        return None
    return Fraction(text.replace(",", ""))


def _boxed(text: str, box: re.Match[str]) -> str | None:
    if box[1] != "{":
        return box[1].strip()
    depth = 1
    for token in re.finditer(r"\\.|[{}]", text[box.end() :]):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return text[box.end() : box.end() + token.start()].strip()
    return None  # cut off inside the box


def _stated(line: str) -> str | None:
    sentence = re.split(r"\.\s", line[:MAX_ANSWER].replace("**", ""), maxsplit=1)[0]
    if _is_formula(sentence):
        return _bare(sentence)
    if re.search(r"\bor\b", sentence):  # a hedge is taken whole, and so matches neither guess
        return sentence
    if (span := MATH_SPAN.search(sentence)) and _is_formula(span[0]):
        return _bare(span[0])
    if quantity := QUANTITY.search(sentence):
        return quantity[0]
    return _bare(sentence) if len(sentence.split()) == 1 else None


def _is_formula(text: str) -> bool:
    """No words, outside LaTeX's commands and its text boxes."""
    return not re.search(
        r"[^\W\d_]{2}", re.sub(r"\\(text|mbox|begin|end)\w*\{.*?\}|\\[a-zA-Z]+", " ", text)
    )


def _bare(text: str) -> str:
    text = text.strip().removesuffix(".").strip()
    span = MATH_SPAN.fullmatch(text.removesuffix("$") if text.endswith("$$") else text)
    return next(filter(None, span.groups())).strip() if span else text
