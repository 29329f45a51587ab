import etude
from tests.training.toys import lower_case

SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(2)>"
TASKS = [
    {"id": "<b>bold</b>", "prompt": f"=1+1 {SCRIPT}"},
    {"id": "tea", "prompt": "Pour the jasmine tea. 请喝茶"},
    {"id": "=cmd", "prompt": "Count."},
]


class Teller(etude.Env):
    def reset(self, task):
        call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
        asked = [{"role": "user", "content": task.prompt}]
        called = [{"role": "assistant", "content": "", "tool_calls": [call]}]
        return [*asked, *called, {"role": "tool", "content": "2"}, *asked]

    def step(self, action):
        reward, done = 1 + lower_case(action.text, None), len(action.messages) > 5
        return etude.Step("Again.", reward=reward, done=done, metrics={"<i>own</i>": 1})


class Pair(etude.Env):
    roles = ("ann", "bob")

    def reset(self, task):
        secrets = {role: f"The secret of {role}." for role in self.roles}
        return etude.Step(observations=secrets, next_role=self.roles)

    def step(self, action):
        rewards = {role: lower_case(action.together[role].text, None) for role in self.roles}
        return etude.Step(rewards=rewards, done=True)


def train(out, model, steps=1, lr=0.01, **settings):
    rollout = {"max_tokens": 6, "tasks_per_step": 3, "group_size": 4}
    common = {"model": model, "rollout": rollout, "optimizer": {"lr": lr}, "quiet": True}
    return etude.train(out=out, steps=steps, **common, **settings)
