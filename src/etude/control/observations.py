"""Sorting an observation into what the actor sees, what the critic sees, and the mask."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from etude.control.config import PolicyConfig
from etude.control.env import MASK, Observation
from etude.control.masks import pieces
from etude.control.spaces import Layout
from etude.core.errors import InputError, suggest

WHOLE = "observation"
"""The key of an observation that is one tensor."""
ACTORS: tuple[str, ...] = ("policy", "actor")


class Seen(NamedTuple):
    actor: Tensor
    critic: Tensor | None  # None if it sees what the actor does
    mask: Tensor | None


@dataclass(frozen=True)
class Inputs:
    actor: dict[str, list[int]]
    """Each key's shape in one environment, in the order in which they are joined."""
    critic: dict[str, list[int]]
    mask: int
    """Its length; 0 if there is none."""

    @classmethod
    def of(cls, observation: Observation, config: PolicyConfig, choices: int) -> Self:
        parts = _parts(observation)
        if MASK in parts and not choices:
            raise InputError(f"The observation has an {MASK}, and no action is discrete.")
        keys = [key for key in parts if key != MASK]
        usual = [key for key in ACTORS if key in keys][:1]
        actor = config.actor_inputs or usual or [key for key in keys if key != "critic"]
        critic = config.critic_inputs or (["critic"] if "critic" in keys else actor)
        if not actor:
            raise InputError(f"The observation has only {list(parts)}: nothing for the actor.")
        for side, named in (("actor", actor), ("critic", critic)):
            for key in set(named) - set(keys):
                hint = suggest(key, keys)
                raise InputError(f"policy.{side}_inputs: the observation has no {key!r}. {hint}")
        shapes = {key: list(_tensor(parts[key], key).shape[1:]) for key in (*actor, *critic)}
        own = ({key: shapes[key] for key in named} for named in (actor, critic))
        return cls(next(own), next(own), choices if MASK in parts else 0)

    @property
    def shared(self) -> bool:
        return list(self.critic) == list(self.actor)

    @property
    def sizes(self) -> tuple[int, int]:
        return sum(map(math.prod, self.actor.values())), sum(map(math.prod, self.critic.values()))

    def split(self, observation: Observation, layout: Layout, count: int) -> Seen:
        parts = _parts(observation)
        critic = None if self.shared else _join(parts, self.critic, count)
        return Seen(_join(parts, self.actor, count), critic, self._mask(parts, layout, count))

    def for_actor(self, observation: Observation, layout: Layout) -> Seen:
        """A policy that only acts needs none of the critic's keys."""
        parts = _parts(observation)
        key = next(iter(self.actor))
        count = len(torch.atleast_1d(_tensor(parts.get(key), key)))
        return Seen(_join(parts, self.actor, count), None, self._mask(parts, layout, count))

    def for_critic(self, observation: Observation, count: int) -> Tensor:
        return _join(_parts(observation), self.critic, count)

    def _mask(self, parts: Mapping[str, Any], layout: Layout, count: int) -> Tensor | None:
        if not self.mask:
            if MASK in parts:
                raise InputError(f"The observation has an {MASK}, and the first one had none.")
            return None
        rows = [_flags(*piece, count) for piece in pieces(parts.get(MASK), layout)]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def shaped(value: Any, name: str, *shape: int) -> Tensor:
    """Copying would broadcast a wrong shape in silence."""
    tensor = _tensor(value, name)
    if tensor.shape != shape:
        raise InputError(
            f"The environment's {name} has the shape {tuple(tensor.shape)}, not {shape}."
        )
    return tensor


def _parts(observation: Any) -> Mapping[str, Any]:
    return observation if isinstance(observation, dict | Mapping) else {WHOLE: observation}


def _tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not hasattr(value, "__array__"):
        found = "missing" if value is None else f"a {type(value).__name__}, not a tensor"
        raise InputError(f"The environment's {name} is {found}.")
    tensor = torch.as_tensor(value)
    return tensor.float() if tensor.is_floating_point() else tensor


def _join(parts: Mapping[str, Any], shapes: Mapping[str, list[int]], count: int) -> Tensor:
    rows = [shaped(parts.get(key), key, count, *shape) for key, shape in shapes.items()]
    if len(rows) == 1:
        return rows[0] if rows[0].ndim == 2 else rows[0].reshape(count, -1)
    return torch.cat([row.reshape(count, -1).float() for row in rows], 1)


def _flags(name: str, piece: Any, size: int, count: int) -> Tensor:
    mask = _tensor(piece, name)
    if mask.shape[:1] != (count,) or mask.numel() != count * size:
        raise InputError(
            f"{name} has the shape {tuple(mask.shape)}, not {(count, size)}: one flag for each "
            "choice of each branch, and two for each bit of a MultiBinary."
        )
    flags = mask.bool()
    if mask is not flags and (mask != flags).any():  # as flags, 0 and -inf would mean the opposite
        raise InputError(f"{name} may hold only 1 for allowed and 0 for forbidden.")
    return flags.reshape(count, -1)
