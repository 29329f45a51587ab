"""A Unitree Go2 that follows a commanded velocity, in MuJoCo."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from etude.control.env import BatchEnv, Observation, Transition
from etude.control.envs import go2
from etude.system.files import atomic_write
from etude.system.user_code import need

Array = NDArray[Any]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Span = tuple[Finite, Finite]
HERTZ = 50
STANCE = np.array([0, 0.8, -1.5] * 2 + [0, 1.0, -1.5] * 2)
HEIGHT, RADIANS_AN_ACTION = 0.3, 0.25
TOLERANCE = 0.15
"""In m/s. An episode succeeds if it does not fall, and each second's velocity is this near."""


class Quadruped(BatchEnv):
    """The actor sees what the robot can sense. The critic also sees its velocity and its height."""

    hertz = HERTZ

    def __init__(
        self,
        num_envs: int,
        forward: Span = (0.0, 1.0),
        sideways: Span = (-0.2, 0.2),
        turn: Span = (-0.5, 0.5),
        seconds: Annotated[int, Field(ge=1)] = 20,
        model: Path | None = None,
    ) -> None:
        self.num_envs, self.action_space = num_envs, Box(-np.inf, np.inf, (12,))
        self._spans, self._limit = np.array([forward, sideways, turn]).T, seconds * HERTZ
        self._model = go2.load_model(model)
        self._physics = need("mujoco.batch", "quadruped").Batch(
            self._model, num_envs, torch.get_num_threads()
        )
        self._pose, self._motion, self._targets = map(self._physics.bind, ("qpos", "qvel", "ctrl"))
        self._joint_of_motor = self._model.actuator_trnid[:, 0] - 1
        self._command, self._last_action = np.zeros((num_envs, 3)), np.zeros((num_envs, 12))
        self._age = np.zeros(num_envs, int)
        # Of the velocity's error: the sum over this second, the worst second, and the sum of sizes.
        self._drift = np.zeros((num_envs, 2))
        self._worst, self._missed = np.zeros((2, num_envs))

    def reset(self, seed: int) -> Observation:
        self._random = np.random.default_rng(seed)
        self._begin(np.arange(self.num_envs))
        return self._observe(*self._sense())

    def step(self, actions: Tensor) -> Transition:
        action = actions.cpu().numpy().clip(-6, 6)
        self._targets[:] = (STANCE + RADIANS_AN_ACTION * action)[:, self._joint_of_motor]
        self._physics.step(nstep=round(1 / HERTZ / go2.TIMESTEP))
        velocity, down = self._sense()
        error, spin = velocity[:, :2] - self._command[:, :2], self._motion[:, 3:6]
        reward = (
            np.exp(-_squared(error) / 0.1)
            + 0.5 * np.exp(-((spin[:, 2] - self._command[:, 2]) ** 2) / 0.25)
            - velocity[:, 2] ** 2
            - 0.02 * _squared(spin[:, :2])
            - 2 * _squared(down[:, :2])
            - 30 * (self._pose[:, 2] - HEIGHT) ** 2
            - 0.005 * _squared(action - self._last_action)
            - 0.05 * np.abs(self._pose[:, 7:] - STANCE).sum(1)
        ).clip(min=0) / HERTZ  # below 0, falling would pay
        self._last_action[:] = action
        self._age += 1
        fell = (down[:, 2] > -0.7) | (self._pose[:, 2] < 0.15)
        late = self._age >= self._limit
        metrics = self._measure(error, fell)
        final = observation = self._observe(velocity, down)
        ended = np.flatnonzero(fell | late)
        if len(ended):
            self._begin(ended)
            observation = self._observe(*self._sense())
        terminated, truncated = torch.from_numpy(fell), torch.from_numpy(late)
        return Transition(observation, _tensor(reward), terminated, truncated, final, metrics)

    def frame(self) -> tuple[Array, str]:
        forward, asked = self._sense()[0][0, 0], self._command[0, 0]
        caption = f"{self._age[0] / HERTZ:4.1f} s   {forward:.2f} m/s, asked for {asked:.2f}"
        return self._pose[0].copy(), caption

    def render(self) -> Any:
        pose, caption = self.frame()
        return go2.draw(self._model, [pose], [caption])[0]

    def report(self, frames: Sequence[Any], actions: Sequence[Any], folder: Path) -> None:
        first, *rest = go2.draw(self._model, *zip(*frames[::2], strict=True))
        with atomic_write(folder / "walk.gif") as partial:
            first.save(
                partial, "GIF", append_images=rest, save_all=True, duration=2000 // HERTZ, loop=0
            )

    def _begin(self, ids: Array) -> None:
        self._physics.reset(ids)
        self._pose[ids, :7] = [0, 0, HEIGHT + 0.04, 1, 0, 0, 0]
        self._pose[ids, 7:] = STANCE + self._random.uniform(-0.1, 0.1, (len(ids), 12))
        low, high = self._spans
        self._command[ids] = low + (high - low) * self._random.random((len(ids), 3))
        for tally in (self._last_action, self._age, self._drift, self._worst, self._missed):
            tally[ids] = 0

    def _sense(self) -> Array:
        """The base's velocity and the way down, in its own frame. MuJoCo gives its spin so."""
        vectors = np.stack([self._motion[:, :3], np.broadcast_to([0, 0, -1], (self.num_envs, 3))])
        w, axis = self._pose[:, 3:4], -self._pose[:, 4:7]
        turned: Array = vectors + 2 * np.cross(axis, np.cross(axis, vectors) + w * vectors)
        return turned

    def _observe(self, velocity: Array, down: Array) -> Observation:
        spin, joints = self._motion[:, 3:6] * 0.25, self._pose[:, 7:] - STANCE
        sensed = [
            spin,
            down,
            self._command * 2,
            joints,
            self._motion[:, 6:] * 0.05,
            self._last_action,
        ]
        privileged = _tensor(np.hstack([*sensed, velocity * 2, self._pose[:, 2:3]]))
        return {"policy": privileged[:, :45], "critic": privileged}

    def _measure(self, error: Array, fell: Array) -> dict[str, Tensor]:
        self._missed += np.sqrt(_squared(error))
        self._drift += error / HERTZ
        whole = self._age % HERTZ == 0
        self._worst[whole] = np.maximum(self._worst, np.sqrt(_squared(self._drift)))[whole]
        self._drift[whole] = 0
        success = ~fell & (self._worst <= TOLERANCE) & (self._age >= self._limit)
        metrics = {"success": success, "fell": fell, "speed_error": self._missed / self._age}
        return {key: _tensor(values) for key, values in metrics.items()}


def _squared(rows: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", rows, rows))


def _tensor(values: Array) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))
