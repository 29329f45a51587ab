"""The intervals' coverage, and comparing what the release stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from etude.core.errors import InputError
from etude.core.intervals import paired_interval, t_interval, t_quantile, with_seeds
from etude.runs.compare import compare

RELEASED = Path(__file__).parents[1] / "released/format-1"
TRIALS = 400


def clustered(rng, tasks):
    """The gain differs from task to task, so more samples of a task settle little."""
    a = rng.uniform(0, 0.5, tasks)
    b = a + rng.choice([0.0, 0.5], tasks, p=[0.8, 0.2])
    return rng.binomial(16, a) / 16, rng.binomial(4, b) / 4, 0.1


def greedy(rng, tasks):
    a, changes = rng.random(tasks) < 0.3, rng.random(tasks) < 0.3
    return a * 1.0, (a ^ changes) * 1.0, 0.3 * (0.7 - 0.3)


def rare(rng, tasks):
    a = rng.uniform(0, 0.5, tasks)
    return a, a + 0.5 * (rng.random(tasks) < 0.04), 0.02


def smooth(rng, tasks):
    a = rng.normal(0, 50, tasks)
    return a, a + rng.normal(1, 2, tasks), 1.0


@pytest.mark.parametrize("draw", [clustered, greedy, rare, smooth])
@pytest.mark.parametrize(("tasks", "most"), [(10, 1.0), (40, 1.0), (300, 0.98)])
def test_the_paired_interval_covers_the_true_difference(draw, tasks, most):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        a, b, truth = draw(rng, tasks)
        low, high = paired_interval(a.tolist(), b.tolist())
        covered += low <= truth <= high
    assert 0.925 <= covered / TRIALS <= most


def test_no_change_in_a_few_tasks_is_not_certainty():
    low, high = paired_interval([0, 1] * 10, [0, 1] * 10)
    assert -low == high == pytest.approx(0.137, abs=1e-3)


def test_students_interval_has_the_tables_values():
    found = [t_quantile(degrees) for degrees in (2, 6, 10, 30, 1000)]
    assert found == pytest.approx([4.303, 2.447, 2.228, 2.042, 1.962], abs=2e-3)
    assert t_interval([1, 2, 3]) == pytest.approx([-0.484, 4.484], abs=1e-3)
    assert t_interval([1]) is None


def test_released_runs_and_evaluation_jobs_are_paired():
    found = compare(f"{RELEASED}/run@0", f"{RELEASED}/adapted")
    assert found["tasks"] == 2 and {"key": "model.lora_rank", "a": 0, "b": 1} in found["differs"]
    assert compare(f"{RELEASED}/service/jobs/456cbfc17d/run", f"{RELEASED}/run@best")["tasks"] == 2


def test_released_runs_on_other_data_are_paired_by_prompt_and_not_by_id(tmp_path):
    other = shutil.copytree(RELEASED / "run", tmp_path / "other")
    about = json.loads((other / "run.json").read_text())
    about |= {"data": about["data"] | {"eval": "other"}, "environment": "2"}
    (other / "run.json").write_text(json.dumps(about))
    path = other / "eval_episodes/step-000002.jsonl"
    first, second = map(json.loads, path.read_text().splitlines())
    first["messages"], second["messages"] = second["messages"], [{"role": "user", "content": "?"}]
    path.write_text(f"{json.dumps(first | {'reward': 1.0})}\n{json.dumps(second)}\n")
    found = compare(f"{RELEASED}/run", str(other))
    assert (found["tasks"], found["only_a"], found["difference"]) == (1, 1, 1.0)
    assert (found["won"][0]["a_episodes"], found["won"][0]["b_episodes"]) == ([1], [0])
    assert [own["key"] for own in found["differs"]] == ["data.eval", "environment"]


def test_control_runs_are_compared_as_independent_samples():
    found = compare(f"{RELEASED}/control@0", f"{RELEASED}/control")
    half = 12.706 * (2.5**2 + 3.5**2) ** 0.5  # from the standard errors of two episodes each
    assert found["interval"] == pytest.approx([20 - half, 20 + half], abs=0.01)
    with pytest.raises(InputError, match="control run"):
        compare(f"{RELEASED}/control", f"{RELEASED}/run")


@pytest.mark.parametrize("luck", [0.0, 0.1])
def test_the_interval_over_seeds_covers_the_true_difference(luck):
    """Each of three runs is better or worse at every task, which no count of tasks averages out."""
    rng, covered, by_tasks_alone = np.random.default_rng(0), 0, 0
    for _ in range(TRIALS // 2):
        ease = rng.uniform(0.2, 0.5, (60, 1))
        a = rng.random((60, 1)) < ease
        b = rng.random((60, 3)) < ease + 0.2 + rng.normal(0, luck, 3)
        ends = paired_interval((a[:, 0] * 1.0).tolist(), b.mean(1).tolist())
        low, high = with_seeds(b.mean() - a.mean(), ends, [a.mean()], b.mean(0).tolist())
        covered += low <= 0.2 <= high
        by_tasks_alone += ends[0] <= 0.2 <= ends[1]
    assert covered >= 0.95 * TRIALS / 2
    assert not luck or by_tasks_alone < 0.92 * TRIALS / 2
