"""Environments written for rsl_rl's VecEnv, of any of its versions. rsl_rl itself is not needed.

As in rsl_rl, the environment runs in inference mode. So must its reset, which writes in place to
tensors that a step has made.
"""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from etude.control.env import BatchEnv, Observation, Transition
from etude.control.envs import genesis
from etude.core.errors import InputError


class RslRlBatch(BatchEnv):
    """Adapts an rsl_rl VecEnv to `BatchEnv`."""

    def __init__(
        self, env: Any, evaluation: bool = False, remake: Callable[[], Any] | None = None
    ) -> None:
        """An evaluation with no `remake` borrows the instance that trains."""
        for name in ("num_envs", "num_actions", "device", "step"):
            if not hasattr(env, name):
                raise InputError(f"{type(env).__name__} has no {name}, which an rsl_rl VecEnv has.")
        self._evaluation, self._remake, self._stepped = evaluation, remake, False
        self.env, self.num_envs = env, env.num_envs
        self.action_space = Box(-np.inf, np.inf, (env.num_actions,))
        inner = getattr(env, "unwrapped", env)
        seconds = getattr(inner, "step_dt", None) or getattr(inner, "dt", None)
        if isinstance(seconds, float):
            self.hertz = 1 / seconds
        self._last: dict[str, Tensor] = {}

    @property
    def allows_another(self) -> bool:
        """False where trying is known to be unsafe: Isaac Sim has one world in a process."""
        return not type(self.env).__module__.startswith("isaaclab")

    @torch.inference_mode()
    def reset(self, seed: int) -> Observation:
        """Training's first episodes get random ages, so that the time-outs do not come together."""
        if hasattr(self.env, "reset"):
            self.env.reset()
        elif self._evaluation:
            self._begin_without_reset()
        if not self._evaluation and self._has_clock():
            ages = self.env.episode_length_buf
            self._set_ages(torch.rand_like(ages, dtype=torch.float32) * self._limit())
        observation, extras = self.env.get_observations(), {}
        if isinstance(observation, tuple):  # rsl_rl 2
            observation, extras = observation
        privileged = getattr(self.env, "get_privileged_observations", lambda: None)()
        self._last = _groups(observation, privileged, extras)
        return self._last

    @torch.inference_mode()
    def step(self, actions: Tensor) -> Transition:
        """The environment may write over all that it returns, in its next step."""
        observation, *privileged, reward, done, extras = self.env.step(actions.to(self.env.device))
        done, self._stepped = done.bool(), True
        truncated = done & extras.get("time_outs", torch.zeros_like(done)).bool()
        # Without final_obs, the observation before the last action stands in, as in rsl_rl.
        final = _groups(extras["final_obs"], None, {}) if "final_obs" in extras else self._last
        self._last = _groups(observation, privileged[0] if privileged else None, extras)
        logged = {**extras.get("log", {}), **extras.get("episode", {})}
        metrics = {
            key.strip("/"): _mean(value, done.device).expand(self.num_envs)
            for key, value in logged.items()
            if isinstance(value, Tensor | np.ndarray | Real)
        }
        return Transition(self._last, reward, done & ~truncated, truncated, final, metrics)

    @torch.inference_mode()
    def render(self) -> Any:
        for env in (self.env, getattr(self.env, "unwrapped", self.env)):
            if hasattr(env, "render") and getattr(env, "render_mode", None) == "rgb_array":
                return env.render()
        return genesis.draw(getattr(self.env, "scene", None))

    def close(self) -> None:
        if self._remake or not self._evaluation:
            getattr(self.env, "close", lambda: None)()

    def _begin_without_reset(self) -> None:
        """A VecEnv need not have a reset. It is made anew, or else every episode is timed out."""
        if self._remake:
            if self._stepped:
                self.close()
                self.env = self._remake()
            return
        if self._has_clock():
            self._set_ages(torch.zeros_like(self.env.episode_length_buf) + self._limit())
            actions = torch.zeros(self.num_envs, self.env.num_actions, device=self.env.device)
            if self.env.step(actions)[-2].all():
                return
        raise InputError(
            f"{type(self.env).__name__} cannot be evaluated in the instance that trains: it has no "
            "reset, and no episode_length_buf that ends its episodes. Add one, or set eval.every=0."
        )

    def _has_clock(self) -> bool:
        ages = getattr(self.env, "episode_length_buf", None)
        return isinstance(ages, Tensor) and hasattr(self.env, "max_episode_length")

    def _limit(self) -> Tensor:
        device = self.env.episode_length_buf.device
        return torch.as_tensor(self.env.max_episode_length, dtype=torch.float32, device=device)

    def _set_ages(self, ages: Tensor) -> None:
        """By assignment, since a wrapper's property may hand out a copy."""
        self.env.episode_length_buf = ages.long().to(self.env.episode_length_buf.dtype)


def _groups(
    observation: Any, privileged: Tensor | None, extras: Mapping[str, Any]
) -> dict[str, Tensor]:
    """A copy of the observation's groups. rsl_rl 1 gives the critic's apart, and 2 in `extras`."""
    if isinstance(observation, Tensor):
        observation = {**extras.get("observations", {}), "policy": observation}
        if privileged is not None:
            observation["critic"] = privileged
    return {key: value.clone() for key, value in observation.items() if isinstance(value, Tensor)}


def _mean(value: Any, device: torch.device) -> Tensor:
    """A number on the host is filled in by a kernel, since copying it would wait for the device."""
    if isinstance(value, Tensor) and (value.device == device or not value.is_cpu):
        return value.float().mean() if value.ndim else value
    number = value.float().mean() if isinstance(value, Tensor) else np.mean(value)
    return torch.full((), float(number), device=device)
