"""RMS normalisation for a CPU, in fewer passes over memory and keeping half as much."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


class FusedRMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight = weight
        # A tensor, since an operation would first have to make one of a number.
        self._eps = torch.tensor(eps, dtype=weight.dtype)
        self._share = 1 / len(weight)

    def forward(self, x: Tensor) -> Tensor:
        learns = torch.is_grad_enabled()
        length = torch.linalg.vector_norm(x.detach() if learns else x, dim=-1, keepdim=True)
        scale = torch.addcmul(self._eps, length, length, value=self._share).rsqrt_()
        if not learns:
            return x.mul(scale).mul_(self.weight)
        output: Tensor = _Norm.apply(x, self.weight, scale)
        return output


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, scale)
        return x.mul(scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        product = (grad * x).reshape(-1, len(weight))
        d_weight = scale.flatten() @ product
        along = (product @ weight).view(scale.shape) * scale.square() / len(weight)
        return (grad * weight).addcmul_(x, along, value=-1).mul_(scale), d_weight, None


@torch.no_grad()
def fuse_norms(net: nn.Module) -> None:
    """Replace each layer that proves, on trial input, to be the textbook RMS norm."""
    generator = torch.Generator().manual_seed(0)
    for name, layer in list(net.named_modules()):
        eps = getattr(layer, "variance_epsilon", None)
        plain = type(layer).__name__.endswith("RMSNorm") and list(layer.state_dict()) == ["weight"]
        if not plain or eps is None or layer.weight.ndim != 1:
            continue
        if layer.weight.dtype == torch.float32:
            fused = FusedRMSNorm(layer.weight, eps)
            x = torch.randn(3, len(layer.weight), generator=generator)
            x *= torch.tensor([[1e-3], [1.0], [1e3]])
            takes_one = len(inspect.signature(layer.forward).parameters) == 1
            if takes_one and torch.allclose(fused(x), layer(x), rtol=1e-5, atol=1e-7):
                net.set_submodule(name, fused)
