"""Environments written for rsl_rl, with the habits of real simulators; and videos."""

import sys

import numpy as np
import pytest
import torch
from PIL import Image

from etude import control
from etude.control.config import PPOConfig
from etude.core.errors import InputError
from etude.optim import devices
from tests.control.toys import QUICK, Legs, rollout_of

EVALUATED = QUICK | {"eval": {"every": 1, "episodes": 3}, "device": "cpu"}


class Second(Legs):
    """As rsl_rl 2 has it."""

    def get_observations(self):
        return self.state[:, :1], {"observations": {"critic": self.state}}

    def step(self, actions):
        (seen, more), reward, done, extras = super().step(actions)
        return seen, reward, done, extras | more


class First(Legs):
    """As rsl_rl 1 and legged_gym have it."""

    def get_observations(self):
        return self.state[:, :1]

    def get_privileged_observations(self):
        return self.state

    def step(self, actions):
        seen, *rest = super().step(actions)
        return seen, self.state, *rest


class NoReset(Legs):
    @property
    def reset(self):
        raise AttributeError


class Terms(Legs):
    """As Isaac Lab and mjlab give a group whose terms are not concatenated."""

    def get_observations(self):
        terms = {"goal": self.state[:, 0], "age": self.state[:, 1:]}
        return {"policy": {"goal": self.state[:, :1]}, "critic": terms}


class Staged(Legs):
    """Its curriculum goes by a count of steps, as in mjlab, Isaac Lab and legged_gym."""

    common_step_counter = 0

    def step(self, actions):
        self.common_step_counter += 1
        *transition, extras = super().step(actions)
        return *transition, extras | {"log": {"stage": self.common_step_counter // 16}}


def only_one(kind, made):
    def make(num_envs, device, hills: bool = False):
        if made:
            raise RuntimeError("already initialized")
        made.append(kind(num_envs, device))
        return made[0]

    return make


@pytest.mark.parametrize("kind", [Legs, Second, First, Terms])
def test_a_time_out_is_valued_by_the_privileged_observation_before_it_was_written_over(kind):
    rollout, _ = rollout_of(kind, length=8, envs=64, policy={"normalize": False})
    assert set(rollout.env.env.episode_length_buf.tolist()) == {0, 1, 2, 3}
    assert rollout.policy.inputs.sizes == (1, 2)
    rollout.policy.critic.forward = lambda rows: rows[:, 1:]  # the episode's age
    for _ in range(2):
        rollout.collect()
    rewards = -(rollout.numbers - rollout.actor[:-1]).abs()[..., 0]
    batch, ages = rollout.batch(PPOConfig(gamma=0.5, gae_lambda=0)), rollout.critic[:-1, :, 1]
    assert torch.equal(rollout.truncated, ages == 3) and not rollout.terminated.any()
    torch.testing.assert_close(batch.returns.view(8, 64), rewards + 0.5 * (ages + 1).clamp(max=3))
    row = rollout.episodes()
    assert row["env/Curriculum/level"] == 3 and row["env/miss"] > 0 and "env/phase" not in row


@pytest.mark.parametrize("kind", [Legs, NoReset])
def test_a_simulator_that_allows_one_instance_is_evaluated_in_it(kind, tmp_path, caplog):
    made, closed = [], []
    kind = type(kind.__name__, (kind,), {"close": lambda self: closed.append(self)})
    run = control.train(env=only_one(kind, made), steps=2, out=tmp_path, **EVALUATED)
    assert "already initialized" in caplog.text and closed == made
    found = [(row["step"], row["episodes"], row["length"]) for row in run.evals]
    assert found == [(0, 8, 4), (2, 8, 4)]
    # Training begins at random ages, and no evaluation then cuts its episodes short.
    assert 3 < run.metrics[0]["length"] < 4 == run.metrics[1]["length"]


def test_a_shared_instance_is_evaluated_during_training_if_that_is_asked_for(tmp_path):
    tables = EVALUATED | {"eval": {"every": 1, "shared": True}}
    run = control.train(env=only_one(Legs, []), steps=2, out=tmp_path, **tables)
    assert len(run.evals) == 3 and all(3 < row["length"] < 4 for row in run.metrics)


@pytest.mark.parametrize("shared", [False, True])
def test_a_curriculum_counts_the_steps_of_training_across_a_resume(shared, tmp_path):
    tables = EVALUATED | {"eval": {"every": 1, "shared": shared}, "policy": {"normalize": False}}
    tables["rollout"] = {"envs": 8, "length": 16}
    for steps in (4, 5):
        run = control.train(env=Staged, steps=steps, out=tmp_path, **tables)
    assert [int(row["env/stage"]) for row in run.metrics] == [0, 1, 2, 3, 4]
    if not shared:  # every evaluation has the same task
        assert {row["env/stage"] for row in run.evals} == {0}


def test_no_second_instance_is_tried_in_a_simulator_with_one_world(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "isaaclab", sys)  # whoever wrote the wrapper
    run = control.train(env=only_one(Legs, []), steps=1, out=tmp_path, **EVALUATED)
    assert run.evals[-1]["episodes"] == 8 and "already initialized" not in caplog.text


def test_an_evaluations_own_keys_need_a_second_instance(tmp_path):
    tables = EVALUATED | {"eval": {"env": {"hills": True}}}
    with pytest.raises(InputError, match=r"already initialized.*eval.env needs one"):
        control.train(env=only_one(Legs, []), steps=1, out=tmp_path / "other", **tables)


def test_a_simulator_may_change_torchs_default_device(tmp_path):
    with torch.device("meta"):  # as Genesis makes it the GPU
        assert devices.find_fault(torch.device("cpu")) is None
        run = control.train(env=Legs, steps=2, out=tmp_path, **EVALUATED)
        assert run.policy().device.type == "cpu" and np.isfinite(run.evals[-1]["reward"])


def test_each_evaluation_records_its_first_episode_in_real_time(tmp_path):
    run = control.train(env=Legs, steps=1, out=tmp_path / "run", **EVALUATED)
    control.evaluate(run, out=tmp_path / "report")
    videos = sorted((run.path / "videos").iterdir())
    assert [path.name for path in videos] == ["step-000000.webp", "step-000001.webp"]
    for path in (videos[0], tmp_path / "report/video.webp"):
        with Image.open(path) as video:
            shades = [video.seek(i) or video.getpixel((0, 0))[0] for i in range(video.n_frames)]
            assert shades == pytest.approx([60, 120], abs=3) and video.info["duration"] == 40


@pytest.mark.parametrize("render", [lambda self: 1 / 0, lambda self: np.zeros((4, 4))])
def test_a_failure_to_draw_or_to_close_costs_only_the_video(render, tmp_path, caplog):
    blind = type("Blind", (Legs,), {"render": render, "close": lambda self: 1 / 0})
    run = control.train(env=blind, steps=1, out=tmp_path, **EVALUATED)
    assert len(run.evals) == 2 and not (run.path / "videos").exists()
    assert "failed to draw" in caplog.text and "failed to close" in caplog.text
