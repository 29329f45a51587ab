"""Grading maths replies. Plain numbers are compared here, and the rest in killable workers."""

import atexit
import json
import queue
import re
import select
import subprocess
import sys
from functools import cache

from etude.graders.math_answers import MAX_ANSWER, final_answer, gold_answer, plain_number

START_SECONDS = 120.0
CLOCK = re.compile(r"(?:\d+:)+\d{2,}")
BASE = re.compile(r"\d_\{?(\d+)")


class MathGrader:
    """Any thread may grade. Waiting for a free worker does not count towards `seconds`."""

    def __init__(self, workers: int = 2, seconds: float = 5.0) -> None:
        self._seconds = seconds
        self._all = [_Worker() for _ in range(workers)]
        self._free: queue.LifoQueue[_Worker] = queue.LifoQueue()
        for worker in self._all:
            self._free.put(worker)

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
        worker = self._free.get()
        try:
            return float(worker.compare(gold, answer, self._seconds))
        finally:
            self._free.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.stop()


@cache
def shared_grader() -> MathGrader:
    """One pool for the process. Its workers start when they are first needed."""
    grader = MathGrader()
    atexit.register(grader.close)
    return grader


def _spelling(answer: str) -> str:
    return re.sub(
        r"(?<!\d)\s+|\s+(?!\d)|\\left|\\right", "", re.sub(r"\\text\{(.*?)\}", r"\1", answer)
    )


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def compare(self, gold: str, answer: str, seconds: float) -> bool:
        if self._process is None or self._process.poll() is not None:
            self._start()
        verdict = self._exchange(json.dumps([gold, answer, seconds]) + "\n", seconds + 1)
        return verdict == b"true\n"

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()

    def _start(self) -> None:
        self.stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "etude.graders.math_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            process_group=0,  # Ctrl-C is for the parent. The worker ends when its input does.
        )
        if not self._exchange("", START_SECONDS):
            raise RuntimeError(
                "the maths grader did not start; `python -m etude.graders.math_worker` shows why"
            )

    def _exchange(self, line: str, seconds: float) -> bytes:
        """The worker's answer. Nothing, and the worker is stopped, if it died or is late."""
        process = self._process
        assert process and process.stdin and process.stdout
        process.stdin.write(line.encode())
        waiting = select.poll()
        waiting.register(process.stdout, select.POLLIN)
        answer = process.stdout.readline() if waiting.poll(seconds * 1000) else b""
        if not answer:
            self.stop()
        return answer
