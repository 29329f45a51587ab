"""Splitting an observation into the actor's inputs, the critic's inputs and the action mask.

A mask may be flat, or follow the action space's own structure.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from etude.control.config import PolicyConfig
from etude.control.env import MASK, Observation
from etude.control.spaces import Layout, joined
from etude.core.errors import InputError, suggest

WHOLE = "observation"
"""The key of an observation that is one tensor."""
ACTOR_KEYS: tuple[str, ...] = ("policy", "actor")


class SplitObservation(NamedTuple):
    """A batch of observations as flat rows."""

    actor: Tensor
    critic: Tensor | None  # None if it sees what the actor does
    mask: Tensor | None  # as it was given, since checking its values waits for the device


@dataclass(frozen=True)
class Inputs:
    """Which keys of an observation each network reads."""

    actor: dict[str, list[int]]
    """Each key's shape in one environment, in the order in which they are joined."""
    critic: dict[str, list[int]]
    mask: int
    """The action mask's length; 0 if there is none."""

    @classmethod
    def of(cls, observation: Observation, config: PolicyConfig, choices: int) -> Self:
        parts = _parts(observation)
        if MASK in parts and not choices:
            raise InputError(f"The observation has an {MASK}, and no action is discrete.")
        keys = [key for key in parts if key != MASK]
        conventional = [key for key in ACTOR_KEYS if key in keys][:1]
        actor = config.actor_inputs or conventional or [key for key in keys if key != "critic"]
        critic = config.critic_inputs or (["critic"] if "critic" in keys else actor)
        if not actor:
            raise InputError(f"The observation has only {list(parts)}: nothing for the actor.")
        for side, named in (("actor", actor), ("critic", critic)):
            if unknown := set(named) - set(keys):
                key = min(unknown)
                hint = suggest(key, keys)
                raise InputError(f"policy.{side}_inputs: the observation has no {key!r}. {hint}")
        shapes = {key: list(_tensor(parts[key], key).shape[1:]) for key in (*actor, *critic)}
        return cls(
            actor={key: shapes[key] for key in actor},
            critic={key: shapes[key] for key in critic},
            mask=choices if MASK in parts else 0,
        )

    @property
    def shared(self) -> bool:
        return list(self.critic) == list(self.actor)

    @property
    def sizes(self) -> tuple[int, int]:
        return sum(map(math.prod, self.actor.values())), sum(map(math.prod, self.critic.values()))

    def split(self, observation: Observation, layout: Layout, count: int) -> SplitObservation:
        parts = _parts(observation)
        critic = None if self.shared else _join(parts, self.critic, count)
        return SplitObservation(
            _join(parts, self.actor, count), critic, self._mask(parts, layout, count)
        )

    def for_actor(self, observation: Observation, layout: Layout) -> SplitObservation:
        """The same as `split`, for a policy that only acts and so needs no key of the critic."""
        parts = _parts(observation)
        key = next(iter(self.actor))
        count = len(torch.atleast_1d(_tensor(parts.get(key), key)))
        return SplitObservation(
            _join(parts, self.actor, count), None, self._mask(parts, layout, count)
        )

    def for_critic(self, observation: Observation, count: int) -> Tensor:
        return _join(_parts(observation), self.critic, count)

    def _mask(self, parts: Mapping[str, Any], layout: Layout, count: int) -> Tensor | None:
        if not self.mask:
            if MASK in parts:
                raise InputError(f"The observation has an {MASK}, and the first one had none.")
            return None
        rows = [_flags(*piece, count) for piece in mask_pieces(parts.get(MASK), layout)]
        return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def shaped(value: Any, name: str, *shape: int) -> Tensor:
    """`value` as a tensor of exactly this shape. A copy would broadcast a wrong one silently."""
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
    return mask.reshape(count, -1)


def has_non_flags(mask: Tensor) -> Tensor:
    return (mask != mask.bool()).any()


def refuse_non_flags(found: Tensor) -> None:
    """Taken as flags, a mask of 0 and -inf would mean its opposite."""
    if found:
        raise InputError(f"{MASK} may hold only 1 for allowed and 0 for forbidden.")


class FlatMask(NamedTuple):
    """A mask that is known to be in the order of the branches."""

    flags: Any


def mask_pieces(mask: Any, layout: Layout, name: str = MASK) -> Iterator[tuple[str, Any, int]]:
    """In the order of the branches: each piece's name, the piece, and how many flags it needs."""
    parts, sizes = _discrete_parts(layout), joined(layout, "sizes")
    listed = isinstance(mask, tuple | list) and not isinstance(mask, FlatMask)
    if isinstance(mask, FlatMask):
        yield name, mask.flags, sum(sizes)
    elif isinstance(mask, Mapping):
        by_key = {str(key): piece for key, piece in mask.items()}
        if not parts or not parts.keys() <= by_key.keys() <= layout["parts"].keys():
            raise InputError(f"{name} has the keys {list(by_key)}, and should have {list(parts)}.")
        for key, part in parts.items():
            yield from mask_pieces(by_key[key], part, f"{name}[{key!r}]")
    elif listed and layout["kind"] == "tuple" and any(map(_is_nested, mask)):
        yield from mask_pieces(dict(enumerate(mask)), layout, name)
    elif keys := _sorted_keys(layout):
        raise InputError(
            f"{name} must be a dict with the keys {keys}. Gymnasium sorts a Dict's keys, so the "
            "order of a flat mask would be a guess."
        )
    elif listed and any(map(_is_nested, mask)):  # Gymnasium's form for a MultiDiscrete
        if len(branches := list(_branches(mask))) != len(sizes):
            raise InputError(f"{name} has {len(branches)} parts, for {len(sizes)} branches.")
        for i, (piece, size) in enumerate(zip(branches, sizes, strict=True)):
            yield f"{name}[{i}]", piece, size
    else:
        yield name, mask, sum(sizes)


def _discrete_parts(layout: Layout) -> dict[str, Layout]:
    return {key: part for key, part in layout.get("parts", {}).items() if joined(part, "sizes")}


def _sorted_keys(layout: Layout) -> list[str]:
    """The keys of the first Dict that has several discrete parts, if there is one."""
    parts = _discrete_parts(layout)
    if layout["kind"] == "dict" and len(parts) > 1:
        return list(parts)
    return next(filter(None, map(_sorted_keys, parts.values())), [])


def _is_nested(item: Any) -> bool:
    return isinstance(item, tuple | list | Mapping) or bool(getattr(item, "ndim", 0))


def _branches(mask: Any) -> Iterator[Any]:
    if isinstance(mask, tuple | list) and any(map(_is_nested, mask)):
        for part in mask:
            yield from _branches(part)
    else:
        yield mask
