"""The best checkpoint, the dashboard, the curve, a sweep and `compare` agree on what is better."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure

from etude.cli.compare import show_comparison
from etude.core.errors import InputError
from etude.dashboard.logs import RunLogs
from etude.dashboard.registry import RunLocation
from etude.runs.compare import compare
from etude.runs.curve import draw_curve
from etude.runs.evaluated import Evaluated
from etude.runs.sweep_grid import grid_of
from etude.runs.sweep_table import tabulate
from tests.dashboard.written import steps_of, write_run

CURATOR = {"env/executor_steps": 3}
SELF_PLAY = {"rivalry": 1.0}


def row(step, **figures):
    ends = {
        f"{key.removeprefix('env/')}_interval": [v - 0.01, v + 0.01] for key, v in figures.items()
    }
    return {"step": step, "tasks": 50, "episodes": 50, "unscored": 0} | figures | ends


def saved(folder, *steps):
    for step in steps:
        folder.checkpoint_path(step).mkdir(parents=True)
    return folder


def shown(folder):
    return RunLogs().summary(RunLocation(folder.path, folder.path.resolve(), "run"))


@pytest.fixture
def drawn(monkeypatch):
    """The label of a curve's axis, without the time that drawing it takes."""
    labels = []

    def save(figure, path, **_):
        labels.append(figure.axes[0].get_ylabel())
        Path(path).touch()

    monkeypatch.setattr(Figure, "savefig", save)
    return lambda folder: draw_curve(folder) or labels[-1]


@pytest.mark.parametrize(
    ("key", "values", "others"),
    [
        ("reward", [0.9, 0.5, 0.2], {}),  # step 0 is no checkpoint
        ("loss", [3, 1, 2], {}),
        ("teacher_kl", [3, 1, 2], {}),
        ("env/success", [0.1, 0.6, 0.4], CURATOR),
        ("rating", [0, 90, 30], SELF_PLAY),
        ("match_score", [0.5, 0.9, 0.7], SELF_PLAY),
    ],
)
def test_every_view_of_a_run_has_the_same_measure_and_best(tmp_path, drawn, key, values, others):
    evals = [
        row(step, **({"reward": step} if others else {}) | {key: value}) | others
        for step, value in enumerate(values)
    ]
    (point,) = grid_of(["seed=1"])
    folder = saved(write_run(tmp_path / point.name, evals=evals), 1, 2)
    page, (swept,) = shown(folder), tabulate([point], tmp_path, {})
    assert folder.best([1, 2]) == Evaluated.open(f"{folder.path}@best").step == 1
    assert (page["best"]["step"], page["best"]["value"]) == (1, values[1])
    assert page["best"]["interval"] == pytest.approx([values[1] - 0.01, values[1] + 0.01])
    assert page["best"]["below_start"] == (key == "reward")
    found = compare(f"{folder.path}@best", folder.path)
    assert page["measure"] == drawn(folder) == swept["measure"] == found["measure"] == key
    assert swept["mean"] == found["b"]["score"] == values[2]
    assert "B is worse" in show_comparison(found)


def test_with_no_evaluations_the_dashboard_shows_the_best_checkpoint_and_no_lucky_step(tmp_path):
    folder = saved(write_run(tmp_path / "run", steps_of([0, 0, 1, 0, 0, *[0.5] * 5, 0])), 5, 10, 11)
    assert shown(folder)["best"] == {"value": 0.5, "step": 10, "evaluated": False}
    assert folder.best(folder.checkpoints()) == 10


def test_a_curators_failed_streams_count_against_its_training_success(tmp_path):
    def step(number, success, errors):
        return {"step": number, "env/success": success, "episodes": 4, "errors": errors} | CURATOR

    assert write_run(tmp_path / "run", [step(1, 0.75, 0), step(9, 1, 2)]).best([1, 9]) == 1


def test_a_step_that_was_pruned_before_its_rating_rose_is_not_the_best(tmp_path):
    evals = [row(step, reward=0, rating=rating) for step, rating in enumerate([0, 90, 80, 70])]
    folder = saved(write_run(tmp_path / "run", evals=evals), 2, 3)
    assert Evaluated.open(f"{folder.path}@best").step == shown(folder)["best"]["step"] == 2


def self_play(path, start="aaaa", script="random", **figures):
    policies = {"default": {"digest": start}}
    folder = write_run(path, evals=[row(5, **figures) | SELF_PLAY], policies=policies)
    opponents = f'[eval]\nopponents = ["fixed"]\n[policies.fixed]\nscript = "own:{script}"\n'
    folder.recipe_file.write_text(opponents)
    return folder.path


@pytest.mark.parametrize(
    ("other", "key", "verdict", "note"),
    [
        ({"start": "bbbb"}, "match_score", "B is better", ""),
        ({"script": "perfect"}, "rating", "B is worse", "only a guide"),
        ({"script": "perfect", "start": "bbbb"}, "reward", "B is lower", "which run is stronger"),
    ],
)
def test_self_play_is_compared_only_against_the_same_opponents(tmp_path, other, key, verdict, note):
    points = grid_of(["optimizer.lr=1,2"])
    a = self_play(tmp_path / points[0].name, reward=0.4, rating=300, match_score=0.6)
    b = self_play(tmp_path / points[1].name, **other, reward=0.1, rating=200, match_score=0.8)
    found, swept = compare(a, b), tabulate(points, tmp_path, {})
    assert [found["measure"], *(own["measure"] for own in swept)] == [key] * 3
    said = show_comparison(found)
    assert verdict in said and note in said and note in (swept[0]["note"] or "")
    assert compare(a, b, "rating")["difference"] == -100
    assert compare(a, b, "reward")["higher_is_better"] is None


def test_seeds_of_self_play_widen_the_interval(tmp_path):
    a, b, c = (
        self_play(tmp_path / str(score), reward=0, match_score=score) for score in (0.5, 0.6, 0.8)
    )
    found = compare(a, [b, c])
    assert found["difference"] == pytest.approx(0.2) and found["b"]["seeds"] == [0.6, 0.8]
    assert found["interval"] == pytest.approx([0.2 - 1.2707, 0.2 + 1.2707], abs=1e-3)


def test_runs_of_different_kinds_are_not_compared_and_a_sweep_names_each_measure(tmp_path):
    points = grid_of(["algorithm.name=grpo,sft"])
    a = write_run(tmp_path / points[0].name, evals=[row(1, reward=0.5)])
    b = write_run(tmp_path / points[1].name, evals=[row(1, loss=2)])
    with pytest.raises(InputError, match=r"judged by reward, and .* judged by loss"):
        compare(a.path, b.path)
    assert [own["measure"] for own in tabulate(points, tmp_path, {})] == ["reward", "loss"]
