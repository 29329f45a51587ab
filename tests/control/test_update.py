"""The hand-written gradients against autograd and torch.distributions, and the targets."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Categorical, Normal, kl_divergence

from etude import control
from etude.control import networks
from etude.control.config import PPOConfig
from etude.control.distribution import Distribution
from etude.control.networks import MLP, Normaliser, for_acting
from etude.control.ppo import PPO
from etude.control.spaces import joined, layout_of
from etude.optim.torch_private import has_onednn
from tests.control.toys import MIXED, rollout_of

WIDE = [24, 8, 16]


def noisy(space, masked):
    sizes = joined(layout_of(space), "sizes")

    class Noisy(control.BatchEnv):
        action_space = space

        def __init__(self, num_envs):
            self.num_envs = num_envs

        def reset(self, seed=0):
            seen = {"policy": torch.randn(64, 3), "critic": torch.randn(64, 20)}
            allowed = [torch.rand(64, size).argsort(1) < max(size - 2, 1) for size in sizes]
            return seen | ({"action_mask": torch.cat(allowed, 1)} if masked else {})

        def step(self, actions):
            return control.Transition(self.reset(), torch.randn(64), torch.rand(64) < 0.2)

    return Noisy


def textbook(policy, batch, config):
    outputs, numbers = policy.actor(batch.actor), policy.distribution.numbers
    logprobs = entropy = 0
    if numbers:
        normal = Normal(outputs[:, :numbers], policy.distribution.log_std.exp())
        logprobs, entropy = normal.log_prob(batch.numbers).sum(1), normal.entropy().sum(1)
    if sizes := joined(policy.decoder.layout, "sizes"):
        logits = outputs[:, numbers:]
        logits = logits if batch.mask is None else logits.masked_fill(~batch.mask, -torch.inf)
        for branch, choices in zip(logits.split(sizes, 1), batch.choices.T, strict=True):
            logprobs = logprobs + Categorical(logits=branch).log_prob(choices)
            entropy = entropy + Categorical(logits=branch).entropy()
    ratio = (logprobs - batch.logprobs).exp()
    assert 0.02 < ((ratio - 1).abs() > 0.2).float().mean() < 0.98
    gain = torch.min(ratio * batch.advantages, ratio.clamp(0.8, 1.2) * batch.advantages)
    values = policy.critic(batch.critic)[:, 0]
    near = batch.values + (values - batch.values).clamp(-config.value_clip, config.value_clip)
    error = torch.max((values - batch.returns) ** 2, (near - batch.returns) ** 2)
    return (config.value_weight * error - gain - config.entropy_weight * entropy).mean()


@pytest.mark.parametrize(
    ("space", "masked", "policy"),
    [
        (spaces.Box(-1, 1, (2, 3)), False, {"activation": "elu", "hidden": [32, 8, 16]}),
        (spaces.Discrete(5), True, {}),
        (spaces.MultiBinary(3), False, {"activation": "relu", "hidden": [16]}),
        (spaces.MultiDiscrete([20, 20]), True, {"hidden": []}),
        (spaces.MultiDiscrete([2, 40, 1, 7]), True, {"actor": "torch.nn:Linear"}),
        (MIXED, True, {}),
        (MIXED, True, {"activation": "elu", "hidden": WIDE}),
    ],
)
def test_the_gradient_is_that_of_the_textbook_loss(space, masked, policy, monkeypatch):
    if policy.get("hidden") is WIDE:
        monkeypatch.setattr(networks, "suits_onednn", lambda *_: has_onednn())
        monkeypatch.setattr(MLP, "is_wide", lambda *_: True)
        monkeypatch.setattr(networks, "CHUNK_ROWS", 50 // torch.get_num_threads() + 1)
    algorithm = {"value_clip": 0.1, "entropy_weight": 0.3, "value_weight": 0.7}
    rollout, recipe = rollout_of(noisy(space, masked), envs=64, policy=policy, algorithm=algorithm)
    rollout.collect()
    batch, reference = rollout.batch(recipe.algorithm), copy.deepcopy(rollout.policy)
    ppo = PPO(rollout.policy, recipe)
    with torch.no_grad():
        assert ppo.differentiate(batch)[0].abs().max() < 1e-4  # it is the policy that acted
        ppo.optimizer.weights += 0.07 * torch.randn_like(ppo.optimizer.weights)
        ppo.differentiate(batch)
    reference.load_state_dict(rollout.policy.state_dict())
    textbook(reference, batch, recipe.algorithm).backward()
    for found, expected in zip(rollout.policy.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=2e-6, rtol=1e-3)


def test_samples_follow_the_distribution_and_its_mask():
    torch.manual_seed(0)
    distribution = Distribution(1, [2, 3], initial_std=0.5)
    outputs = torch.tensor([[np.e**3, 1, 3, 2, 100, 8]]).log().float()
    mask = torch.tensor([[True, True, True, False, True]])
    numbers, choices = distribution.mode(outputs + distribution.noise(40_000).detach(), mask)
    assert [numbers.mean(), numbers.std()] == pytest.approx([3, 0.5], abs=0.01)
    assert (choices[:, 0].bincount() / 40_000).tolist() == pytest.approx([0.25, 0.75], abs=0.01)
    assert (choices[:, 1].bincount() / 40_000).tolist() == pytest.approx([0.2, 0, 0.8], abs=0.01)


@pytest.mark.parametrize(
    ("terminated", "truncated", "target"), [(False, True, 10), (True, False, 1), (True, True, 1)]
)
def test_a_time_limit_is_bootstrapped_from_the_final_observation(terminated, truncated, target):
    class Path(gymnasium.Env):
        """Its observations are their own values, 0, 2 and 10, and are written over in place."""

        observation_space, action_space = spaces.Box(0, 10, (1,)), spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.place = getattr(self, "place", np.zeros(1, np.float32))
            self.place[0] = 0
            return self.place, {}

        def step(self, action):
            last = self.place[0] == 2
            self.place[0] = 10 if last else 2
            return self.place, 1.0, last and terminated, last and truncated, {}

    rollout, _ = rollout_of(Path, length=5, envs=1, policy={"normalize": False})
    rollout.policy.critic = torch.nn.Identity()
    rollout.collect()
    batch = rollout.batch(PPOConfig(gamma=0.9, gae_lambda=0.5))
    first = 1 + 0.9 * (0.5 * 2 + 0.5 * target)
    assert batch.actor[:, 0].tolist() == [0, 2, 0, 2, 0]  # no step starts from the final one
    assert batch.returns.tolist() == pytest.approx([first, target, first, target, 2.8])
    assert rollout.episodes() == {"reward": 2, "length": 2, "episodes": 2}
    rollout.collect()  # the episode that was left open is counted whole
    assert rollout.episodes() == {"reward": 2, "length": 2, "episodes": 3}


def test_the_normaliser_is_accurate_far_from_zero_and_leaves_a_constant_at_zero():
    torch.manual_seed(0)
    rows = torch.stack([1000 + 0.05 * torch.randn(9000), torch.full((9000,), 1000.1)], 1)
    normaliser = Normaliser(2)
    for part in rows.split(700):
        normaliser.update(part)
    scaled = normaliser(rows)
    assert [scaled[:, 0].mean(), scaled[:, 0].std()] == pytest.approx([0, 1], abs=0.01)
    assert not scaled[:, 1].any()


def test_an_adaptive_rate_follows_the_kl():
    rollout, recipe = rollout_of(noisy(MIXED, False), envs=64, optimizer={"schedule": "adaptive"})
    optimizer, rates = PPO(rollout.policy, recipe).optimizer, []
    for kl in (0.03, 0.01, 0.001, 0.001):
        optimizer.adapt(torch.tensor(kl))
        rates.append(float(optimizer.rate))
    assert rates == pytest.approx([1e-3 / 1.5, 1e-3 / 1.5, 1e-3, 1.5e-3])


@pytest.mark.parametrize("space", ["log", "linear"])
def test_adams_first_step_moves_the_deviation_or_its_logarithm_by_the_rate(space):
    tables = {"optimizer": {"std_space": space, "lr": 0.01}, "policy": {"initial_std": 0.25}}
    tables["algorithm"] = {"epochs": 1, "minibatches": 1, "entropy_weight": 10}
    rollout, recipe = rollout_of(noisy(spaces.Box(-1, 1, (3,)), False), envs=64, **tables)
    rollout.collect()
    row = PPO(rollout.policy, recipe).update(rollout.batch(recipe.algorithm), 1)
    expected = {"log": 0.25 * np.exp(0.01), "linear": 0.26}[space]
    assert row["action_std"] == pytest.approx(expected, abs=1e-5)


def test_uniform_first_weights_are_those_of_torch():
    policy = rollout_of(noisy(MIXED, False), envs=64, policy={"init": "uniform"})[0].policy
    for weight, bias in (*policy.actor.pairs, *policy.critic.pairs):
        assert 0.8 < weight.abs().max() * weight.shape[1] ** 0.5 <= 1 and bias.all()


def test_a_gaussian_policys_rate_goes_by_its_exact_kl(monkeypatch):
    tables = {"optimizer": {"schedule": "adaptive"}, "algorithm": {"epochs": 2, "minibatches": 1}}
    rollout, recipe = rollout_of(noisy(spaces.Box(-1, 1, (3,)), False), envs=64, **tables)
    rollout.collect()
    batch, policy, found = rollout.batch(recipe.algorithm), rollout.policy, []

    def normal():
        return Normal(policy.actor(batch.actor), policy.distribution.log_std.exp())

    old, ppo = normal(), PPO(policy, recipe)
    exact = lambda: kl_divergence(old, normal()).sum(1).mean()  # noqa: E731
    monkeypatch.setattr(
        ppo.optimizer, "adapt", lambda kl: found.append((float(kl), float(exact())))
    )
    ppo.update(batch, 1)
    assert len(found) == 1 and found[0][0] == pytest.approx(found[0][1], rel=0.01)


@pytest.mark.slow
def test_compiling_changes_no_weight(caplog):
    def weights(compile):
        algorithm = {"entropy_weight": 0.1, "epochs": 1, "minibatches": 2}
        make = noisy(spaces.Box(-1, 1, (2,)), False)
        rollout, recipe = rollout_of(make, envs=64, algorithm=algorithm, compile=compile)
        rollout.collect()
        (ppo := PPO(rollout.policy, recipe)).update(rollout.batch(recipe.algorithm), 1)
        return ppo.optimizer.weights

    torch.testing.assert_close(weights(True), weights(False), atol=1e-4, rtol=0)
    assert "Going on" not in caplog.text


@pytest.mark.slow
def test_a_missing_compiler_is_only_a_note(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    done = cli("control", "train", "cartpole", "steps=1", "compile=true", "eval.every=0")
    assert "Going on without torch.compile" in done.stderr


@pytest.mark.parametrize("name", ["tanh", "elu"])
@torch.no_grad()
def test_the_quicker_activations_give_torchs_numbers(name):
    x = torch.linspace(-100, 100, 300_001) ** 3 / 1e4
    expected = getattr(torch.nn.functional, name)(x)
    torch.testing.assert_close(networks.ACTIVATIONS[name](x), expected, atol=3e-7, rtol=0)


@pytest.mark.parametrize("activation", ["tanh", "relu", "elu"])
@pytest.mark.parametrize("widths", [[3, 2], [3, 8, 2], [3, 8, 5, 4, 2]])
@torch.no_grad()
def test_the_network_that_acts_is_the_one_that_learns(activation, widths):
    actor, rows, noise = MLP(widths, activation, 1.0), torch.randn(9, 3), torch.randn(9, 2)
    for _, bias in actor.pairs:
        bias.normal_()
    torch.testing.assert_close(for_acting(actor, 9)(rows, noise), actor(rows) + noise)
