"""For algorithms that need no reward."""

from etude.core.env import Action, Env, Step
from etude.core.policy import Tool
from etude.core.task import Message, Task


class Chat(Env):
    """One reply to the task's prompt, with no reward: the default for sft and distill."""

    requires = ("prompt",)
    reads = ("tools",)

    def reset(self, task: Task) -> list[Message]:
        self.functions = {tool["function"]["name"]: tool["function"] for tool in task.tools}
        return task.messages

    def tools(self) -> list[Tool]:
        """The row's tools. Nothing can run them, so a call ends the episode."""
        return [
            Tool(
                name, own["description"], own["parameters"], lambda _: Step(reward=None, done=True)
            )
            for name, own in getattr(self, "functions", {}).items()
        ]

    def step(self, action: Action) -> Step:
        return Step(reward=None, done=True)
