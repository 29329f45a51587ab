"""One-turn questions with short answers."""

from collections.abc import Mapping
from typing import Any, Literal

from etude.core.env import Action, Env, Step
from etude.core.task import Message, Task
from etude.data.cells import find, is_blank, nested
from etude.graders.text import exact_match, token_f1


class QA(Env):
    """Short-answer questions, scored by token F1 or exact match against one answer or a list."""

    requires = ("prompt", "answer")
    version = "1b275cf98c84af86"
    """To be changed whenever a reply would earn another reward."""

    def __init__(
        self, metric: Literal["f1", "exact"] = "f1", instruction: str = "Answer in a few words."
    ) -> None:
        self.metric, self.instruction = metric, instruction

    def reset(self, task: Task) -> list[Message]:
        self.answers = _answers(task.answer)
        if not self.answers:
            raise ValueError(f"task {task.id} has no answer")
        if not isinstance(task.prompt, str):
            return task.messages
        return task.asking("\n\n".join(filter(None, [task.prompt, self.instruction])))

    def solution(self, task: Task) -> str | None:
        return next(iter(_answers(task.answer)), None)

    def step(self, action: Action) -> Step:
        scores = {
            "f1": token_f1(action.text, self.answers),
            "exact": exact_match(action.text, self.answers),
        }
        return Step(reward=scores[self.metric], done=True, metrics=scores)


def _answers(value: Any) -> list[str]:
    """One answer, a list, a list written in a cell, or SQuAD's `{"text": [...]}`."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "{'text'", '{"text"')):
        value = nested(value)
    if isinstance(value, Mapping):
        return _answers(find(value, ["text", "target", "value"]))
    if isinstance(value, list | tuple):
        return [answer for item in value for answer in _answers(item)]
    return [] if is_blank(value) else [str(value)]
