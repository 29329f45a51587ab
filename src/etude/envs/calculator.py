"""Word problems with numbers too large to guess at: call a calculator, then answer."""

import operator
import random
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.graders.quantities import plain_number

DECIMAL = r"(\d{1,30}(?:\.\d{1,30})?)"
CALL = re.compile(rf"<calc>\s*{DECIMAL}\s*([-+*/])\s*{DECIMAL}\s*</calc>")
ANSWER = re.compile(r"<answer>([^<]*)</answer>")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}

OPENING = [
    ("system", "Use the calculator: write <calc>expression</calc>, wait for its result, "
               "then write <answer>number</answer>."),
    ("user", "A farm had 431 hens and got 275 more. How many hens are there now?"),
    ("assistant", "<calc>431+275</calc>"),
    ("user", "Result: 706"),
    ("assistant", "<answer>706</answer>"),
    ("user", "One crate takes 48 pears. How many pears go in 215 crates?"),
    ("assistant", "<calc>48*215</calc>"),
    ("user", "Result: 10320"),
    ("assistant", "<answer>10320</answer>"),
]  # fmt: skip
"""Two worked examples, for a model whose template knows nothing of tools."""

PROBLEMS = [
    ("+", "{name} owns {a} {things} and buys {b} more. How many {things} is that in all?"),
    ("+", "{name} sold {a} {things} and still has {b}. How many were there at first?"),
    ("-", "{name} owns {a} {things} and sells {b}. How many {things} remain?"),
    ("-", "{name} wants {a} {things} and has {b} so far. How many are missing?"),
    ("*", "{name} makes {a} {things} each week for {b} weeks. How many {things} are made?"),
    ("*", "There are {a} shelves with {b} {things} on each. How many {things} are there?"),
    ("/", "{a} {things} are split evenly between {b} classes. How many does one class get?"),
    ("/", "{name} sorts {a} {things} into piles of {b}. How many piles are there?"),
]
NAMES = ["Ivy", "Omar", "Lena", "Raj", "Mia", "Tom"]
THINGS = ["marbles", "tiles", "shells", "beads", "nails", "candles"]


def calculate(reply: str) -> str | None:
    """The calculator's message for the call in a reply, or None if it holds none."""
    call = CALL.search(reply)
    return f"Result: {compute(*call.groups())}" if call else None


def compute(left: str, sign: str, right: str) -> str:
    try:
        value = OPERATIONS[sign](Fraction(left), Fraction(right))
    except ZeroDivisionError:
        return "undefined"
    return str(value if value.denominator == 1 else round(float(value), 4))


class Calculator(Env):
    """Word problems to solve with a calculator, over several turns. It makes its own tasks."""

    requires = ("prompt", "answer")

    def __init__(self, train_tasks: int = 4096, eval_tasks: int = 128) -> None:
        if min(train_tasks, eval_tasks) < 0 or train_tasks + eval_tasks > 1_000_000:
            raise ValueError("train_tasks and eval_tasks must add up to between 0 and 1,000,000")
        self.counts = {"train": train_tasks, "eval": eval_tasks}

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        """A hash gives each pair of numbers to one split, so the two never share a problem."""
        rng = random.Random(split)
        for i in range(self.counts[split]):
            sign, text = PROBLEMS[i % len(PROBLEMS)]
            a, b = _operands(sign, rng)
            while (derive_seed(*sorted((a, b))) % 5 == 0) != (split == "eval"):
                a, b = _operands(sign, rng)
            prompt = text.format(a=a, b=b, name=rng.choice(NAMES), things=rng.choice(THINGS))
            yield {"id": f"{split}-{i}", "prompt": prompt, "answer": int(OPERATIONS[sign](a, b))}

    def reset(self, task: Task) -> list[Message]:
        self.answer = plain_number(str(task.answer))
        if self.answer is None:
            raise ValueError(f"the answer {task.answer!r} is not a number")
        opening = OPENING if isinstance(task.prompt, str) else []
        return [{"role": role, "content": text} for role, text in opening] + task.messages

    def solution(self, task: Task) -> str:
        return f"<answer>{task.answer}</answer>"

    def step(self, action: Action) -> Step:
        if not action.truncated and (result := calculate(action.text)):
            return Step(result)
        answers = ANSWER.findall(action.text)
        is_right = len(answers) == 1 and plain_number(answers[0]) == self.answer
        return Step(reward=float(is_right), done=True)


def _operands(sign: str, rng: random.Random) -> tuple[int, int]:
    large, small = rng.randint(100, 999), rng.randint(12, 99)
    return {
        "+": (large, rng.randint(12, 999)),
        "-": (large + rng.randint(12, 999), large),
        "*": (large, small),
        "/": (large * small, small),
    }[sign]
