import pytest

from etude.core.episode import Episode
from etude.core.intervals import interval
from etude.training.metrics import per_token, summarise_evaluation


def test_intervals_by_hand():
    assert interval([1] * 8 + [0] * 2) == pytest.approx([0.490, 0.943], abs=1e-3)
    assert interval([0.2, 0.4]) == pytest.approx([0.3 - 0.196, 0.3 + 0.196])
    assert interval([1]) is None


def test_an_evaluation_weighs_tasks_equally_and_leaves_out_the_unscored():
    rewards = [[1, 0, 0, 0], [1, 1, None, None]]
    groups = [[Episode(0, {"agent": r}) for r in group] for group in rewards]
    assert summarise_evaluation(groups, solved=2)["pass@4"] == 0
    summary = summarise_evaluation(groups, solved=1)
    assert (summary["reward"], summary["unscored"]) == (0.625, 2)
    assert [summary[f"pass@{k}"] for k in (1, 2, 4)] == [0.625, 0.75, 1]


def test_a_mean_over_tokens_weighs_tasks_by_their_length():
    found = per_token("loss", [(1.0, 1), (9.0, 3), (0.0, 0)])
    assert found["loss"] == 2.5
    assert found["loss_interval"] == pytest.approx([2.5 - 1.96 * 0.75, 2.5 + 1.96 * 0.75])
