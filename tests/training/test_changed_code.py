"""Carrying on a run whose reward has been edited."""

import pytest

import etude
from etude import control
from etude.runs import versions
from etude.runs.folder import RunFolder
from etude.system.user_code import find, version_of
from tests.control.toys import QUICK
from tests.training.toys import TASKS

SCRIPT = """import etude
def reward(reply):
    return 1
def main():
    run = etude.train(env=reward, steps=1)
    run.export("a")
SIGN = 1
"""
CART = """import gymnasium
def make():
    return gymnasium.make("CartPole-v1", max_episode_steps={})
"""


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("steps=1", "steps=20", True),
        ('export("a")', 'export("b")  # elsewhere', True),
        ("return 1", "return 2", False),
        ("SIGN = 1", "SIGN = -1", False),
    ],
)
def test_only_an_edit_that_can_bear_on_a_scripts_reward_is_a_change(tmp_path, old, new, same):
    found = []
    for name, text in (("before", SCRIPT), ("after", SCRIPT.replace(old, new))):
        (tmp_path / f"{name}.py").write_text(text)
        found.append(version_of(find(f"{tmp_path}/{name}.py:reward")))
    assert versions.same(*found) == same
    assert versions.same(
        found[0].split("-")[0], found[0]
    )  # a run that stored the file's hash alone


def paying(amount):
    return lambda reply: amount


def test_the_best_is_chosen_under_the_new_reward_and_the_earlier_best_is_kept(train):
    own = {"eval_data": [{"prompt": "Other"}], "eval": {"every": 1}, "checkpoint": {"keep": 1}}
    train(env=paying(9), steps=1, **own)
    with pytest.raises(etude.InputError, match="would train nothing"):
        train(env=paying(1), steps=1, **own)
    train(env=paying(1), steps=2, **own)
    folder = RunFolder(train(env=paying(1), steps=3, **own).path)
    assert folder.changes() == [1] and list(folder.checkpoints()) == [1, 3]
    assert folder.best(folder.checkpoints()) == 3


def test_a_finished_run_opens_after_its_built_in_environment_has_changed(train, caplog):
    folder = RunFolder(train(env="qa", data=TASKS, steps=1).path)
    folder.note(environment=versions.HASH.sub("0" * 16, folder.about()["environment"]))
    assert len(train(env="qa", data=TASKS, steps=1).metrics) == 1
    assert "code has changed" in caplog.text


def test_a_finished_control_run_refuses_an_edited_environment(tmp_path):
    def train_on(horizon, steps):
        (tmp_path / "own.py").write_text(CART.format(horizon))
        env = f"{tmp_path}/own.py:make"
        return control.train(env=env, out=tmp_path / "run", steps=steps, **QUICK)

    train_on(5, steps=1)
    with pytest.raises(etude.InputError, match="would train nothing"):
        train_on(50, steps=1)
    assert RunFolder(train_on(50, steps=2).path).changes() == [1]
