"""An action space as plain data, and the way back from flat numbers to its members."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from etude.core.errors import InputError

Layout = dict[str, Any]
"""`kind`, then `parts` for a dict or a tuple, or `shape` and a leaf's own flat lists."""
FLOAT32_MAX = float(np.finfo(np.float32).max)
UNBOUNDED = 1e30


def layout_of(space: Any, where: str = "The action space") -> Layout:
    """A Gymnasium space as plain data. `where` names it in an error."""
    if isinstance(space, spaces.Dict) and len(space):
        parts = {str(key): layout_of(part, f"{where}[{key!r}]") for key, part in space.items()}
        return {"kind": "dict", "parts": parts}
    if isinstance(space, spaces.Tuple) and len(space):
        parts = {str(i): layout_of(part, f"{where}[{i}]") for i, part in enumerate(space)}
        return {"kind": "tuple", "parts": parts}
    shape = list(getattr(space, "shape", None) or ())
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating) and all(shape):
        low, high = (
            np.clip(end.astype(float), -FLOAT32_MAX, FLOAT32_MAX) for end in (space.low, space.high)
        )
        return {"kind": "box", "shape": shape, "low": _flat(low), "high": _flat(high)}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and all(shape):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return {
            "kind": "choice",
            "shape": shape,
            "sizes": _flat(sizes),
            "start": _flat(space.start),
        }
    if isinstance(space, spaces.MultiBinary):
        count = math.prod(shape)
        return {"kind": "choice", "shape": shape, "sizes": [2] * count, "start": [0] * count}
    raise InputError(
        f"{where} is {space!r:.200}, which is not supported. Use a Box of floats, Discrete, "
        "MultiDiscrete, MultiBinary, or a Dict or Tuple of those, none of them empty."
    )


def leaves(layout: Layout, name: str = "action") -> Iterator[tuple[str, Layout]]:
    """The layout's innermost spaces in order, each with its dotted name."""
    if "parts" not in layout:
        yield name, layout
    for key, part in layout.get("parts", {}).items():
        yield from leaves(part, f"{name}.{key}")


def joined(layout: Layout, key: str) -> list[Any]:
    """One of the leaves' flat lists, such as `sizes` or `low`, joined over all leaves."""
    return [item for _, leaf in leaves(layout) for item in leaf.get(key, ())]


class ActionDecoder(nn.Module):
    """Turns the policy's flat numbers and choices into members of the action space.

    From -1 to 1, a number spans its bounds. Choices count from their space's start.
    """

    low: Tensor
    high: Tensor
    start: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        for key, dtype in (("low", torch.float32), ("high", torch.float32), ("start", torch.long)):
            values = torch.tensor(joined(layout, key), dtype=dtype)
            self.register_buffer(key, values, persistent=False)
        bounded = self.high - self.low < UNBOUNDED
        radius = torch.where(bounded, (self.high - self.low) / 2, 1)
        centre = torch.where(bounded, self.low + radius, self.low.clamp(min=0).minimum(self.high))
        self.register_buffer("radius", radius, persistent=False)
        self.register_buffer("centre", centre, persistent=False)
        used = {"box": 0, "choice": 0}
        self._leaves = []
        for _, leaf in leaves(layout):
            first = used[leaf["kind"]]
            used[leaf["kind"]] += math.prod(leaf["shape"])
            self._leaves.append((leaf["kind"], slice(first, used[leaf["kind"]]), leaf["shape"]))

    def flat(self, numbers: Tensor | None, choices: Tensor | None) -> list[Tensor]:
        """One tensor for each leaf of the space. None of them shares memory with an argument."""
        pools = {}
        if numbers is not None:
            pools["box"] = torch.addcmul(self.centre, numbers, self.radius).clamp(
                self.low, self.high
            )
        if choices is not None:
            pools["choice"] = choices + self.start
        if len(self._leaves) == 1:
            kind, _, shape = self._leaves[0]
            return [pools[kind] if len(shape) == 1 else pools[kind].view(-1, *shape)]
        return [pools[kind][:, span].reshape(-1, *shape) for kind, span, shape in self._leaves]

    def decode(self, numbers: Tensor | None, choices: Tensor | None, device: torch.device) -> Any:
        """Actions nested as the space is, for an environment that lives on `device`."""
        tensors = self.flat(numbers, choices)
        return _nested(self.layout, (t if t.device == device else t.to(device) for t in tensors))


def _nested(layout: Layout, tensors: Iterator[Tensor]) -> Any:
    if "parts" not in layout:
        return next(tensors)
    parts = {key: _nested(part, tensors) for key, part in layout["parts"].items()}
    return parts if layout["kind"] == "dict" else tuple(parts.values())


def _flat(values: Any) -> list[Any]:
    return list(np.ravel(values).tolist())
