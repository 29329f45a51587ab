"""Gymnasium environments as one batch.

One that ends is reset within the same step, so there is no reset step to keep out of the loss.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Env, spaces

from etude.control.env import MASK, BatchEnv, Observation, Transition
from etude.control.observations import WHOLE, FlatMask, mask_pieces
from etude.control.spaces import layout_of
from etude.core.errors import InputError


class GymnasiumBatch(BatchEnv):
    """Steps a list of Gymnasium environments one after another."""

    def __init__(self, envs: Sequence[Env[Any, Any]]) -> None:
        self._envs, self.num_envs, self.action_space = envs, len(envs), envs[0].action_space
        space, self._layout = envs[0].observation_space, layout_of(self.action_space)
        self.hertz = envs[0].metadata.get("render_fps") or self.hertz
        self._keyed = isinstance(space, spaces.Dict)
        self._spaces = dict(space.items()) if isinstance(space, spaces.Dict) else {WHOLE: space}
        for key, part in self._spaces.items():
            if not part.is_np_flattenable or _holds_text(part):
                raise InputError(f"The space of {key!r} is {part!r:.200}, which is not supported.")
        self._maskers: list[Callable[[], Any]] = [
            env.get_wrapper_attr("action_masks")
            for env in envs
            if env.has_wrapper_attr("action_masks")
        ]

    def reset(self, seed: int) -> Observation:
        seeds = np.random.SeedSequence(seed).generate_state(self.num_envs).tolist()
        starts = (env.reset(seed=seed >> 1) for env, seed in zip(self._envs, seeds, strict=True))
        return self._stack([self._row(i, *start) for i, start in enumerate(starts)])

    def step(self, actions: Any) -> Transition:
        rows, finals, rewards, ends = [], {}, [], []
        each = zip(self._envs, _members(self.action_space, actions), strict=True)
        for i, (env, action) in enumerate(each):
            observation, reward, terminated, truncated, info = env.step(action)
            if truncated:  # before the reset, which may write over the same array
                last = self._row(i, observation, info, masked=False)
                finals[i] = {key: np.array(value) for key, value in last.items()}
            if terminated or truncated:
                observation, info = env.reset()
            rows.append(self._row(i, observation, info))
            rewards.append(_number(reward, i))
            ends.append((bool(terminated), bool(truncated)))
        final = None
        if finals:
            other = next(iter(finals.values()))
            final = self._stack([finals.get(i, other) for i in range(self.num_envs)])
        flags = torch.from_numpy(np.array(ends))
        reward = torch.from_numpy(np.array(rewards, np.float32))
        return Transition(self._stack(rows), reward, flags[:, 0], flags[:, 1], final)

    def render(self) -> Any:
        return self._envs[0].render() if self._envs[0].render_mode == "rgb_array" else None

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _row(
        self, i: int, observation: Any, info: Mapping[str, Any], masked: bool = True
    ) -> dict[str, Any]:
        row = {}
        for key, space in self._spaces.items():
            value = observation[key] if self._keyed else observation
            if key == MASK:
                row[key] = self._mask(i, value)
            elif not isinstance(space, spaces.Box):
                if not space.contains(value):  # one-hot coding would wrap a negative index
                    raise InputError(f"Environment {i}'s {key} is {value!r:.100}, outside {space}.")
                row[key] = spaces.flatten(space, value)
            elif np.shape(value) == space.shape:
                row[key] = value
            else:
                raise InputError(
                    f"Environment {i}'s {key} has the shape {np.shape(value)}, and its space "
                    f"{space.shape}."
                )
        if masked and (self._maskers or MASK in info):
            row[MASK] = self._mask(i, self._maskers[i]() if self._maskers else info[MASK])
        return row

    def _mask(self, i: int, mask: Any) -> Any:
        flat = []
        for name, piece, size in mask_pieces(mask, self._layout):
            flags = np.ravel(piece)
            if len(flags) != size:
                raise InputError(
                    f"Environment {i}'s {name} has {len(flags)} flags, not {size}: one for each "
                    "choice of each branch, and two for each bit of a MultiBinary."
                )
            flat.append(flags)
        return np.concatenate(flat)

    def _stack(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        masked = [MASK in row for row in rows]
        if any(masked) and not all(masked):
            raise InputError(f"Environment {masked.index(False)}'s {MASK} is missing.")
        stacked: dict[str, Any] = {
            key: torch.from_numpy(np.array([row[key] for row in rows], np.float32))
            for key in rows[0]
        }
        return stacked | {MASK: FlatMask(stacked[MASK])} if masked[0] else stacked


def _members(space: Any, actions: Any) -> Sequence[Any]:
    """Each environment's action, in its space's own type."""
    if isinstance(space, spaces.Dict):
        columns = (_members(part, actions[str(key)]) for key, part in space.items())
        return [dict(zip(space, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(space, spaces.Tuple):
        return list(zip(*map(_members, space, actions), strict=True))
    if isinstance(space, spaces.Discrete):
        return list(actions.tolist())
    values = actions.cpu().numpy().astype(space.dtype, copy=False)
    if isinstance(space, spaces.Box) and space.dtype != np.float32:  # its bounds were rounded
        values = values.clip(space.low, space.high)
    return list(values)


def _number(reward: Any, i: int) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise InputError(f"Environment {i}'s reward is {reward!r:.100}, not a number.") from None


def _holds_text(space: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return any(map(_holds_text, space.values() if isinstance(space, spaces.Dict) else space))
    return isinstance(space, spaces.Text)
