"""Several roles in one episode: in turn, and at once."""

import asyncio
import json
import random

import pytest

import etude
from etude.rollout.config import RolloutConfig
from etude.rollout.context import RolloutContext
from etude.rollout.groups import play_groups
from etude.rollout.policies.scripted import TextPolicy

ROUNDS = [("a",), ("b", "c"), ("c",), ("c", "a", "b")]


def play(env, speak, size=1, **ctx):
    def policy_for_role(role):
        return role, TextPolicy(lambda messages, tools: speak(role, messages, tools))

    ctx = RolloutContext(env, env, policy_for_role, RolloutConfig(), **ctx)
    return asyncio.run(play_groups(ctx, [etude.Task(0, "go")], size, 0))[0]


class Rounds(etude.Env):
    roles = ("a", "b", "c")

    def reset(self, task):
        self.round = 0
        return etude.Step("round 0", observations={r: f"secret {r}" for r in self.roles})

    async def step(self, action):
        await asyncio.sleep(random.random() / 200)
        said = {role: a.text for role, a in (action.together or {action.role: action}).items()}
        assert list(said.items()) == [(r, f"{r} in round {self.round}") for r in ROUNDS[self.round]]
        self.round += 1
        if self.round == len(ROUNDS):
            return etude.Step(reward=1, rewards={"b": 10}, done=True)
        return etude.Step(f"round {self.round}", reward=1, next_role=ROUNDS[self.round])


@pytest.mark.parametrize("lockstep", [False, True])
def test_turn_order_and_barriers_hold_under_random_delays(lockstep):
    async def speak(role, messages, tools):
        await asyncio.sleep(random.random() / 100)
        return f"{role} in {messages[-1]['content']}"

    for episode in play(Rounds, speak, 50, lockstep=lockstep):
        assert episode.error is None
        assert [turn.role for turn in episode.turns] == [
            role for acting in ROUNDS for role in acting
        ]
        assert episode.rewards == {"a": 2, "b": 12, "c": 3}
        assert [m["content"] for m in episode.conversations["b"]] == [
            *("secret b", "round 1", "b in round 1", "round 3", "b in round 3")
        ]


class Sealed(etude.Env):
    roles = ("buyer", "seller")

    def reset(self, task):
        return etude.Step("Bid.", next_role=self.roles)

    def tools(self):
        def cost():
            return 7

        return {"seller": [cost]}

    def step(self, action):
        return etude.Step(rewards={r: int(a.text) for r, a in action.together.items()}, done=True)


def test_roles_that_act_at_once_are_sampled_at_once_each_with_its_own_tools():
    both = asyncio.Barrier(2)

    async def speak(role, messages, tools):
        assert [tool["function"]["name"] for tool in tools] == ["cost"] * (role == "seller")
        if len(messages) > 1:
            return messages[-1]["content"]
        await asyncio.wait_for(both.wait(), 5)
        return f"<tool_call>{json.dumps({'name': 'cost'})}</tool_call>" if tools else "3"

    (episode,) = play(Sealed, speak)
    assert episode.rewards == {"buyer": 3, "seller": 7}
    assert [turn.role for turn in episode.turns] == ["buyer", "seller", "seller"]


def test_a_group_may_be_scored_by_role():
    class Ranked(Sealed):
        def score_group(self, episodes, task):
            return [{"buyer": i, "seller": -i} for i in range(len(episodes))]

    async def speak(*_):
        return "1"

    assert [e.rewards for e in play(Ranked, speak, 2)] == [
        {"buyer": 0, "seller": 0},
        {"buyer": 1, "seller": -1},
    ]


def test_a_wrong_role_is_named():
    class Wrong(Sealed):
        def reset(self, task):
            return etude.Step("Bid.", next_role=["buyer", "seler"])

    with pytest.raises(etude.InputError, match=r"'seler'.*seller"):
        play(Wrong, None)
