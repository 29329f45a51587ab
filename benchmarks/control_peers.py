"""Stable-Baselines3 and rsl_rl, set up from an Etude recipe and playing an Etude environment.

Each function trains, and returns the policy as a function from observations to likeliest actions.
"""

import time

import numpy as np
import torch
from gymnasium.spaces import Box
from rsl_rl.env import VecEnv as RslVecEnv
from rsl_rl.runners import OnPolicyRunner
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecEnv
from tensordict import TensorDict
from torch import nn

from etude.system import user_code

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU}


def rows_of(observation):
    return observation if isinstance(observation, torch.Tensor) else observation["observation"]


class ForSB3(VecEnv):
    """All of its time counts as the environment's."""

    def __init__(self, env, seed):
        self.env, self.first = env, rows_of(env.reset(seed)).numpy()
        space = Box(-np.inf, np.inf, self.first.shape[1:])
        super().__init__(env.num_envs, space, env.action_space)

    def reset(self):
        return self.first

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        started, before = time.perf_counter(), self.env.seconds
        step = self.env.step(torch.from_numpy(self.actions))
        done, infos = step.terminated, [{} for _ in range(self.num_envs)]
        if step.truncated is not None:
            done = done | step.truncated
            for i in np.flatnonzero(step.truncated & ~step.terminated):
                final = rows_of(step.final_observation)[i].numpy()
                infos[i] = {"TimeLimit.truncated": True, "terminal_observation": final}
        result = rows_of(step.observation).numpy(), step.reward.numpy(), done.numpy(), infos
        self.env.seconds = before + time.perf_counter() - started
        return result

    def get_attr(self, *_):
        return [None] * self.num_envs

    def env_is_wrapped(self, *_):
        return [False] * self.num_envs

    close = set_attr = env_method = get_attr


def stable_baselines3(env, recipe):
    algorithm, optimizer, network = recipe.algorithm, recipe.optimizer, recipe.policy
    assert not network.normalize and optimizer.schedule != "adaptive"

    class Policy(ActorCriticPolicy):
        def _build(self, schedule):
            super()._build(schedule)
            if network.actor:
                self.mlp_extractor.policy_net = nn.Identity()
                outputs = self.action_net.out_features
                self.action_net = user_code.find(network.actor)(self.features_dim, outputs)
                self.optimizer = torch.optim.Adam(self.parameters(), schedule(1), eps=1e-5)

    model = PPO(
        Policy,
        ForSB3(env, recipe.seed),
        learning_rate=lambda left: optimizer.lr * (left if optimizer.schedule == "linear" else 1),
        n_steps=recipe.rollout.length,
        batch_size=env.num_envs * recipe.rollout.length // algorithm.minibatches,
        n_epochs=algorithm.epochs,
        gamma=algorithm.gamma,
        gae_lambda=algorithm.gae_lambda,
        clip_range=algorithm.clip,
        clip_range_vf=algorithm.value_clip or None,
        ent_coef=algorithm.entropy_weight,
        vf_coef=algorithm.value_weight,
        max_grad_norm=optimizer.max_grad_norm,
        policy_kwargs={
            "net_arch": network.hidden,
            "activation_fn": ACTIVATIONS[network.activation],
        },
        seed=recipe.seed,
    )
    model.learn(recipe.steps * env.num_envs * recipe.rollout.length)
    return lambda seen: torch.from_numpy(model.predict(rows_of(seen), deterministic=True)[0])


def groups_of(observation):
    groups = observation if "policy" in observation else {"policy": rows_of(observation)}
    return TensorDict(groups, batch_size=[len(groups["policy"])])


class ForRslRl(RslVecEnv):
    def __init__(self, env, seed):
        self.env, self.num_envs, self.device, self.cfg = env, env.num_envs, "cpu", {}
        self.num_actions, self.bound = env.action_space.shape[0], float(env.action_space.high[0])
        self.groups = groups_of(env.reset(seed))

    def get_observations(self):
        return self.groups

    def step(self, actions):
        started, before = time.perf_counter(), self.env.seconds
        step = self.env.step(actions.clamp(-self.bound, self.bound))
        self.groups, extras = groups_of(step.observation), {"time_outs": step.truncated}
        result = self.groups, step.reward, step.terminated | step.truncated, extras
        self.env.seconds = before + time.perf_counter() - started
        return result


def rsl_rl(env, recipe):
    algorithm, optimizer, network = recipe.algorithm, recipe.optimizer, recipe.policy
    torch.manual_seed(recipe.seed)
    own = ForRslRl(env, recipe.seed)
    model = {
        "class_name": "MLPModel",
        "hidden_dims": network.hidden,
        "activation": network.activation,
        "obs_normalization": network.normalize,
    }
    gaussian = {"class_name": "GaussianDistribution", "init_std": network.initial_std}
    settings = {
        "num_steps_per_env": recipe.rollout.length,
        "obs_groups": {"actor": ["policy"], "critic": [list(own.groups.keys())[-1]]},
        "torch_compile_mode": "default" if recipe.compile else None,
        "actor": model | {"distribution_cfg": gaussian | {"std_type": "log"}},
        "critic": model,
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": algorithm.epochs,
            "num_mini_batches": algorithm.minibatches,
            "clip_param": algorithm.clip,
            "gamma": algorithm.gamma,
            "lam": algorithm.gae_lambda,
            "value_loss_coef": algorithm.value_weight,
            "entropy_coef": algorithm.entropy_weight,
            "learning_rate": optimizer.lr,
            "max_grad_norm": optimizer.max_grad_norm,
            "use_clipped_value_loss": bool(algorithm.value_clip),
            "schedule": {"constant": "fixed", "adaptive": "adaptive"}[optimizer.schedule],
            "desired_kl": optimizer.target_kl,
        },
    }
    runner = OnPolicyRunner(own, settings)
    runner.learn(recipe.steps)
    policy = runner.get_inference_policy()
    return lambda seen: policy(groups_of(seen)).clamp(-own.bound, own.bound)
