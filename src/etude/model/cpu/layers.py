"""The CPU's replacements for transformers' linear, MLP, norm and attention layers.

They take fewer passes over memory and keep less for the backward pass. A fused layer replaces the
model's only after giving the same output on trial input.

Shapes: N tokens, H heads, D values a head.
"""

import inspect
import os
from collections.abc import Sequence
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from etude.model.attention.interface import Attention, Options
from etude.model.mlp import GatedMLP
from etude.optim.devices import onednn_is_faster, total_memory
from etude.optim.torch_private import onednn_linear, onednn_linear_mul, onednn_pack

ONEDNN_MIN_WORK = 1 << 26
"""In multiplications. oneDNN writes code for each new shape, which a small product cannot repay."""
CACHED_KERNELS = 128
"""How many shapes' code oneDNN keeps. The default of 1,024 fills a gigabyte over a long run."""
MAX_PACKED_ROWS = 320
"""Past this many rows of input, a packed weight is no faster."""
MAX_PACKED_SHARE = 1 / 6
"""Of the machine's memory. Packed weights are a second copy, and training may need four."""
ROTARY_LAYERS = {f"{name}Attention" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")}
"""Matched by name, since other families do things that only show far into a sequence."""

# Large matmuls.


def limit_kernel_caches() -> None:
    """oneDNN has one cache and torch another. Each reads its limit once, when it is first used."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(CACHED_KERNELS))


def prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether oneDNN would be faster than torch's default for this product."""
    floats = x.ndim > 1 and x.dtype == weight.dtype == torch.float32
    return floats and x.numel() * len(weight) >= ONEDNN_MIN_WORK and onednn_is_faster(x.device)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear` through the faster library, for where no gradient is recorded."""
    if prefers_onednn(x, weight):
        return onednn_linear(x, weight, bias)
    return functional.linear(x, weight, bias)


class CpuLinear(nn.Linear):
    """A linear layer whose large products go through the faster library, forward and backward."""

    @classmethod
    def sharing(cls, layer: Any) -> Self:
        """A layer of this class over another's parameters."""
        new = cls(layer.in_features, layer.out_features, device="meta")
        new.weight, new.bias = layer.weight, layer.bias
        return new

    def forward(self, input: Tensor) -> Tensor:
        if not prefers_onednn(input, self.weight):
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
        x, weight = ctx.saved_tensors
        needed = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            linear(grad, weight.T) if needed[0] else None,
            linear(rows.T, x.flatten(0, -2).T) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


def replace_linears(net: nn.Module) -> None:
    for name, layer in list(net.named_modules(remove_duplicate=False)):
        if type(layer) is nn.Linear:  # a model's own subclass may do anything
            net.set_submodule(name, CpuLinear.sharing(layer))


# Small matmuls, for decoding.


class PackedLinear(CpuLinear):
    """A linear layer for decoding, whose weight oneDNN packs once for each version of the weights.

    BLAS rearranges a weight on every call, which for a few rows costs more than the product does.
    """

    _packed: Tensor | None = None
    _packed_with_others: tuple[Tensor, Tensor | None] | None = None

    def invalidate(self) -> None:
        """Drop the packed copies. Call this whenever the weights change."""
        self._packed = self._packed_with_others = None

    def suits(self, x: Tensor) -> bool:
        """Whether `x` has few enough rows to gain from a packed weight."""
        return 0 < x.numel() <= MAX_PACKED_ROWS * self.in_features

    def packed_weight(self) -> Tensor:
        packed = self._packed  # another engine's update may clear it at any time
        if packed is None:
            packed = self._packed = onednn_pack(self.weight)
        return packed

    def forward(self, input: Tensor) -> Tensor:
        if not self.suits(input):
            return linear(input, self.weight, self.bias)
        return onednn_linear(input, self.packed_weight(), self.bias)

    def forward_with(self, x: Tensor, *others: "PackedLinear") -> Sequence[Tensor]:
        """This layer's output and the others', from one matmul. They must be the same each time."""
        layers = self, *others
        packed = self._packed_with_others
        if packed is None:
            bias = None if self.bias is None else torch.cat([layer.bias for layer in layers])
            weight = onednn_pack(torch.cat([layer.weight for layer in layers]))
            packed = self._packed_with_others = weight, bias
        sizes = [layer.out_features for layer in layers]
        return onednn_linear(x, *packed).split_with_sizes(sizes, -1)


def has_room_to_pack(weight_bytes: float) -> bool:
    return weight_bytes <= MAX_PACKED_SHARE * total_memory(torch.device("cpu"))


def pack_for_decoding(
    module: nn.Module, packed_layers: dict[tuple[int, ...], PackedLinear]
) -> list[PackedLinear]:
    """Replace the linear layers that gain from packing, and return the new ones.

    `packed_layers` holds them by their parameters' addresses, so that models over one storage
    pack it once.
    """
    if not has_room_to_pack(sum(p.nbytes for p in module.parameters())):
        return []
    replaced = []
    for name, layer in list(module.named_modules()):
        is_linear = type(layer) in (nn.Linear, CpuLinear)
        if is_linear and packing_works(layer.weight.dtype):
            addresses = tuple(p.data_ptr() for p in layer.parameters())
            packed = packed_layers.setdefault(addresses, PackedLinear.sharing(layer))
            module.set_submodule(name, packed)
            replaced.append(packed)
    return replaced


@cache
def packing_works(dtype: torch.dtype) -> bool:
    """Whether torch has oneDNN's operators for this dtype here, and they give the right numbers."""
    x, weight = torch.randn(2, 3, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    output = linear(x, weight)
    expected = functional.silu(output) * output
    try:
        packed = onednn_pack(weight)
        gated = onednn_linear_mul(x, packed, None, onednn_linear(x, packed, None, "swish"))
        return bool((gated - expected).norm() <= 16 * torch.finfo(dtype).eps * expected.norm())
    except (AttributeError, RuntimeError):
        return False


class CpuGatedMLP(GatedMLP):
    """A gated MLP that, in decoding, applies the activation and the gate inside the matmuls."""

    matmul = staticmethod(linear)  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if isinstance(gate, PackedLinear) and isinstance(up, PackedLinear) and gate.suits(x):
            activated = onednn_linear(x, gate.packed_weight(), gate.bias, "swish")
            gated = onednn_linear_mul(x, up.packed_weight(), up.bias, activated)
            output: Tensor = self.down_proj(gated)
            return output
        return super().forward(x)


# RMS normalisation.


class FusedRMSNorm(nn.Module):
    """RMS normalisation that keeps half as much for the backward pass."""

    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight = weight
        # A tensor, since an operation would first have to make one of a number.
        self._eps = torch.tensor(eps, dtype=weight.dtype)
        self._inverse_width = 1 / len(weight)

    def forward(self, x: Tensor) -> Tensor:
        needs_grad = torch.is_grad_enabled()
        length = torch.linalg.vector_norm(x.detach() if needs_grad else x, dim=-1, keepdim=True)
        scale = torch.addcmul(self._eps, length, length, value=self._inverse_width).rsqrt_()
        if not needs_grad:
            return x.mul(scale).mul_(self.weight)
        output: Tensor = _RMSNormFunction.apply(x, self.weight, scale)
        return output


class _RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, scale)
        return x.mul(scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        product = (grad * x).reshape(-1, len(weight))
        d_weight = scale.flatten() @ product
        along_x = (product @ weight).view(scale.shape) * scale.square() / len(weight)
        return (grad * weight).addcmul_(x, along_x, value=-1).mul_(scale), d_weight, None


@torch.no_grad()
def fuse_norms(net: nn.Module) -> None:
    """Replace each layer that proves, on trial input, to be the textbook RMS norm."""
    generator = torch.Generator().manual_seed(0)
    for name, layer in list(net.named_modules()):
        if not type(layer).__name__.endswith("RMSNorm") or list(layer.state_dict()) != ["weight"]:
            continue
        eps = getattr(layer, "variance_epsilon", None)
        if eps is None or layer.weight.ndim != 1 or layer.weight.dtype != torch.float32:
            continue
        fused = FusedRMSNorm(layer.weight, eps)
        x = torch.randn(3, len(layer.weight), generator=generator)
        x *= torch.tensor([[1e-3], [1.0], [1e3]])
        takes_one_input = len(inspect.signature(layer.forward).parameters) == 1
        if takes_one_input and torch.allclose(fused(x), layer(x), rtol=1e-5, atol=1e-7):
            net.set_submodule(name, fused)


# The Llama family's attention layer.


class RotaryAttention(nn.Module):
    """An attention layer with rotary embeddings, in fewer operations and without copies."""

    q_proj: Any
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module

    def __init__(self, layer: nn.Module, head_dim: int, options: Options) -> None:
        super().__init__()
        for name, child in layer.named_children():
            self.add_module(name, child)
        self._head_dim = head_dim
        self._options = options
        self._has_qk_norm = hasattr(layer, "q_norm")

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        tree_attention: Attention,
        **_: Any,
    ) -> tuple[Tensor, None]:
        x = hidden_states.squeeze(0)
        query, key, value = (y.view(x.shape[0], -1, self._head_dim) for y in self._project(x))
        if self._has_qk_norm:
            query, key = self.q_norm(query), self.k_norm(key)
        cos, sin = position_embeddings
        angles = cos.transpose(0, 1), sin[..., : self._head_dim // 2].transpose(0, 1)
        rotate = _RotateFunction.apply if torch.is_grad_enabled() else _rotate
        output = tree_attention(rotate(query, *angles), rotate(key, *angles), value, self._options)
        return self.o_proj(output.flatten(1)).unsqueeze(0), None

    def _project(self, x: Tensor) -> Sequence[Tensor]:
        """The queries, keys and values. Their layers all have a bias, or all lack one."""
        layers = self.q_proj, self.k_proj, self.v_proj
        if all(type(layer) is PackedLinear for layer in layers) and layers[0].suits(x):
            outputs: Sequence[Tensor] = layers[0].forward_with(x, *layers[1:])
            return outputs
        return [layer(x) for layer in layers]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    """Apply rotary embeddings. `x` is [N, H, D], `cos` [N, 1, D] and `sin` [N, 1, D / 2]."""
    rotated = x * cos
    left, right = x.chunk(2, -1)
    new_left, new_right = rotated.chunk(2, -1)
    new_left.addcmul_(right, sin, value=-direction)
    new_right.addcmul_(left, sin, value=direction)
    return rotated


class _RotateFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, direction=-1), None, None


@torch.no_grad()
def fuse_attention(net: nn.Module) -> None:
    """In a model on tree attention, replace each layer that proves the same on trial input."""
    generator = torch.Generator().manual_seed(0)
    seen_options: list[Options] = []

    def mix(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        seen_options.append(options)
        return query + (key + value).repeat_interleave(query.shape[1] // key.shape[1], 1)

    layer: Any
    for name, layer in list(net.named_modules()):
        if type(layer).__name__ not in ROTARY_LAYERS or layer.q_proj.weight.dtype != torch.float32:
            continue
        x = torch.randn(1, 3, layer.config.hidden_size, generator=generator)
        angles = torch.randn(1, 3, layer.head_dim // 2, generator=generator).repeat(1, 1, 2)
        trial = {"position_embeddings": (angles.cos(), angles.sin()), "tree_attention": mix}
        expected = layer(x, attention_mask=None, **trial)[0]
        fused = RotaryAttention(layer, layer.head_dim, seen_options[-1])
        if (fused(x, **trial)[0] - expected).norm() <= 1e-5 * expected.norm():
            net.set_submodule(name, fused)
