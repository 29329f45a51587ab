"""How a parameter relates to the part of it that this process holds."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Shards:
    """Here, it holds everything. Over several ranks, all must make each call together."""

    is_rank0 = True
    """Whether it is the one that writes files."""

    def whole(self, name: str, part: Tensor) -> Tensor:
        """Of a tensor that is laid out as the parameter `name` is."""
        return part

    def part(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def total(self, values: Mapping[str, Tensor]) -> float:
        """The sum of one scalar for each part of each parameter."""
        return torch.stack(list(values.values())).sum().item() if values else 0.0
