"""Programming problems, graded by tests in a sandbox."""

import builtins
import re
from collections.abc import Sequence
from typing import Any

from pydantic import PositiveInt

from etude.core.env import Action, Env, Step
from etude.core.task import Message, Task
from etude.data.cells import find
from etude.envs.code_replies import program_in
from etude.envs.code_rows import tests_of
from etude.graders.code import failures, fenced


class Code(Env):
    """Python problems with tests, as in MBPP, HumanEval or on stdin and stdout. Needs a sandbox."""

    requires = ("prompt",)
    column_names = {
        "prompt": ("text", "question_content", "description"),
        "answer": ("canonical_solution", "code"),
    }
    reads = (
        "starter_code",
        "code",
        "input",
        "input_output",
        "test_list",
        "challenge_test_list",
        "test_setup_code",
        "test_imports",
        "test_cases",
        "public_test_cases",
        "private_test_cases",
    )
    needs_sandbox = True

    def __init__(self, attempts: PositiveInt = 1, partial_credit: bool = False) -> None:
        self.attempts, self.partial_credit = attempts, partial_credit
        self.passed = 0.0

    def validate(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            try:
                tests_of(task)
            except (ValueError, TypeError, AttributeError) as error:
                raise ValueError(f"task {task.id}: {error}") from error

    def reset(self, task: Task) -> list[Message]:
        self.tests = tests = tests_of(task)
        self.stub = task.prompt if task.prompt == tests.given else ""
        if not isinstance(task.prompt, str):
            return task.messages
        parts = [f"Complete this function.\n\n{_block(task.prompt)}" if self.stub else task.prompt]
        if starter := find(task.row, ["starter_code"]):
            parts.append(f"Begin from this:\n{_block(starter)}")
        elif tests.asserts and tests.shown:
            parts.append(f"It should pass tests like this:\n{_block(tests.asserts[0])}")
        elif tests.entries and not self.stub:
            parts.append(f"Define {', '.join(tests.entries)}.")
        elif tests.cases:
            parts.append("Read from standard input, and print the answer.")
        return task.asking("\n\n".join([*parts, "Give your Python code in a fenced block."]))

    async def step(self, action: Action) -> Step:
        code = program_in(action.text, self.tests, self.stub)
        longest = max((len(case.stdout.encode()) >> 10 for case in self.tests.cases), default=0)
        limits: dict[str, Any] = {"output_kb": 2 * longest} if longest > 512 else {}
        async with await self.sandbox(None, **limits) as box:
            errors = await failures(box, code, self.tests, self.partial_credit)
        self.attempts -= 1
        self.passed = passed = errors.count(None) / len(errors)
        if passed < 1 and self.attempts:
            return Step(self._feedback(errors), metrics={"passed": passed})
        reward = passed if self.partial_credit else float(passed == 1)
        return Step(reward=reward, done=True, metrics={"passed": passed}, info={"failures": errors})

    def on_limit(self, limit: str) -> float:
        """Score an episode that a limit has cut by its last attempt."""
        return self.passed if self.partial_credit else 0.0

    def solution(self, task: Task) -> str | None:
        """The gold code, if the row has any. HumanEval's is only the body of its stub."""
        if not isinstance(task.answer, str) or not task.answer.strip():
            return None
        return task.answer if fenced(task.answer) else _block(task.answer)

    def _feedback(self, errors: list[str | None]) -> str:
        """Describe the failures. A hidden test shows only the kind, or the model could copy it."""
        tests = self.tests
        examples = [*tests.asserts, *(f"Input {case.stdin[:300]!r}" for case in tests.cases)]
        lines = [
            f"{examples[i][:600]}\nfailed: {why}"
            for i, why in enumerate(errors[: tests.shown])
            if why
        ]
        if not lines:
            why = next(filter(None, errors))
            kinds = re.findall(
                r"\b[A-Z]\w{0,30}Error\b|\w+ limit", why if tests.cases else why[:40]
            )
            safe = [kind for kind in kinds if hasattr(builtins, kind) or kind == "time limit"]
            lines = [f"A hidden test failed: {safe[-1] if safe else 'wrong answer'}."]
        return "\n".join([*lines, "Fix your code."])


def _block(code: str) -> str:
    return f"```python\n{code.strip(chr(10))}\n```"
