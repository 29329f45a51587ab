"""Two agents each know only their own free days. They talk, then each names a day at once.

etude train examples/meeting.py:Meeting rollout.max_tokens=24
"""

import random
import re

import etude

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]


class Meeting(etude.Env):
    roles = ("host", "guest")

    def tasks(self, split):
        rng = random.Random(split)
        for _ in range(1000 if split == "train" else 100):
            shared, *others = rng.sample(DAYS, 3)
            free = [sorted([shared, other], key=DAYS.index) for other in others]
            yield dict(zip(self.roles, free, strict=True)) | {"answer": shared}

    def reset(self, task):
        self.day = task.answer
        secrets = {
            role: {
                "role": "system",
                "content": f"Agree on a day to meet. You are free on {' and '.join(task[role])}.",
            }
            for role in self.roles
        }
        return etude.Step("When are you free?", observations=secrets)

    def step(self, action):
        if action.together:
            named = [re.findall("|".join(DAYS), one.text) for one in action.together.values()]
            return etude.Step(reward=float(named == [[self.day]] * 2), done=True)
        if action.role == "host":
            return etude.Step(action.text or "...", next_role="guest")
        last = "Now name the one day on which you will come."
        shown = {"host": f"{action.text}\n\n{last}", "guest": last}
        return etude.Step(observations=shown, next_role=self.roles)
