import json
import math

import pytest

import etude
from etude.runs.folder import RunFolder
from etude.system import files


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder(tmp_path)
    folder.note(state="running")
    for step, reward in enumerate([0.1, 0.9, 0.3, 0.4, 0.5], 1):
        (folder.checkpoint_path(step) / "default").mkdir(parents=True)
        files.append_line(
            folder.evals_file, {"step": step, "reward": reward, "episodes": 20, "unscored": 0}
        )
        files.append_line(folder.metrics_file, {"step": step, "reward": 1 - reward})
        folder.write_episodes(step, [{}])
    return folder


def test_pruning_keeps_the_newest_and_the_best(folder):
    folder.prune(2, folder.best(folder.checkpoints()))
    assert list(folder.checkpoints()) == [2, 4, 5]
    assert folder.policy_folder("best", "default").parent.name == "step-000002"
    with pytest.raises(etude.InputError, match=r"no checkpoint '3'\. It has: best, 2, 4, 5"):
        folder.policy_folder("3", "default")


def test_an_evaluation_that_mostly_failed_is_not_the_best(folder):
    files.append_line(folder.evals_file, {"step": 6, "reward": 1, "episodes": 20, "unscored": 18})
    assert folder.best(range(7)) == 2


def test_without_evaluations_the_best_is_by_training_reward(folder):
    folder.evals_file.unlink()
    assert folder.best(folder.checkpoints()) == 1


def test_cutting_back_drops_later_steps_and_what_a_kill_left(folder):
    with folder.metrics_file.open("a") as file:
        file.write('{"step": 6, "rew')
    (folder.path / "checkpoints" / ".step-000006.partial").mkdir()
    assert len(folder.metrics()) == 5
    folder.cut_back(3)
    assert [row["step"] for row in folder.metrics() + folder.evals()] == [1, 2, 3] * 2
    assert len(list((folder.path / "episodes").iterdir())) == 3
    assert not list(folder.path.rglob("*.partial"))


def test_a_newer_format_is_refused(folder):
    folder.note(format=99)
    with pytest.raises(etude.InputError, match="newer Etude"):
        etude.Run(folder.path)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "recipe.toml").write_text("mine")
    with pytest.raises(etude.InputError, match="is not a run"), RunFolder(tmp_path).lock():
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.toml"]


def test_any_record_becomes_strict_json():
    written = files.to_json({"a": [math.nan], (1, 2): {3}, "text": "\ud800\n"})
    assert json.loads(written) == {"a": [None], "(1, 2)": "{3}", "text": "\ud800\n"}


def test_a_start_that_was_killed_before_its_record_can_start_again(tmp_path):
    with (folder := RunFolder(tmp_path)).lock():
        folder.cut_back(-1)
    with folder.lock():
        assert not folder.exists() and folder.metrics() == []
