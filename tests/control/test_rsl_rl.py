"""With the recipe `legged`, a rollout teaches Etude what it teaches rsl_rl's own PPO."""

import tomllib
from importlib.resources import files

import pytest
import torch

from etude.control.ppo import PPO
from tests.control.toys import Legs, rollout_of

LEGGED = tomllib.loads(files("etude").joinpath("recipes/control/legged.toml").read_text())
HIDDEN, COPIES, LENGTH = [32, 16], 16, 6


def peer_of(policy):
    """rsl_rl's PPO at its example's settings and this policy's weights, with one minibatch."""
    from rsl_rl import algorithms, models, storage
    from tensordict import TensorDict

    seen = TensorDict(Legs(COPIES, "cpu").get_observations(), [COPIES])
    groups = {"actor": ["policy"], "critic": ["critic"]}
    gaussian = {"class_name": "GaussianDistribution", "init_std": 1.0, "std_type": "scalar"}
    actor = models.MLPModel(seen, groups, "actor", 1, HIDDEN, "elu", distribution_cfg=gaussian)
    critic = models.MLPModel(seen, groups, "critic", 1, HIDDEN, "elu")
    for theirs, ours in (actor, policy.actor), (critic, policy.critic):
        for weight, own in zip(theirs.mlp.parameters(), ours.parameters(), strict=True):
            weight.data.copy_(own)
    stored = storage.RolloutStorage("rl", COPIES, LENGTH, seen, [1])
    return algorithms.PPO(actor, critic, stored, num_mini_batches=1, num_learning_epochs=5)


@torch.no_grad()
def replay(rollout, peer):
    """Give the peer a rollout's observations, actions, rewards and time-outs."""
    from tensordict import TensorDict

    seen = TensorDict({"policy": rollout.actor, "critic": rollout.critic}, [LENGTH + 1, COPIES])
    for t in range(LENGTH):
        peer.act(seen[t])
        peer.transition.actions = rollout.numbers[t]
        peer.transition.actions_log_prob = peer.actor.get_output_log_prob(rollout.numbers[t])
        ended = rollout.truncated[t]
        peer.process_env_step(seen[t + 1], rollout.rewards[t], ended, {"time_outs": ended})
    peer.compute_returns(seen[-1])


def test_updates_give_the_weights_and_the_rate_of_rsl_rl():
    torch.manual_seed(0)
    rollout, recipe = rollout_of(
        Legs,
        LENGTH,
        COPIES,
        LEGGED["policy"] | {"hidden": HIDDEN},
        algorithm=LEGGED["algorithm"] | {"minibatches": 1},
        optimizer=LEGGED["optimizer"],
    )
    policy = rollout.policy
    ppo, peer = PPO(policy, recipe), peer_of(policy)
    for step in range(1, 4):
        rollout.collect()
        replay(rollout, peer)
        figures = ppo.update(rollout.batch(recipe.algorithm), step)
        peer.update()
        assert figures["lr"] == pytest.approx(peer.learning_rate)
    assert peer.learning_rate != recipe.optimizer.lr and rollout.truncated.any()
    assert figures["action_std"] == pytest.approx(peer.actor.distribution.std_param.item())
    for theirs, ours in (peer.actor, policy.actor), (peer.critic, policy.critic):
        torch.testing.assert_close([*ours.parameters()], [*theirs.mlp.parameters()])
