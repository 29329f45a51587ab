"""Finding the one final answer in a maths reply, or in a worked gold solution."""

import re
from fractions import Fraction

NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|-?\.\d+"
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
QUANTITY = re.compile(
    rf"(?:\\pm\s*|±\s*)?(?<![\w.])(?:{NUMBER})"
    r"(?::\d\d ?(?i:[ap]\.?m)\b|[/:^]\d+|[eE][-+]?\d+| \d+/\d+| ?(?:\\?pi\b|π))*"
    rf"(?: (?:{'|'.join(SCALES)})\b)?"
)
FILLER = re.compile(r"(?:(?:therefore|thus|then|simply|just|about|approximately),?\s+|[\s\\$€£])*")
MATH_SPAN = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
BOX = re.compile(r"\\(?:boxed|fbox)\s*(\{|\s?[^\s${]+)")
STATED = re.compile(
    r"<answer>((?s:.{0,1000}?))</answer>"
    r"|^\s*####[ \t]*(?=[-$\\(.\d*])(?!\d+\.\s+\w|\*+[a-z])(.+)"  # and not a Markdown heading
    r"|\banswer\b\**(?: is\b\**:?|\s*[:=])\**\s*(?!\s|\d+\.\s+\w)(.+)",  # nor a list
    re.I | re.M,
)
MAX_ANSWER = 1000


def final_answer(reply: str) -> str | None:
    """The last box; else what the last "####" or "answer is" states; else the last quantity."""
    reply = re.sub(r"-\\?[$€£](?=\d)", "-", reply.replace("\N{MINUS SIGN}", "-"))
    reply = re.sub(r"\\boxed\{\s*\}", "", reply).strip()  # an echo of the instruction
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
    """The value of an answer that is one decimal, simple fraction or mixed number."""
    text = re.sub(r"\\?\$|\\!|\\,|\\?%$", "", answer.strip()).replace("{,}", ",")
    if len(text) > MAX_ANSWER:
        return None
    number, _, scale = text.rpartition(" ")
    if scale in SCALES and (value := plain_number(number)) is not None:
        return value * SCALES[scale]
    if mixed := re.fullmatch(r"(-?)(\d+) (\d+/0*[1-9]\d*)", text):
        return (int(mixed[2]) + Fraction(mixed[3])) * (-1 if mixed[1] else 1)
    if re.fullmatch(rf"(?:{NUMBER})(?:[eE][-+]?\d{{1,3}})?|-?\d+/0*[1-9]\d*", text):
        return Fraction(text.replace(",", ""))
    return None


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
    # Only a number that comes at once is the answer. A later one may be part of the working.
    result = FILLER.sub("", sentence.rpartition("=")[2], count=1)
    if quantity := QUANTITY.match(result):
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
