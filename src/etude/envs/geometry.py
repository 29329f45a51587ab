"""Questions about a diagram, in one turn or with a calculator."""

import random
import re
from collections.abc import Iterator
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.images import MARKER, Image
from etude.core.task import Message, Task
from etude.data.choices import COLUMNS, choices_of
from etude.envs.calculator import DECIMAL, compute
from etude.graders.choices import chosen
from etude.graders.math import shared_grader
from etude.graders.math_answers import BOX

OFFER = "For the calculator, write a * b."
SUM = re.compile(rf"(?<![\w.]){DECIMAL}(?: ?([*×]) ?| ([-+/]) ){DECIMAL}(?!\d)")
"""A call is plain arithmetic, which a very small model writes unasked. `3/4` is only a number."""


class Geometry(Env):
    """Questions about a diagram, with or without a calculator. It can draw its own tasks."""

    requires = ("prompt", "answer")
    reads = (*COLUMNS, "annotat_text")  # Geometry3K's is the question again

    def __init__(self, tool: bool = False, train_tasks: int = 512, eval_tasks: int = 128) -> None:
        if min(train_tasks, eval_tasks) < 0 or train_tasks + eval_tasks > 100_000:
            raise ValueError("train_tasks and eval_tasks must add up to between 0 and 100,000")
        self.tool, self.counts = tool, {"train": train_tasks, "eval": eval_tasks}
        self.calculated: set[str] = set()

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        """A hash gives each picture to one split, so the two never share one."""
        from etude.envs import diagrams

        rng = random.Random(split)
        makers = diagrams.TO_CALCULATE if self.tool else diagrams.TO_READ
        made = 0
        while made < self.counts[split]:
            drawn = makers[made % len(makers)](rng)
            image = Image(drawn.png)
            if image.key % 2 == (1 if split == "eval" else 0):
                task = {"prompt": drawn.question, "answer": drawn.answer, "image": image}
                yield {"id": f"{split}-{made}", **task}
                made += 1

    def reset(self, task: Task) -> list[Message]:
        self.gold, self.choices = str(task.answer).strip(), choices_of(task.row)
        if not isinstance(task.prompt, str):
            return task.messages
        # MATH-Vision marks several figures, and joins them in one file.
        lines = [re.sub(r"<image\d+>", "" if len(task.images) < 2 else MARKER, task.prompt).strip()]
        lines += [f"{letter}. {choice}" for letter, choice in self.choices.items()]
        if self.tool:
            lines.append(OFFER)
        if self.choices:
            lines.append("Answer with the letter.")
        return task.asking("\n".join(lines))

    def solution(self, task: Task) -> str:
        return f"\\boxed{{{task.answer}}}"

    def step(self, action: Action) -> Step:
        if self.tool and not BOX.search(action.text) and (results := self._calculate(action.text)):
            return Step("\n".join([*results, "What is the answer?"]))
        if self.gold in self.choices and (letter := chosen(action.text, self.choices)):
            return Step(reward=float(letter == self.gold), done=True)
        with self.waiting():
            value = self.choices.get(self.gold, self.gold)
            return Step(reward=shared_grader().grade(action.text, value), done=True)

    def _calculate(self, reply: str) -> list[str]:
        """The results of the reply's new sums. An answer may repeat its working."""
        sums = ((a, sign or "*", b) for a, _, sign, b in SUM.findall(reply))
        lines = dict.fromkeys(f"{a} {sign} {b} = {compute(a, sign, b)}" for a, sign, b in sums)
        new = [line for line in lines if line not in self.calculated]
        self.calculated.update(new)
        return new
