"""The environment for algorithms that need no reward."""

from etude.core.env import Action, Env, Step


class Chat(Env):
    """One reply to the task's prompt, with no reward: the default for sft and distill."""

    requires = ("prompt",)
    _shows_task_tools = True

    def step(self, action: Action) -> Step:
        return Step(reward=None, done=True)
