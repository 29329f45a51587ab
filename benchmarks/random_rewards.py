"""The speed workloads' environments. Rewards are random, so that no group is ever skipped."""

import json
import os
import random
from functools import cache
from pathlib import Path

import etude
from etude.envs.calculator import calculate

GO_ON = "Check that against the text, and say what else bears on it."
MANUAL_CHARACTERS = 6731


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


class EightTurns(etude.Env):
    """A system prompt of 1,500 tokens, from XQuAD's passages."""

    def reset(self, task: etude.Task):
        self.left = 8
        question = task.messages[-1]["content"].rpartition("Question: ")[2]
        return [{"role": "system", "content": manual()}, {"role": "user", "content": question}]

    def step(self, action: etude.Action) -> etude.Step:
        self.left -= 1
        if self.left:
            return etude.Step(GO_ON)
        return etude.Step(reward=random.random(), done=True)


@cache
def manual() -> str:
    with Path(os.environ["ETUDE_DATA"], "squad_xquad_en/test.jsonl").open() as file:
        asked = (json.loads(line)["prompt"][-1]["content"] for line in file)
        passages = dict.fromkeys(text.rpartition("Question: ")[0] for text in asked)
    return "".join(passages)[:MANUAL_CHARACTERS]
