"""The ranks of a sharded learner, and moving between a parameter and each rank's part of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from etude.optim.shards import Shards


@dataclass(frozen=True)
class ParallelDims:
    """Neighbouring ranks split tensors, then tokens, then episodes. Replicas are furthest apart."""

    ranks: int = 1
    tensor: int = 1
    context: int = 1
    replicas: int = 1

    @property
    def dp_size(self) -> int:
        """How many shares a batch is dealt into."""
        return self.ranks // (self.tensor * self.context)

    def way_of(self, rank: int) -> int:
        return rank // (self.tensor * self.context)


class Mesh:
    """The default process group must be there. `seconds` is how long a rank waits for another."""

    def __init__(self, layout: ParallelDims, device: torch.device, seconds: float = 3600.0) -> None:
        self.layout, self.device = layout, device
        shape = layout.replicas, layout.ranks // (layout.replicas * layout.tensor), layout.tensor
        weights = init_device_mesh(
            device.type, shape, mesh_dim_names=("replica", "shard", "tensor")
        )
        # Ranks that split tokens each find a part of the gradient, as those that split episodes do.
        self.fsdp = weights["replica", "shard"] if layout.replicas > 1 else weights["shard"]
        self.shard, self.tensor = weights["shard"].get_group(), weights["tensor"].get_group()
        shape = layout.dp_size, layout.context, layout.tensor
        data = init_device_mesh(device.type, shape, mesh_dim_names=("way", "context", "tensor"))
        self.context = data["context"].get_group()
        # A mesh's groups have torch's default timeout, and not that of the default group.
        for group in (*weights.get_all_groups(), *data.get_all_groups()):
            group.set_timeout(timedelta(seconds=seconds))

    def agree(self, value: int, op: Any) -> int:
        tensor = torch.tensor(value, device=self.device)
        dist.all_reduce(tensor, op)
        return int(tensor)


@dataclass
class MeshShards(Shards):
    mesh: Mesh
    rows: Mapping[str, int]
    """Each sharded parameter's first dimension, before FSDP cut it."""
    split: Mapping[str, int] = field(default_factory=dict)
    """The dimension along which tensor parallelism cut it before that, if it did."""

    def __post_init__(self) -> None:
        self.is_rank0 = dist.get_rank() == 0

    def whole(self, name: str, part: Tensor) -> Tensor:
        if name not in self.rows:
            return part
        padded = part.new_zeros(self._chunk(name), *part.shape[1:], device=self.mesh.device)
        padded[: len(part)] = part.detach()
        whole = _gathered(padded, 0, self.mesh.shard)[: self.rows[name]]
        return _gathered(whole, self.split[name], self.mesh.tensor) if name in self.split else whole

    def part(self, name: str, whole: Tensor) -> Tensor:
        tensor, size = self.mesh.tensor, self._chunk(name)
        if name in self.split:
            whole = whole.chunk(tensor.size(), self.split[name])[tensor.rank()]
        return whole[self.mesh.shard.rank() * size :][:size]

    def total(self, values: Mapping[str, Tensor]) -> float:
        counted = [
            v for name, v in values.items() if name in self.split or not self.mesh.tensor.rank()
        ]
        total = torch.stack([torch.zeros((), device=self.mesh.device), *counted]).sum()
        for group in (self.mesh.shard, self.mesh.tensor):
            dist.all_reduce(total, group=group)
        return total.item()

    def _chunk(self, name: str) -> int:
        return -(-self.rows[name] // int(self.mesh.shard.size()))


class SumForward(torch.autograd.Function):
    """For what each rank has a term of, and then uses alike."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class SumBackward(torch.autograd.Function):
    """For what each rank has alike, and then uses for a term of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total: Tensor = SumForward.apply(grad, ctx.group)
        return total, None


def _gathered(part: Tensor, dim: int, group: Any) -> Tensor:
    if group.size() == 1:
        return part
    parts = [
        torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(group.size())
    ]
    dist.all_gather(parts, part.contiguous(), group=group)
    return torch.cat(parts, dim)
