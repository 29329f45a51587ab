"""Linear layers for decoding on a CPU.

BLAS rearranges a weight on every call, which for a few rows costs more than the product does.
oneDNN can do that once for each version of the weights.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from etude.model.cpu.matmul import is_plain, linear
from etude.model.mlp import GatedMLP

MOST_ROWS = 320
"""Past this, a packed weight is no faster."""


class PackedLinear(nn.Linear):
    _alone: Tensor | None = None
    _joined: tuple[Tensor, Tensor | None] | None = None

    def forget(self) -> None:
        """Call it whenever the weights change."""
        self._alone = self._joined = None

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

    def beside(self, x: Tensor, *others: "PackedLinear") -> Sequence[Tensor]:
        """Its output and theirs, from one product. They must be the same each time."""
        layers = self, *others
        if (joined := self._joined) is None:
            bias = None if self.bias is None else torch.cat([layer.bias for layer in layers])
            joined = self._joined = _pack(torch.cat([layer.weight for layer in layers])), bias
        return _apply(x, *joined).split_with_sizes([layer.out_features for layer in layers], -1)

    def _packed(self) -> Tensor:
        if (packed := self._alone) is None:  # another engine's update may clear it at any time
            packed = self._alone = _pack(self.weight)
        return packed


class CpuGatedMLP(GatedMLP):
    """In decoding, the activation and the gate are applied in the matmuls' own passes."""

    matmul = staticmethod(linear)  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if isinstance(gate, PackedLinear) and isinstance(up, PackedLinear) and gate.serves(x):
            output: Tensor = self.down_proj(up.times(x, gate.swish(x)))
            return output
        return super().forward(x)


def together(x: Tensor, *layers: Any) -> Sequence[Tensor]:
    """The outputs of layers that take one input, and that all have a bias or all lack one."""
    if all(type(layer) is PackedLinear for layer in layers) and layers[0].serves(x):
        outputs: Sequence[Tensor] = layers[0].beside(x, *layers[1:])
        return outputs
    return [layer(x) for layer in layers]


Packs = dict[tuple[int, ...], PackedLinear]
"""By the addresses of their parameters, so that models over one storage pack it once."""


def pack_for_decoding(module: nn.Module, known: Packs | None = None) -> list[PackedLinear]:
    """Replace the layers that gain by it."""
    layers, known = [], {} if known is None else known
    for name, layer in list(module.named_modules()):
        plain = is_plain(layer)
        if plain and layer.weight.dtype == torch.float32 and _works():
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
