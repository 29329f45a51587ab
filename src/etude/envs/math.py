"""One-turn maths problems, in GSM8K's or MATH's own files or any like them."""

import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.task import Message, Task
from etude.graders.judge import Judge
from etude.graders.math import MAX_WORDS, readings, shared_grader
from etude.graders.math_answers import BOX, final_answer, gold_answer
from etude.sandbox.box import Sandbox

log = logging.getLogger(__name__)

JUDGE = Judge("Judge whether the reply's one final answer means the same as the reference answer.")


class Math(Env):
    """Maths problems, with or without Python. A reply earns 1 if its final answer is right."""

    requires = ("prompt", "answer")

    def __init__(
        self,
        instruction: str = r"Work it out, then put the answer in \boxed{}.",
        tool: bool = False,
        judge: bool = False,
    ) -> None:
        self.instruction, self.tool, self.judge = instruction, tool, judge
        self.box: Sandbox | None = None

    @property
    def needs_sandbox(self) -> bool:  # type: ignore[override]
        return self.tool

    @property
    def asks(self) -> list[str]:  # type: ignore[override]
        return [JUDGE.role] if self.judge else []

    def tools(self) -> list[Callable[..., Any]]:
        return [self.python] if self.tool else []

    async def python(self, code: str) -> str:
        """Run Python, and see what it prints. Variables last between calls, and sympy is there."""
        self.box = self.box or await self.sandbox()
        return (await self.box.interpret(code)).text()

    def validate(self, tasks: Sequence[Task]) -> None:
        short = ((task, gold) for task in tasks for gold in _golds(task) if len(gold) < 30)
        for task, gold in short:
            if (read := readings(gold)) != [gold]:
                log.warning(
                    "Answers such as %r, in task %s, are read as %s.",
                    gold,
                    task.id,
                    " or as the list ".join(read),
                )
                return

    def solution(self, task: Task) -> str:
        """A worked solution is its own reply, so that one with no marked answer shows as such."""
        gold = _golds(task)[0]
        is_worked = len(re.findall(r"(?<!\S)[^\W\d_]{2,}", gold)) > MAX_WORDS
        return gold if is_worked or BOX.search(gold) else f"\\boxed{{{gold_answer(gold)}}}"

    def reset(self, task: Task) -> list[Message]:
        self.prompt, self.golds = task.prompt, _golds(task)
        if isinstance(task.prompt, str) and self.instruction:
            return task.asking(f"{task.prompt}\n\n{self.instruction}")
        return task.messages

    def step(self, action: Action) -> Step | Awaitable[Step]:
        with self.waiting():
            reward = max(shared_grader().grade(action.text, gold) for gold in self.golds)
        if self.judge and not reward and not action.truncated and self._is_unclear(action.text):
            return self._ask_judge(action.text)
        return Step(reward=reward, done=True)

    def _is_unclear(self, reply: str) -> bool:
        """Whether the rules find no answer in the reply, or its answer or the gold is in words."""
        answers = [final_answer(reply), *map(gold_answer, self.golds)]
        worded = (a is None or re.search(r"(?<![\\a-zA-Z])[^\W\d_]{3}", a) for a in answers)
        return bool(reply.strip()) and any(worded)

    async def _ask_judge(self, reply: str) -> Step:
        task = Task(prompt=self.prompt, answer=" or ".join(map(gold_answer, self.golds)))
        is_right = await JUDGE.holds(self, reply, task)
        return Step(reward=float(is_right), done=True, info={"judged": True})


def _golds(task: Task) -> list[str]:
    golds = task.answer if isinstance(task.answer, list) else [task.answer]
    # str() would write 0.00001 as 1e-05, which LaTeX reads as a product.
    return [f"{Decimal(str(g)):f}" if isinstance(g, float) else str(g) for g in golds]
