"""The gated MLP of the Llama family, keeping half as much for the backward pass."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]

Matmul = Callable[[Tensor, Tensor], Tensor]


class GatedMLP(nn.Module):
    """Computes down(silu(gate(x)) * up(x)), and recomputes the activation in the backward pass."""

    matmul = staticmethod(linear)

    def __init__(self, gate: nn.Linear, up: nn.Linear, down: nn.Linear) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate, up, down

    def forward(self, x: Tensor) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        output: Tensor
        if torch.is_grad_enabled():
            output = _GatedDown.apply(gate(x), up(x), down.weight, self.matmul)
        else:
            output = down(silu(gate(x), inplace=True).mul_(up(x)))
        return output


class _GatedDown(torch.autograd.Function):
    """The gate and the last projection, saving only their inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, matmul: Matmul) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.matmul = matmul
        return matmul(silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        gate, up, weight = ctx.saved_tensors
        activated = silu(gate)
        d_weight = None
        if ctx.needs_input_grad[2]:
            d_weight = ctx.matmul(grad.flatten(0, -2).T, (activated * up).flatten(0, -2).T)
        d_inner = ctx.matmul(grad, weight.T)
        d_up = activated.mul_(d_inner)
        return torch.ops.aten.silu_backward(d_inner.mul_(up), gate), d_up, d_weight, None


@torch.no_grad()
def fuse_mlps(net: nn.Module, kind: type[GatedMLP] = GatedMLP) -> None:
    """Replace each layer that proves, on trial input, to be down(silu(gate(x)) * up(x))."""
    generator = torch.Generator().manual_seed(0)
    for name, layer in list(net.named_modules()):
        if not type(layer).__name__.endswith("MLP"):
            continue
        if set(layer.state_dict()) != {f"{part}.weight" for part in PROJECTIONS}:
            continue
        gate, up, down = (getattr(layer, part) for part in PROJECTIONS)
        takes_one_input = len(inspect.signature(layer.forward).parameters) == 1
        if takes_one_input and all(type(part) is nn.Linear for part in (gate, up, down)):
            fused = kind(gate, up, down)
            x = torch.randn(1, 3, gate.in_features, generator=generator)
            x *= torch.tensor([[1e-2], [1.0], [1e3]])  # the last would meet any clamp
            if torch.equal(fused(x.to(gate.weight)), layer(x.to(gate.weight))):
                net.set_submodule(name, fused)
