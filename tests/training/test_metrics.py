import pytest

from etude.core.episode import Episode
from etude.training.metrics import interval, summarise_evaluation
from etude.training.schedule import tasks_for_step


def test_intervals_by_hand():
    assert interval([1] * 8 + [0] * 2) == pytest.approx([0.490, 0.943], abs=1e-3)
    assert interval([0.2, 0.4]) == pytest.approx([0.3 - 0.196, 0.3 + 0.196])
    assert interval([1]) is None


def test_an_evaluation_weighs_tasks_equally_and_leaves_out_the_unscored():
    rewards = [[1, 0, 0, 0], [1, 1, None, None]]
    summary = summarise_evaluation([[Episode(0, {"agent": r}) for r in group] for group in rewards])
    assert (summary["reward"], summary["unscored"]) == (0.625, 2)
    assert [summary[f"pass@{k}"] for k in (1, 2, 4)] == [0.625, 0.75, 1]


def test_every_task_comes_once_a_pass_in_a_new_order():
    seen = [task for step in range(1, 6) for task in tasks_for_step(range(10), step, 4, seed=0)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]
