"""For algorithms that need no reward."""

from etude.core.env import Action, Env, Step
from etude.core.task import Message, Task
from etude.data.names import find


class Chat(Env):
    """One reply to the task's prompt, with no reward: the default for sft and distill."""

    requires = ("prompt",)

    def reset(self, task: Task) -> list[Message]:
        context = find(task.row, ["context", "passage"])
        if isinstance(task.prompt, str) and isinstance(context, str):
            return task.asking(f"{context}\n\n{task.prompt}")
        return task.messages

    def step(self, action: Action) -> Step:
        return Step(reward=None, done=True)
