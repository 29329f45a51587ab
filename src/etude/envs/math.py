"""One-turn maths problems, in GSM8K's or MATH's own files or any like them."""

from decimal import Decimal

from etude.core.env import Action, Env, Step
from etude.core.task import Message, Task
from etude.graders.math import shared_grader


class Math(Env):
    """Maths problems. A reply earns 1 if its final answer equals the gold one."""

    requires = ("prompt", "answer")

    def __init__(self, instruction: str = r"Work it out, then put the answer in \boxed{}.") -> None:
        self.instruction = instruction

    def reset(self, task: Task) -> list[Message]:
        golds = task.answer if isinstance(task.answer, list) else [task.answer]
        # str() would write 0.00001 as 1e-05, which LaTeX reads as a product.
        self.golds = [f"{Decimal(str(g)):f}" if isinstance(g, float) else str(g) for g in golds]
        if isinstance(task.prompt, str) and self.instruction:
            return task.asking(f"{task.prompt}\n\n{self.instruction}")
        return task.messages

    def step(self, action: Action) -> Step:
        reward = max(shared_grader().grade(action.text, gold) for gold in self.golds)
        return Step(reward=reward, done=True)
