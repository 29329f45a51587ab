import math

import pytest
import torch

from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.episode_loss import EpisodeLoss
from etude.core.engines import Scores
from etude.training.trainer import count_clipped

LN = math.log


def run(ratios, advantages, sampled=0.1, inputs=None, **settings):
    """The loss, and its gradient by each log-prob."""
    anchors = torch.full([len(ratios)], sampled).log()
    logprobs = (anchors + torch.tensor(ratios).log()).requires_grad_()
    arrays = {"sampled_logprobs": anchors, "advantages": advantages, "weights": [1.0] * len(ratios)}
    arrays = {
        k: torch.as_tensor(v, dtype=torch.float32) for k, v in (arrays | (inputs or {})).items()
    }
    scores = Scores(logprobs, torch.zeros(len(ratios)))
    loss = EpisodeLoss(AlgorithmConfig(**settings))(scores, arrays)
    loss.backward()
    return pytest.approx(loss.item(), abs=1e-5), pytest.approx(logprobs.grad.tolist(), abs=1e-5)


def test_the_clip():
    found = run([1, 1.5, 1.5, 0.5, 0.5], [2, 1, -1, -1, 1])
    assert found == (-2 - 1.2 + 1.5 + 0.8 - 0.5, [-2, 0, 1.5, 0, -0.5])


def test_dapos_clip_is_wider_above():
    assert run([1.25, 1.3, 0.75], [1, 1, -1], name="dapo") == (-1.25 - 1.28 + 0.8, [-1.25, 0, 0])


def test_the_dual_clip():
    assert run([4.0, 2.0], [-1, -1]) == (3 + 2, [0, 2])
    assert run([4.0], [-1], dual_clip=0) == (4, [4])


def test_gspo_clips_the_geometric_mean():
    settings = {"loss": "gspo", "anchor": "sampler", "clip": 0.2}
    assert run([2, 0.605], [1, 1], **settings) == (-2.2, [-1.1, -1.1])
    assert run([4.0, 1.0], [1, 1], **settings) == (-2.4, [0, 0])


def test_cispo_keeps_a_clipped_tokens_gradient():
    assert run([2.0, 8.0], [1, -1], name="cispo") == (-2 * LN(0.2) + 5 * LN(0.8), [-2, 5])


def test_importance_sampling():
    assert run([9, 0.1], [1, -2], loss="importance") == (-9 + 0.2, [-9, 0.2])


def test_icepop_keeps_a_band_and_drops_an_episode_with_a_vanishing_ratio():
    assert run([0.4, 0.6, 4, 6], [1, 1, -1, -1], name="icepop") == (3.4, [0, -0.6, 4, 0])
    assert run([1e-6, 1], [1, 1], name="icepop") == (0, [0, 0])


def test_dppo_drops_a_token_that_moved_far_its_advantages_way():
    ratios = [1.5, 1.5, 0.5, 1.3]  # from 0.5 to 0.75, 0.75, 0.25 and 0.65
    loss = 1.5 - 1.3 + 1e-3 * sum(LN(ratio) ** 2 for ratio in ratios)
    gradient = [kept + 2e-3 * LN(r) for kept, r in zip([0, 1.5, 0, -1.3], ratios, strict=True)]
    assert run(ratios, [1, -1, -1, 1], sampled=0.5, name="dppo") == (loss, gradient)


def test_the_learner_as_anchor_corrects_for_the_sampler_up_to_a_cap():
    assert run([1.5, 3], [1, 1], anchor="learner") == (-3.5, [-1.5, -2])
    old = {"old_logprobs": [LN(0.15)] * 2}
    assert run([1.65, 3], [1, 1], inputs=old, anchor="learner") == (-1.65 - 1.8, [-1.65, 0])


@pytest.mark.parametrize(
    ("estimator", "value", "slope"),
    [("k2", LN(2) ** 2 / 2, LN(2)), ("k3", LN(2) - 0.5, 0.5), ("k1", 0, 0)],
)
def test_kl_in_the_loss(estimator, value, slope):
    reference = {"reference_logprobs": [LN(0.05)]}
    found = run([1.0], [0], inputs=reference, kl_weight=0.1, kl_estimator=estimator)
    assert found == (0.1 * value, [0.1 * slope])


def test_the_entropy_bonus_and_the_value_error():
    scores = Scores(torch.zeros(1), torch.tensor([2.0]), torch.tensor([0.25]))
    inputs = {"advantages": torch.zeros(1), "weights": torch.ones(1), "returns": torch.ones(1)}
    loss = EpisodeLoss(AlgorithmConfig(name="ppo", entropy_weight=0.01))(scores, inputs)
    assert loss.item() == pytest.approx(0.5 * 0.75**2 - 0.02)


def test_cross_entropy():
    assert run([1.0, 2.0], [1, 1], name="sft") == (-LN(0.1) - LN(0.2), [-1, -1])


@pytest.mark.parametrize("loss", ["clip", "cispo", "icepop", "dppo"])
def test_a_ratio_past_what_a_float_holds_leaves_the_gradient_finite(loss):
    logprobs = torch.zeros(1, requires_grad=True)
    inputs = {"sampled_logprobs": torch.tensor([-200.0]), "advantages": torch.ones(1)}
    inputs["weights"] = torch.ones(1)
    EpisodeLoss(AlgorithmConfig(loss=loss))(Scores(logprobs, logprobs), inputs).backward()
    assert logprobs.grad.isfinite().all()


def test_clipped_tokens_are_counted():
    inputs = {"sampled_logprobs": torch.zeros(3), "advantages": torch.tensor([1.0, -1.0, 0.0])}
    assert count_clipped(EpisodeLoss(AlgorithmConfig()), torch.full([3], 0.5), inputs) == 1


@pytest.mark.parametrize(
    ("settings", "skips"),
    [
        ({}, True),
        ({"kl_weight": 0.1, "kl_estimator": "k1"}, True),
        ({"kl_weight": 0.1}, False),
        ({"entropy_weight": 0.1}, False),
        ({"name": "ppo"}, False),
        ({"name": "dppo"}, False),
    ],
)
def test_an_episode_is_skipped_only_if_every_term_vanishes(settings, skips):
    assert EpisodeLoss(AlgorithmConfig(**settings)).needs_only_advantages(on_policy=False) == skips
