"""Grading maths replies. Plain numbers are compared here, and the rest in killable workers."""

import re
from functools import cache

from etude.graders.math_answers import MAX_ANSWER, final_answer, gold_answer, plain_number
from etude.graders.workers import Workers

CLOCK = re.compile(r"(?:\d+:)+\d{2,}")
BASE = re.compile(r"\d_\{?(\d+)")


class MathGrader:
    """Any thread may grade. Waiting for a free worker does not count towards `seconds`."""

    def __init__(self, workers: int = 2, seconds: float = 5.0) -> None:
        self._seconds = seconds
        self._workers = Workers("etude.graders.math_worker", workers)

    def grade(self, reply: str, gold: str) -> float:
        """1 if the reply's final answer equals the gold one. An answer too hard to compare is 0."""
        answer, gold = final_answer(reply), gold_answer(gold)
        if not answer or len(answer) > MAX_ANSWER:
            return 0.0
        if _spelling(answer) == _spelling(gold):
            return 1.0
        if CLOCK.search(gold) or CLOCK.search(answer):  # a parser would read a division
            times = [
                [list(map(int, c.split(":"))) for c in CLOCK.findall(t)] for t in (gold, answer)
            ]
            halves = {
                half for t in (gold, answer) for half in re.findall(r"[ap](?=\.?m)", t.lower())
            }
            return float(times[0] == times[1] and len(halves) < 2)
        bases = {*BASE.findall(gold), *BASE.findall(answer)}
        if len(bases) > 1 or re.fullmatch(
            r"\d+(\s+\d{1,2})+", answer
        ):  # a parser would drop or add
            return 0.0
        expected, found = plain_number(gold), plain_number(answer)
        loose = re.search(r"%|\.\d{6}", f"{gold} {answer}")  # a percentage, or a rounded decimal
        if expected is not None and found is not None and (expected == found or not loose):
            return float(expected == found)
        if not loose:  # LaTeX has no 1e-5 and no "2 million"
            gold, answer = (
                text if v is None else str(v) for text, v in ((gold, expected), (answer, found))
            )
        return float(self._workers.ask(self._seconds, gold, answer) is True)

    def close(self) -> None:
        self._workers.close()


@cache
def shared_grader() -> MathGrader:
    """One pool for the process. Its workers start when they are first needed."""
    return MathGrader()


def _spelling(answer: str) -> str:
    return re.sub(
        r"(?<!\d)\s+|\s+(?!\d)|\\left|\\right", "", re.sub(r"\\text\{(.*?)\}", r"\1", answer)
    )
