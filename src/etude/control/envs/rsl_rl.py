"""Environments written for rsl_rl's VecEnv, of any of its versions. rsl_rl itself is not needed.

As in rsl_rl, the environment runs in inference mode. So must its reset, which writes in place to
tensors that a step has made.
"""

import sys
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

ONE_WORLD = ("isaaclab", "omni.isaac.lab", "isaacgym")
"""Simulators that allow one world in a process, and may crash at a second."""
COUNTER = "common_step_counter"
"""What the curricula of mjlab, Isaac Lab and legged_gym go by."""


class RslRlBatch(BatchEnv):
    """Adapts an rsl_rl VecEnv to `BatchEnv`."""

    def __init__(
        self,
        env: Any,
        evaluation: bool = False,
        remake: Callable[[], Any] | None = None,
        steps_taken: int = 0,
    ) -> None:
        """An evaluation with no `remake` borrows the instance that trains.

        `steps_taken` is how far the run had come, if it is a resumed one.
        """
        for name in ("num_envs", "num_actions", "device", "step"):
            if not hasattr(env, name):
                raise InputError(f"{type(env).__name__} has no {name}, which an rsl_rl VecEnv has.")
        self._evaluation, self._remake, self._stepped = evaluation, remake, False
        self.env, self.num_envs = env, env.num_envs
        self.action_space = Box(-np.inf, np.inf, (env.num_actions,))
        seconds = getattr(self._inner, "step_dt", None) or getattr(self._inner, "dt", None)
        if isinstance(seconds, float):
            self.hertz = 1 / seconds
        self._last: dict[str, Tensor] = {}
        start = getattr(self._inner, COUNTER, None)
        self._is_counted = isinstance(start, int)
        self._counter = steps_taken + (start if isinstance(start, int) else 0)

    @property
    def allows_another(self) -> bool:
        """False where trying is known to be unsafe."""
        return not any(name in sys.modules for name in ONE_WORLD)

    @property
    def _inner(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @torch.inference_mode()
    def reset(self, seed: int) -> Observation:
        """Training's first episodes get random ages, so that the time-outs do not come together."""
        if self._evaluation and self._remake:
            self._set_counter()  # before the reset reads it
        if hasattr(self.env, "reset"):
            self.env.reset()
        elif self._evaluation:
            self._begin_without_reset()
        if not self._evaluation:
            self._set_counter()  # afterwards, or mjlab would judge robots that have not moved yet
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
        self._counter += not self._evaluation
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
        for env in (self.env, self._inner):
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

    def _set_counter(self) -> None:
        """A curriculum counts the run's steps of training. An evaluation's stays at its start."""
        if self._is_counted:
            setattr(self._inner, COUNTER, self._counter)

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
    groups = {key: _copy(value) for key, value in observation.items()}
    return {key: group for key, group in groups.items() if group is not None}


def _copy(group: Any) -> Tensor | None:
    """A group whose terms come apart is joined, in their order. None if it holds no tensor."""
    if isinstance(group, Tensor):
        return group.clone()
    terms = map(_copy, group.values()) if isinstance(group, Mapping) else ()
    rows = [term.reshape(len(term), -1) for term in terms if term is not None]
    return torch.cat(rows, 1) if rows else None


def _mean(value: Any, device: torch.device) -> Tensor:
    """A number on the host is filled in by a kernel, since copying it would wait for the device."""
    if isinstance(value, Tensor) and (value.device == device or not value.is_cpu):
        return value.float().mean() if value.ndim else value
    number = value.float().mean() if isinstance(value, Tensor) else np.mean(value)
    return torch.full((), float(number), device=device)
