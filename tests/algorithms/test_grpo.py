import math

import pytest
import torch

from etude.algorithms.advantages import group_relative
from etude.algorithms.batch import build_batch
from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.losses import ClippedLoss
from etude.core.engines import Scores
from etude.core.episode import Episode, Turn


def episode(reward, length=1):
    turn = Turn("agent", "default", "", "stop", 0, 2, 2 + length, [-1.0] * length)
    return Episode(0, {"agent": reward}, turns=[turn], branches=[[7] * (2 + length)])


@pytest.mark.parametrize(
    ("rewards", "divide", "expected"),
    [
        ([0, 1], False, [-0.5, 0.5]),
        ([0, 1], True, [-1, 1]),
        ([1, 0, None, 1], False, [1 / 3, -2 / 3, 0, 1 / 3]),
        ([1e-6, 3e-6], True, [-1, 1]),
    ],
)
def test_advantages_by_hand(rewards, divide, expected):
    assert group_relative(rewards, divide) == pytest.approx(expected)


@pytest.mark.parametrize("rewards", [[0.35] * 8, [0.1 + 0.2, 0.3], [5], [None, 2], [None, None]])
def test_equal_rewards_give_exactly_zero(rewards):
    assert group_relative(rewards, True) == [0] * len(rewards)


def test_advantages_stay_within_a_task():
    groups = [[episode(1), episode(3)], [episode(5)]]
    batch = build_batch(groups, ["agent"], AlgorithmConfig(divide_by_std=False, kl=0.1))
    assert [datum.inputs["advantages"][0] for datum in batch.data] == [-1, 1, 0]


def test_an_episode_with_no_loss_is_not_computed_but_counts_in_the_mean():
    groups = [[episode(0), episode(1)], [episode(1, 4), episode(1, 4), episode(None, 9)]]
    batch = build_batch(groups, ["agent"], AlgorithmConfig())
    assert [datum.inputs["weights"].tolist() for datum in batch.data] == [[pytest.approx(0.1)]] * 2
    assert (batch.tokens_flat, batch.tokens_skipped) == (29, 23)
    assert (batch.groups, batch.groups_with_signal) == (2, 1)


def test_the_loss_and_its_gradient_by_hand():
    logprobs = torch.tensor([1.0, 1.5, 1.5, 0.5]).log().requires_grad_()
    inputs = {
        "sampled_logprobs": torch.zeros(4),
        "advantages": torch.tensor([2.0, 1.0, -1.0, -1.0]),
        "weights": torch.full([4], 0.25),
    }
    loss = ClippedLoss(clip=0.2)(Scores(logprobs, torch.zeros(4)), inputs)
    loss.backward()
    assert loss.item() == pytest.approx((-2 - 1.2 + 1.5 + 0.8) / 4)
    assert logprobs.grad.tolist() == pytest.approx([-0.5, 0, 0.375, 0])


def test_the_kl_penalty_by_hand():
    logprobs = torch.tensor([0.5]).log()
    inputs = {"sampled_logprobs": logprobs, "advantages": torch.zeros(1), "weights": torch.ones(1)}
    inputs["reference_logprobs"] = torch.tensor([0.25]).log()
    loss = ClippedLoss(0.2, kl=0.1)(Scores(logprobs, torch.zeros(1)), inputs)
    assert loss.item() == pytest.approx(0.1 * (0.5 + math.log(2) - 1))
