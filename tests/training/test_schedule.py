"""Mixes, difficulty pools and refills."""

import json
from collections import Counter

import pytest

import etude
from etude.core.episode import Episode
from etude.training.config import CurriculumConfig
from etude.training.task_sampler import TaskSampler
from tests.training.toys import TASKS, Twice, lower_case, weights_of


def drawn(schedule, steps, count=4, reward=lambda pick: 0.5):
    picks = []
    for step in steps:
        picks += (new := schedule.draw(step, 0, count))
        schedule.mark_trained(
            step, [[Episode(0, {"agent": reward(p) + i}) for i in (0, 0.5)] for p in new], 1.0
        )
    return picks


def test_every_task_comes_once_a_pass_in_a_new_order():
    seen = [pick.place for pick in drawn(TaskSampler([10], [1], 0, CurriculumConfig()), range(5))]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]


def test_every_step_has_each_parts_share_whatever_its_size():
    picks = drawn(TaskSampler([2, 1000], [3, 1], 0, CurriculumConfig()), range(5))
    for start in range(0, 20, 4):
        assert Counter(pick.part for pick in picks[start : start + 4]) == {0: 3, 1: 1}


def test_pools_thin_out_easy_and_hard_tasks_and_survive_a_checkpoint():
    def reward(pick):
        return [0, 0.5, 1][pick.place % 3]  # solved by none, by half and by all

    config = CurriculumConfig(keep_easy=0.1, keep_hard=0.5)
    schedule, restored = (TaskSampler([30], [1], 0, config) for _ in range(2))
    drawn(schedule, range(3), 10, reward)
    assert list(schedule.metrics().values()) == [10, 10, 10, 0, 0]
    handed_out = schedule.draw(3, 0, 10)
    restored.restore(json.loads(json.dumps(schedule.state())))
    picks = drawn(restored, range(3, 163), 10, reward)
    assert picks[:10] == handed_out and picks == drawn(schedule, range(3, 163), 10, reward)
    counts = Counter(pick.place % 3 for pick in picks)
    assert [counts[kind] for kind in range(3)] == pytest.approx([500, 1000, 100], abs=45)


def odd_tasks_only(reply, task):
    return len(set(reply)) / 6 if task.id % 2 else 1.0


def test_a_refill_replaces_groups_with_no_signal_and_counts_them_by_task(train):
    run = train(env=odd_tasks_only, steps=1, algorithm={"refill": 8}, rollout={"max_tokens": 24})
    row, tasks = run.metrics[0], [episode["task_id"] for episode in run.episodes(1)[::8]]
    assert sum(task % 2 for task in tasks) == 4 < len(tasks)
    assert row["dropped_tasks"] == {str(task): 8 for task in tasks if task % 2 == 0}
    assert row["episodes"] == 8 * len(tasks) and row["no_signal"] == pytest.approx(
        1 - 4 / len(tasks)
    )


def test_a_refill_that_never_finds_a_signal_gives_up_and_says_so(train, caplog):
    run = train(env=lambda reply: 1, steps=5, algorithm="dapo", rollout={"tasks_per_step": 1})
    assert {(row["episodes"], row["tokens_computed"]) for row in run.metrics} == {(32, 0)}
    assert "nothing to learn from" in caplog.text


def test_a_curriculum_with_refills_resumes_exactly(train):
    settings = {"env": odd_tasks_only, "deterministic": True, "algorithm": {"refill": 1}}
    settings["curriculum"] = {"keep_easy": 0.05}
    whole = train("whole", steps=6, **settings)
    train("parts", steps=3, **settings)
    assert weights_of(train("parts", steps=6, **settings)) == weights_of(whole)
    assert (
        whole.metrics[-1]["curriculum/easy"] >= 6
        and whole.metrics[-1]["curriculum/passed_over"] > 0
    )


def test_a_mix_learns_both_parts_and_reports_each(train):
    parts = {
        "once": {"name": lower_case, "data": TASKS, "eval_fraction": 0.3, "weight": 3},
        "twice": {"name": Twice, "data": TASKS[:2], "eval_data": TASKS[2:5], "system_prompt": "Hi"},
    }
    settings = {"env": {"name": "mix", "parts": parts}, "data": None, "deterministic": True}
    train(steps=10, eval={"samples": 2}, **settings)
    run = train(steps=25, eval={"samples": 2}, **settings)
    row, (before, *_, after) = run.metrics[0], run.evals
    assert [row[f"parts/{name}/episodes"] for name in parts] == [24, 8]
    assert [row[f"parts/{name}/turns"] for name in parts] == [1, 2]
    for name in parts:
        assert after[f"parts/{name}/reward"] > before[f"parts/{name}/reward_interval"][1]
    assert after["parts/twice/tasks"] == 3 and "parts/twice/pass@2" in after
    assert {(e["part"], e["messages"][0]["role"]) for e in run.episodes(1)} == {
        ("once", "user"),
        ("twice", "system"),
    }


def test_a_fault_in_a_mix_names_its_part(train):
    with pytest.raises(etude.InputError, match=r"In env\.parts\.qa: Unknown setting env\.metrc"):
        train(env={"name": "mix", "parts": {"qa": {"metrc": "f1", "data": TASKS}}}, data=None)
