"""Environments written for rsl_rl's VecEnv. rsl_rl itself is not needed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from etude.control.env import BatchEnv, Observation, Transition


class RslRlBatch(BatchEnv):
    """Adapts an rsl_rl VecEnv to `BatchEnv`."""

    def __init__(self, env: Any, remake: Callable[[], Any]) -> None:
        self._remake, self._stepped = remake, False
        self._env, self.num_envs = env, env.num_envs
        self.action_space = Box(-np.inf, np.inf, (env.num_actions,))
        self._last: dict[str, Tensor] = {}

    def reset(self, seed: int) -> Observation:
        """A VecEnv need not have a reset. Without one, it is made anew."""
        if hasattr(self._env, "reset"):
            self._env.reset()
        elif self._stepped:
            self.close()
            self._env = self._remake()
        self._last = _copied(self._env.get_observations())
        return self._last

    def step(self, actions: Tensor) -> Transition:
        observation, reward, done, extras = self._env.step(actions.to(self._env.device))
        done, self._stepped = done.bool(), True
        truncated = done & extras.get("time_outs", torch.zeros_like(done)).bool()
        # Without final_obs, the observation before the last action stands in, as in rsl_rl.
        final = _copied(extras["final_obs"]) if "final_obs" in extras else self._last
        self._last = _copied(observation)
        metrics = {
            key.strip("/"): torch.as_tensor(value).float().mean().expand(self.num_envs)
            for key, value in extras.get("log", {}).items()
        }
        return Transition(self._last, reward, done & ~truncated, truncated, final, metrics)

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()


def _copied(groups: Any) -> dict[str, Tensor]:
    groups = {"policy": groups} if isinstance(groups, Tensor) else groups
    return {key: value.clone() for key, value in groups.items()}
