"""Whole runs: learning, carrying on, exporting, and what is refused."""

import json
import signal
import subprocess
import sys
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import etude
from etude import control
from etude.cli.main import app
from tests.control.toys import QUICK, Faulty, Masked, Match, rollout_of
from tests.service.running import until


def session(run, path):
    return onnxruntime.InferenceSession(str(run.export(path)))


def test_a_mixed_space_is_learned_and_acts_the_same_in_a_new_process_and_in_onnx(tmp_path):
    run = control.train(env=Match, steps=25, optimizer={"lr": 3e-3}, out=tmp_path / "run", **QUICK)
    assert run.metrics[0]["reward"] < 2 and control.evaluate(run)["reward"] == 4
    seen = torch.tensor([[999.9], [1000.1], [1000.0]])
    actions = run.policy().act(seen)
    script = f"""
import sys, torch
from etude import control
print(control.Run({str(run.path)!r}).policy().act(torch.tensor({seen.tolist()}))["push"].tolist())
assert "transformers" not in sys.modules"""
    message = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert json.loads(message) == actions["push"].tolist()

    exported = session(run, tmp_path / "policy.onnx")
    names = [output.name for output in exported.get_outputs()]
    outputs = dict(zip(names, exported.run(None, {"observation": seen.numpy()}), strict=True))
    np.testing.assert_allclose(outputs["action.push"], actions["push"], atol=1e-5)
    for i, part in enumerate(actions["pick"]):
        assert outputs[f"action.pick.{i}"].tolist() == part.tolist()


def test_no_forbidden_action_is_taken_in_training_evaluation_or_export(tmp_path):
    run = control.train(env=Masked, steps=8, out=tmp_path / "run", **QUICK)
    assert run.metrics[0]["entropy"] == pytest.approx(np.log(3), abs=0.05)
    assert control.evaluate(run)["reward"] == 1
    mask = torch.rand(50, 1400).argsort(1) < 3
    inputs = {"observation": np.ones((50, 1), np.float32), "action_mask": mask.numpy()}
    (actions,) = session(run, tmp_path / "policy.onnx").run(None, inputs)
    assert mask[range(50), actions].all()
    with pytest.raises(etude.InputError, match="Environment 2 has an action_mask that allows no"):
        control.evaluate(run, env={"closed": 2})
    with pytest.raises(etude.RunError, match=r"Environment 5 of 8 .* allows no choice"):
        control.train(env={"name": Masked, "closed": 5}, out=tmp_path / "other", **QUICK)


def spoil(tensor):
    tensor[3] = torch.nan if tensor.is_floating_point() else True


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda t: spoil(t.observation["policy"]), "3 of 8 .* in its observation, at its step 50"),
        (
            lambda t: spoil(t.observation["critic"]),
            "3 of 8 .* critic's observation, at its step 50",
        ),
        (lambda t: spoil(t.reward), "3 of 8 .* as its reward, at its step 50"),
        (lambda t: spoil(t.truncated), "3 of 8 .* final_observation is missing"),
        (
            lambda t: t._replace(reward=t.reward[:, None]),
            r"reward has the shape \(8, 1\), not \(8,\)",
        ),
        (
            lambda t: t.observation.update(policy=torch.zeros(1, 3)),
            r"policy has the shape \(1, 3\)",
        ),
        (lambda t: tuple(t), "gave a tuple"),
        (lambda t: 1 / 0, r"ZeroDivisionError.*test_runs.py, line"),
    ],
)
def test_a_faulty_environment_is_named_and_the_checkpoint_stays_finite(tmp_path, fault, message):
    with pytest.raises(etude.EtudeError, match=message):
        control.train(
            env=lambda num_envs: Faulty(num_envs, fault),
            checkpoint={"every": 1},
            out=tmp_path,
            **QUICK,
        )
    run = control.Run(tmp_path)
    assert len(run.metrics) == 2 and all(p.isfinite().all() for p in run.policy().parameters())
    assert json.loads((tmp_path / "run.json").read_text())["state"] == "failed"


def spaced(**attributes):
    return type("Spaced", (Match,), attributes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": spaced(action_space=spaces.Dict(say=spaces.Text(5)))}, r"\['say'\] is Text"),
        ({"env": spaced(action_space=spaces.Box(0, 5, (2,), int))}, "not supported"),
        ({"env": spaced(observation_space=spaces.Sequence(spaces.Discrete(2)))}, "not supported"),
        ({"env": spaced(observation_space=spaces.Box(0, 1, (2,)))}, r"has the shape \(1,\)"),
        ({"env": partial(gymnasium.make_vec, "CartPole-v1")}, "should make one gymnasium.Env"),
        ({"env": "Cartpole-v1"}, "Did you mean 'CartPole-v1'"),
        ({"env": {"name": "CartPole-v1", "gravty": 1}}, "gravty"),
        ({"env": {"name": "maintenance", "crew": 1}}, "env.crew. Did you mean 'crews'"),
        ({"env": {"name": "maintenance", "num_envs": 1}}, "Set rollout.envs"),
        ({"env": Masked, "policy": {"actor_inputs": ["sides"]}}, "Did you mean 'side'"),
        (
            {"env": Match, "policy": {"actor": lambda i, o: torch.nn.Linear(i, 1)}},
            "turns the shape",
        ),
        ({"recipe": "maintenance", "policy": {"normalize": True}}, "needs policy.normalize"),
        ({"env": Match, "optimizer": {"target_kl": 0.1}}, "needs optimizer.schedule"),
    ],
)
def test_what_is_refused(tmp_path, settings, message):
    with pytest.raises(etude.InputError, match=message):
        control.train(out=tmp_path, **settings, **QUICK)


def test_a_killed_run_carries_on_and_learns(tmp_path, monkeypatch, capsys):
    def cli(*words):
        assert not app(list(words), standalone_mode=False)
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    command = ["control", "train", "cartpole", "rollout.envs=8", "checkpoint.every=2", "steps=16"]
    command += ["eval.episodes=4", "eval.every=16"]
    with subprocess.Popen([sys.executable, "-m", "etude", *command]) as first:
        until((tmp_path / "runs/cartpole/checkpoints/step-000002").exists)
        first.send_signal(signal.SIGKILL)
    assert "Carrying on from step" in cli(*command).err
    run = control.Run(tmp_path / "runs/cartpole")
    assert [row["step"] for row in run.metrics] == list(range(1, 17))
    assert run.metrics[8]["lr"] == pytest.approx(0.5e-3)
    assert run.metrics[0]["reward"] < 30 and run.evals[1]["reward"] > 200
    assert json.loads(cli("control", "eval", "runs/cartpole@16", "--json").out) == {
        key: value for key, value in run.evals[1].items() if key not in ("step", "seconds")
    }
    with pytest.raises(etude.InputError, match=r"algorithm.gamma: 0.98 -> 0.5"):
        control.train(run.path / "recipe.toml", algorithm={"gamma": 0.5})
    with pytest.raises(etude.InputError, match="only `etude control` takes"):
        etude.Run(run.path).export(tmp_path / "model")


def test_a_seed_fixes_a_run_whatever_is_evaluated_and_a_resume_keeps_the_optimizer(tmp_path):
    def train(out, steps=4, every=0):
        settings = QUICK | {"eval": {"every": every, "episodes": 2, "greedy": False}}
        rates = {"schedule": "adaptive", "target_kl": 10}
        run = control.train(
            "Pendulum-v1", steps=steps, optimizer=rates, out=tmp_path / out, **settings
        )
        return [(row["value_error"], row["lr"]) for row in run.metrics]

    assert train("a") == train("b", every=1)
    train("a", steps=5)
    from safetensors.torch import load_file

    state = load_file(tmp_path / "a/checkpoints/step-000005/default/optimizer.safetensors")
    assert state["step"] == 5 * 32


def test_gymnasiums_masks_and_discrete_observations():
    rollout, _ = rollout_of(lambda: gymnasium.make(TAXI), 40)
    rollout.collect()
    assert (rollout.actor.sum(2) == 1).all() and not rollout.mask.all()
    assert rollout.mask[:-1].gather(2, rollout.choices).all() and rollout.rewards.min() == -1


TAXI = max(id for id in gymnasium.registry if id.startswith("Taxi"))


def test_an_rsl_rl_environment_is_learned_and_its_actor_sees_no_privileged_group(tmp_path):
    from rsl_rl.env import VecEnv
    from tensordict import TensorDict

    class Reach(VecEnv):
        num_actions, device, cfg = 1, "cpu", {}

        def __init__(self, num_envs):
            self.num_envs, self.goal = num_envs, torch.rand(num_envs, 1)

        def get_observations(self):
            groups = {"policy": self.goal, "privileged": self.goal.repeat(1, 2)}
            return TensorDict(groups, [self.num_envs])

        def step(self, actions):
            reward, done = -(actions - self.goal).abs()[:, 0], torch.ones(self.num_envs).long()
            self.goal = torch.rand(self.num_envs, 1)
            extras = {"time_outs": done.bool(), "log": {"/miss": -reward}}
            return self.get_observations(), reward, done, extras

    tables = {"policy": {"critic_inputs": ["policy", "privileged"]}, "algorithm": {"gamma": 0.5}}
    tables |= QUICK | {"eval": {"every": 10}}
    run = control.train(env=Reach, steps=20, out=tmp_path, **tables)
    assert run.evals[-1]["reward"] == control.evaluate(run)["reward"]
    assert run.policy().inputs.sizes == (1, 3) and control.evaluate(run)["env/miss"] < 0.15


class Doors(gymnasium.Env):
    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Dict({"way": spaces.Discrete(2), "door": spaces.MultiDiscrete([2, 3])})

    def __init__(self, mask=None):
        self.mask = mask

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": self.mask}


def test_a_dicts_mask_goes_by_key_and_one_that_could_be_misread_is_refused():
    def flags(mask):
        return rollout_of(lambda: Doors(mask))[0].mask[-1, 0].int().tolist()

    doors = (np.array([1, 0]), np.array([0, 0, 1]))
    assert flags({"way": [0, 1], "door": doors}) == [1, 0, 0, 0, 1, 0, 1]
    for mask, message in (
        ([0, 1, 1, 0, 0, 0, 1], "must be a dict"),
        ({"way": [0, 1]}, "should have"),
        ({"way": [0, 1], "door": doors[::-1]}, r"\['door'\]\[0\] has 3 flags, not 2"),
        ({"way": [0, -np.inf], "door": doors}, "only 1 for allowed"),
    ):
        with pytest.raises(etude.InputError, match=message):
            flags(mask)


class Throttle(control.BatchEnv):
    """Its best action, near 700, is drawn when it is made."""

    action_space = spaces.Box(0, 1000, (1,))

    def __init__(self, num_envs, gains=1.0, most: float = 1.0, bonus: float | None = 5.0):
        self.num_envs, self.best = num_envs, 700 + np.random.rand()
        self.extra = float(np.sum(gains)) + (most > 1e9) + (bonus or 0)

    def reset(self, seed=0):
        return torch.zeros(self.num_envs, 1)

    def step(self, actions):
        reward, ones = -(actions[:, 0] - self.best).abs() / 1000, torch.ones(self.num_envs)
        return control.Transition(self.reset(), reward, ones, metrics={"extra": self.extra * ones})


def test_a_wide_box_is_learned_and_a_run_is_evaluated_with_the_keys_it_had(tmp_path):
    keys = {"name": Throttle, "gains": np.array([10, 20]), "most": np.inf, "bonus": None}
    run = control.train(env=keys, steps=15, optimizer={"lr": 3e-3}, out=tmp_path, **QUICK)
    first = control.evaluate(run)
    assert first["reward"] > -0.1 and first["env/extra"] == 31
    with pytest.raises(etude.InputError, match=r"env\.gains was a Python object"):
        control.evaluate(tmp_path, env=Throttle)
    assert control.evaluate(tmp_path, env={"name": Throttle, "gains": 30}) == first


def test_a_key_that_is_given_wins_over_the_recipes_own_for_evaluation(tmp_path):
    tables = QUICK | {"eval": {"every": 0, "env": {"gains": 100}}}
    run = control.train(env={"name": Throttle, "gains": 50}, steps=1, out=tmp_path, **tables)
    assert control.evaluate(run)["env/extra"] == 105
    assert control.evaluate(run, env={"gains": 1})["env/extra"] == 6
