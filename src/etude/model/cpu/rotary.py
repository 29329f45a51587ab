"""The Llama family's attention layer for a CPU, in fewer operations and without copies.

Shapes: N tokens, H heads, D values a head.
"""

from typing import Any

import torch
from torch import Tensor, nn

from etude.model.attention.interface import Attention, Options
from etude.model.cpu.linear import together

FAMILIES = {f"{name}Attention" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")}
"""By name, since other families do things that only show far into a sequence."""


class RotaryAttention(nn.Module):
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module
    q_norm: nn.Module
    k_norm: nn.Module

    def __init__(self, layer: nn.Module, head_dim: int, options: Options) -> None:
        super().__init__()
        for name, part in layer.named_children():
            self.add_module(name, part)
        self._head_dim, self._options, self._norms = head_dim, options, hasattr(layer, "q_norm")

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        tree_attention: Attention,
        **_: Any,
    ) -> tuple[Tensor, None]:
        x = hidden_states.squeeze(0)
        query, key, value = (
            y.view(x.shape[0], -1, self._head_dim)
            for y in together(x, self.q_proj, self.k_proj, self.v_proj)
        )
        if self._norms:
            query, key = self.q_norm(query), self.k_norm(key)
        cos, sin = position_embeddings
        angles = cos.transpose(0, 1), sin[..., : self._head_dim // 2].transpose(0, 1)
        turn = _Rotate.apply if torch.is_grad_enabled() else _turn
        output = tree_attention(turn(query, *angles), turn(key, *angles), value, self._options)
        return self.o_proj(output.flatten(1)).unsqueeze(0), None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, way: int = 1) -> Tensor:
    """`x` is [N, H, D], `cos` [N, 1, D] and `sin` [N, 1, D / 2]."""
    turned = x * cos
    (left, right), (new_left, new_right) = x.chunk(2, -1), turned.chunk(2, -1)
    new_left.addcmul_(right, sin, value=-way)
    new_right.addcmul_(left, sin, value=way)
    return turned


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, way=-1), None, None


@torch.no_grad()
def fuse_attention(net: nn.Module) -> None:
    """In a model on tree attention, replace each layer that proves the same on trial input."""
    generator = torch.Generator().manual_seed(0)
    asked: list[Options] = []

    def mix(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        asked.append(options)
        return query + (key + value).repeat_interleave(query.shape[1] // key.shape[1], 1)

    layer: Any
    for name, layer in list(net.named_modules()):
        if type(layer).__name__ not in FAMILIES:
            continue
        if layer.q_proj.weight.dtype == torch.float32:
            x = torch.randn(1, 3, layer.config.hidden_size, generator=generator)
            angles = torch.randn(1, 3, layer.head_dim // 2, generator=generator).repeat(1, 1, 2)
            trial = {"position_embeddings": (angles.cos(), angles.sin()), "tree_attention": mix}
            expected = layer(x, attention_mask=None, **trial)[0]
            fused = RotaryAttention(layer, layer.head_dim, asked[-1])
            if (fused(x, **trial)[0] - expected).norm() <= 1e-5 * expected.norm():
                net.set_submodule(name, fused)
