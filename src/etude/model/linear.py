"""Linear layers for decoding on a CPU.

BLAS rearranges a weight on every call, which for a few rows costs more than the product does.
oneDNN can do that once for each version of the weights.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from etude.model.products import is_plain, linear

MOST_ROWS = 320
"""Past this, a packed weight is no faster."""


class PackedLinear(nn.Linear):
    packed: Tensor | None = None

    def serves(self, x: Tensor) -> bool:
        return 0 < x.numel() <= MOST_ROWS * self.in_features

    def forward(self, input: Tensor) -> Tensor:
        if not self.serves(input):
            return linear(input, self.weight, self.bias)
        return _apply(input, self._packed(), self.bias)

    def swish(self, x: Tensor) -> Tensor:
        """SiLU of the output, in the same pass."""
        return _apply(x, self._packed(), self.bias, "swish")

    def times(self, x: Tensor, factor: Tensor) -> Tensor:
        """The output times `factor`, in the same pass."""
        return _apply_times(x, self._packed(), self.bias, factor)

    def _packed(self) -> Tensor:
        if (packed := self.packed) is None:  # another engine's update may clear it at any time
            packed = self.packed = _pack(self.weight)
        return packed


Packs = dict[tuple[int, ...], PackedLinear]
"""By the addresses of their parameters, so that models over one storage pack it once."""


def pack_for_decoding(module: nn.Module, known: Packs | None = None) -> list[PackedLinear]:
    """Replace the layers that gain by it. Clear their `packed` whenever the weights change."""
    layers, known = [], {} if known is None else known
    for name, layer in list(module.named_modules()):
        plain = is_plain(layer)
        if plain and layer.weight.is_cpu and layer.weight.dtype == torch.float32 and _works():
            packed = PackedLinear(layer.in_features, layer.out_features, device="meta")
            packed.weight, packed.bias = layer.weight, layer.bias
            packed = known.setdefault(tuple(p.data_ptr() for p in layer.parameters()), packed)
            module.set_submodule(name, packed)
            layers.append(packed)
    return layers


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return packed


def _apply(x: Tensor, packed: Tensor, bias: Tensor | None, then: str = "none") -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x.contiguous(), packed, bias, then, [], ""
    )
    return output


def _apply_times(x: Tensor, packed: Tensor, bias: Tensor | None, factor: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.binary(
        x.contiguous(), factor, packed, bias, "mul"
    )
    return output


@cache
def _works() -> bool:
    """torch's compiler uses these operators, but no build promises them."""
    x, weight = torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(0))
    plain = linear(x, weight)
    try:
        packed = _pack(weight)
        gated = _apply_times(x, packed, None, _apply(x, packed, None, "swish"))
        return torch.allclose(gated, silu(plain) * plain, atol=1e-4)
    except (AttributeError, RuntimeError):
        return False
