"""The auction example, and the recipes that train a blank model."""

import asyncio
import runpy
from itertools import product

import pytest

import etude
from etude.rollout.context import RolloutContext
from etude.rollout.groups import play_groups
from etude.rollout.policies.scripted import Script
from tests.test_docs import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples/auction.py"))
Auction, VALUES = EXAMPLE["Auction"], EXAMPLE["VALUES"]


def profit(values, bids):
    env = Auction()
    env.reset(etude.Task(0, row={"values": values}))
    together = {role: etude.Action(str(bid)) for role, bid in zip(env.roles, bids, strict=True)}
    return env.step(etude.Action("", together=together)).rewards.get("a", 0)


@pytest.mark.parametrize("value", VALUES)
def test_two_thirds_is_the_best_reply_to_two_thirds(value):
    def expected(bid):
        others = product(VALUES, repeat=2)
        return sum(profit([value, b, c], [bid, 2 * b // 3, 2 * c // 3]) for b, c in others)

    assert max(range(16), key=expected) == 2 * value // 3


def test_each_bidder_sees_only_its_own_value_and_a_tie_shares_the_lot():
    bidder = Script(lambda messages: str(min(int(messages[-1]["content"]), 6)), 9)
    ctx = RolloutContext(Auction, Auction, lambda role: (role, bidder))
    task = etude.Task(0, row={"values": [12, 3, 9]})
    ((episode,),) = asyncio.run(play_groups(ctx, [task], 1, 0))
    said = {role: [m["content"] for m in own] for role, own in episode.conversations.items()}
    assert said == {"a": ["12", "6"], "b": ["3", "3"], "c": ["9", "6"]}
    assert episode.rewards == {"a": 3, "b": 0, "c": 1.5}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["auction", "tictactoe"])
def test_the_recipes_for_a_blank_model_run(name, tmp_path):
    runpy.run_path(str(ROOT / "examples/blank_model.py"))["save"](tmp_path / "blank")
    own = {"model": tmp_path / "blank", "steps": 1, "eval": {"tasks": 4}, "quiet": True}
    (row,) = etude.train(ROOT / f"examples/{name}.toml", out=tmp_path / "run", **own).metrics
    assert row["errors"] == row["truncated"] == 0 and row["logprob_gap"] < 1e-4 < row["grad_norm"]
