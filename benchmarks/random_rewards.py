"""The speed workloads' environments. Rewards are random, so that no group is ever skipped."""

import random

import etude
from etude.envs.calculator import calculate


def one_turn(reply: str, task: etude.Task) -> float:
    return random.random()


class TwoTurns(etude.Env):
    def reset(self, task: etude.Task):
        self.called = False
        return task.messages

    def step(self, action: etude.Action) -> etude.Step:
        if not self.called and not action.truncated and (result := calculate(action.text)):
            self.called = True
            return etude.Step(result)
        return etude.Step(reward=random.random(), done=True)
