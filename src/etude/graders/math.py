"""Grading maths replies. Plain numbers are compared here, and the rest in killable workers."""

import re
from functools import cache

from etude.graders.math_answers import BOX, final_answer, gold_answer, statements
from etude.graders.quantities import (
    MAX_ANSWER,
    TEXT,
    plain_number,
    several_numbers,
    spreadsheet_number,
    units_conflict,
    without_unit,
)
from etude.graders.workers import Workers

CLOCK = re.compile(r"(?:\d+:)+\d{2,}")
MAX_WORDS = 6
"""The most words in an answer. More make it a worked solution."""
PHRASE = re.compile(r"(?=.*[^\W\d_]{2})[\w .'’-]+")
BASE = re.compile(r"\d_\{?(\d+)")


class MathGrader:
    """Grades replies, for any thread. Waiting for a free worker does not count in `seconds`."""

    def __init__(self, workers: int = 2, seconds: float = 5.0) -> None:
        self._seconds = seconds
        self._workers = Workers("etude.graders.math_worker", workers)

    def grade(self, reply: str, gold: str) -> float:
        """1 if the reply's final answer equals the gold one. An answer too hard to compare is 0."""
        return float(any(self._answers(reply, reading) for reading in readings(gold_answer(gold))))

    def _answers(self, reply: str, gold: str) -> bool:
        """Whether the reply's final answer is this gold one."""
        golds = several_numbers(gold)
        answer = final_answer(reply, len(golds or gold.split(", ")))
        phrase = _phrase(gold)
        if PHRASE.fullmatch(phrase) and len(phrase.split()) <= MAX_WORDS:
            stated = [answer or ""] if BOX.search(reply) else statements(reply)[-1:] or [reply]
            if phrase == _phrase(stated[0]):
                return True
        if not answer or len(answer) > MAX_ANSWER:
            return False
        answers = several_numbers(answer)
        if golds and answers:
            in_order = (sorted(v, key=lambda n: plain_number(n) or 0) for v in (golds, answers))
            return len(golds) == len(answers) and all(map(self._equal, *in_order))
        if answers and plain_number(without_unit(gold)) is not None:
            if re.match(r"\d+ and (?:\d+/|\\[dt]?frac)", answer):  # "3 and 3/4"
                return self._equal(gold, " ".join(answers))
            return all(self._equal(gold, number) for number in answers)  # "1/2 or 0.5"
        return self._equal(", ".join(golds or [gold]), ", ".join(answers or [answer]))

    def _equal(self, gold: str, answer: str) -> bool:
        if _spelling(answer) == _spelling(gold):
            return True
        if CLOCK.search(gold) or CLOCK.search(answer):  # a parser would read a division
            return _same_times(gold, answer)
        # Beside a formula, the m of "2 m" is a variable.
        numbers = without_unit(gold), without_unit(answer)
        if None not in map(plain_number, numbers):
            if units_conflict(gold, answer):
                return False
            gold, answer = numbers
        bases = {*BASE.findall(gold), *BASE.findall(answer)}
        if len(bases) > 1 or re.fullmatch(r"\d+(\s+\d{1,2})+", answer):
            return False  # a parser would drop the base, or add the numbers
        expected, found = plain_number(gold), plain_number(answer)
        loose = re.search(r"%|\.\d{6}", f"{gold} {answer}")  # a percentage, or a rounded decimal
        if expected is not None and found is not None and (expected == found or not loose):
            return expected == found
        if not loose:  # LaTeX has no 1e-5 and no "2 million"
            gold = gold if expected is None else str(expected)
            answer = answer if found is None else str(found)
        return self._workers.ask(self._seconds, gold, answer) is True

    def close(self) -> None:
        self._workers.close()


@cache
def shared_grader() -> MathGrader:
    """The process's one grader. Its workers start when they are first needed."""
    return MathGrader()


def readings(gold: str) -> list[str]:
    """What a gold answer may mean. "3,5" is one number in much of Europe, and two elsewhere."""
    number = spreadsheet_number(gold)
    if number is None:
        return [gold]
    return [number, gold] if "," in gold else [number]


def _same_times(gold: str, answer: str) -> bool:
    """Whether both give the same clock times, in one half of the day, and the answer no more."""
    texts = gold, answer
    times = [[list(map(int, clock.split(":"))) for clock in CLOCK.findall(text)] for text in texts]
    halves = {half for text in texts for half in re.findall(r"[ap](?=\.?m)", text.lower())}
    other_numbers = [set(re.findall(r"\d+", CLOCK.sub("", text))) for text in texts]
    return times[0] == times[1] and len(halves) < 2 and other_numbers[1] <= other_numbers[0]


def _phrase(answer: str) -> str:
    words = TEXT.sub(r"\1", answer).replace("\\ ", " ").replace("**", "").casefold().split()
    return " ".join(words).removesuffix(".").removeprefix("the ")


def _spelling(answer: str) -> str:
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)|\\left|\\right", "", TEXT.sub(r"\1", answer))
