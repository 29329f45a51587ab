"""Large matrix products on a CPU, through whichever library is faster there.

torch multiplies with Intel's MKL, which leaves an AMD processor's AVX-512 unused. oneDNN uses it.
The choice goes by the processor, never by timing, so that a run and its resume round alike.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

LEAST_WORK = 1 << 26
"""In multiplications. oneDNN writes code for each new shape, which a small product cannot repay."""
KERNELS = 128
"""How many shapes' code is kept. The default of 1,024 fills a gigabyte over a long run."""


def bound_kernel_caches() -> None:
    """oneDNN has one cache and torch another. Each reads its limit once, when it is first used."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KERNELS))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's own function of that name, for where no gradient is recorded."""
    if not gains(x, weight):
        return functional.linear(x, weight, bias)
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x.contiguous(), weight, bias, "none", [], ""
    )
    return output


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not gains(input, self.weight):
            return functional.linear(input, self.weight, self.bias)
        output: Tensor = _LinearFunction.apply(input, self.weight, self.bias)
        return output


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            linear(grad, weight.T) if wanted[0] else None,
            linear(rows.T, x.flatten(0, -2).T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


def choose_products(net: nn.Module) -> None:
    for layer in net.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


def is_plain(layer: nn.Module) -> bool:
    """Whether it is a linear layer and no more. A model's own subclass may do anything."""
    return type(layer) in (nn.Linear, Linear)


def gains(x: Tensor, weight: Tensor) -> bool:
    """Whether oneDNN would be faster for this product."""
    floats = x.ndim > 1 and x.dtype == weight.dtype == torch.float32
    return floats and x.numel() * len(weight) >= LEAST_WORK and _onednn_is_faster()


@cache
def _onednn_is_faster() -> bool:
    with suppress(OSError):
        wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
        present = hasattr(torch.ops.mkldnn, "_linear_pointwise")
        return wide and present and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False
