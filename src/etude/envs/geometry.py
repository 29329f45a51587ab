"""Questions about a diagram, in one turn or with a calculator."""

import json
import random
import re
from collections.abc import Iterator
from string import ascii_uppercase
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.images import MARKER, Image
from etude.core.task import Message, Task
from etude.data.names import find
from etude.envs.calculator import calculate
from etude.graders.choices import chosen
from etude.graders.math import shared_grader

OPENING = [
    ("user", "A rectangle has sides 12 and 45. What is its area? "
             "Use the calculator, as in <calc>2*3</calc>."),
    ("assistant", "<calc>12*45</calc>"),
    ("user", "Result: 540"),
    ("assistant", "540"),
]  # fmt: skip
"""A worked example, for a model whose template knows nothing of tools."""


class Geometry(Env):
    """Questions about a diagram, with or without a calculator. It can draw its own tasks."""

    requires = ("prompt", "answer")

    def __init__(self, tool: bool = False, train_tasks: int = 512, eval_tasks: int = 128) -> None:
        if min(train_tasks, eval_tasks) < 0 or train_tasks + eval_tasks > 100_000:
            raise ValueError("train_tasks and eval_tasks must add up to between 0 and 100,000")
        self.tool, self.counts = tool, {"train": train_tasks, "eval": eval_tasks}

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        """A hash gives each picture to one split, so the two never share one."""
        from etude.envs import diagrams

        rng, makers = random.Random(split), diagrams.TO_CALCULATE if self.tool else diagrams.TO_READ
        made = 0
        while made < self.counts[split]:
            drawn = makers[made % len(makers)](rng)
            if (image := Image(drawn.png)).key % 2 == (split == "eval"):
                task = {"prompt": drawn.question, "answer": drawn.answer, "image": image}
                yield {"id": f"{split}-{made}", **task}
                made += 1

    def reset(self, task: Task) -> list[Message]:
        self.gold, self.choices = str(task.answer).strip(), _choices(task)
        if not isinstance(task.prompt, str):
            return task.messages
        # MATH-Vision marks several figures, and joins them in one file.
        lines = [re.sub(r"<image\d+>", "" if len(task.images) < 2 else MARKER, task.prompt).strip()]
        lines += [f"{letter}. {choice}" for letter, choice in self.choices.items()]
        if self.tool:
            lines.append("Use the calculator.")
        if self.choices:
            lines.append("Answer with the letter.")
        opening = [{"role": role, "content": text} for role, text in OPENING if self.tool]
        return opening + task.asking("\n".join(lines))

    def step(self, action: Action) -> Step:
        if self.tool and not action.truncated and (result := calculate(action.text)):
            return Step(result)
        if self.gold not in self.choices:
            return Step(reward=shared_grader().grade(action.text, self.gold), done=True)
        if letter := chosen(action.text, self.choices):
            return Step(reward=float(letter == self.gold), done=True)
        return Step(reward=shared_grader().grade(action.text, self.choices[self.gold]), done=True)


def _choices(task: Task) -> dict[str, str]:
    listed = find(task.row, ["choices", "options"]) or []
    listed = json.loads(listed) if isinstance(listed, str) else listed
    return {letter: str(choice) for letter, choice in zip(ascii_uppercase, listed, strict=False)}
