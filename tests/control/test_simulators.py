"""Environments written for rsl_rl, with the habits of real simulators; and videos."""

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


def only_one(kind, made):
    def make(num_envs, device, hills: bool = False):
        if made:
            raise RuntimeError("already initialized")
        made.append(kind(num_envs, device))
        return made[0]

    return make


@pytest.mark.parametrize("kind", [Legs, Second, First])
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
    assert [(row["episodes"], row["length"]) for row in run.evals] == [(8, 4)] * 3
    # Training begins again at random ages, and counts nothing from before the evaluation.
    assert all(3 < row["length"] < 4 for row in run.metrics)


def test_no_second_instance_is_tried_where_that_is_unsafe_or_not_wanted(tmp_path, caplog):
    isaac = type("Wrapper", (Legs,), {"__module__": "isaaclab_rl.rsl_rl"})
    for kind, shared in ((isaac, False), (Legs, True)):
        tables = EVALUATED | {"eval": {"shared": shared}}
        run = control.train(env=only_one(kind, []), steps=1, out=tmp_path / kind.__name__, **tables)
        assert run.evals[-1]["episodes"] == 8 and "already initialized" not in caplog.text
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
def test_a_failure_to_draw_costs_only_the_video(render, tmp_path, caplog):
    blind = type("Blind", (Legs,), {"render": render})
    run = control.train(env=blind, steps=1, out=tmp_path, **EVALUATED)
    assert len(run.evals) == 2 and not (run.path / "videos").exists()
    assert "failed to draw" in caplog.text
