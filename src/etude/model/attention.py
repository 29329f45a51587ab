"""Tree attention, registered with transformers as an attention implementation.

Shapes: N tokens, H query heads, J key heads, D values a head; a block has Q queries and K keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from etude.core.tree import TokenTree
from etude.model.blocks import ACCELERATOR, CPU_TRAIN, Block, plan_blocks

IMPLEMENTATION = "etude_tree"
FOLDED_ROWS = 32
"""Up to this many queries, the heads that share a key head attend as one taller matrix."""


class Unshareable(Exception):
    """The model does something that tree attention would not reproduce."""


@dataclass(frozen=True)
class Options:
    """What a layer asks of attention."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None


Attention = Callable[[Tensor, Tensor, Tensor, Options], Tensor]
"""From a layer's queries [N, H, D], keys and values [N, J, D] to its output [N, H, D]."""


def _entry(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_attention: Attention | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache_position: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if tree_attention is None:
        raise Unshareable("its layers do not pass arguments on to attention")
    for name, given in {"mask": attention_mask, **others}.items():
        if isinstance(given, Tensor):
            raise Unshareable(f"its attention takes a {name} of its own")
    options = Options(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return tree_attention(query, key, value, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _entry)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, blocks: Sequence[Block], options: Options
) -> Tensor:
    """Attention without gradients, block by block, over stores of keys and values."""
    outputs = []
    for block in blocks:
        rows = query[block.rows]
        fold = query.shape[1] // keys.shape[1] if len(rows) <= FOLDED_ROWS else 1
        index, mask = block.view(options.window, fold, query.dtype)
        key, value = keys.index_select(0, index), values.index_select(0, index)
        outputs.append(_attend_block(rows, key, value, mask, options))
    return torch.cat(outputs)


def _attend_block(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options
) -> Tensor:
    rows, heads, _ = query.shape
    query, key, value = (x.transpose(0, 1).unsqueeze(0) for x in (query, key, value))
    if len(mask) > rows:
        query = query.reshape(1, key.shape[1], len(mask), -1)
    fused = options.softcap is None and options.sinks is None
    group = query.shape[1] // key.shape[1]
    if group > 1 and not (fused and query.is_cpu):  # CUDA's masked kernel needs equal head counts
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if fused:
        grouped = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, mask, scale=options.scale, enable_gqa=grouped
        )
    else:
        scores = (query @ key.mT).float() * options.scale
        if options.softcap is not None:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        scores = scores + mask
        total = scores.logsumexp(-1, keepdim=True)
        if options.sinks is not None:
            sinks = options.sinks.float().repeat_interleave(rows).view(total.shape)
            total = torch.logaddexp(total, sinks)
        output = (scores - total).exp().to(value.dtype) @ value
    return output.reshape(heads, rows, -1).transpose(0, 1)


class _Recomputed(torch.autograd.Function):
    """Keeps only the layer's inputs, and gathers each block's keys again on the way back."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        blocks: Sequence[Block],
        options: Options,
    ) -> Tensor:
        ctx.save_for_backward(query, keys, values, sinks)
        ctx.blocks, ctx.options = blocks, options
        return attend(query, keys, values, blocks, options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, sinks = ctx.saved_tensors
        d_query = torch.empty_like(query)
        d_keys = keys.new_zeros(keys.shape, dtype=torch.float32)
        d_values = values.new_zeros(values.shape, dtype=torch.float32)
        d_sinks = None if sinks is None else torch.zeros_like(sinks)
        for block in ctx.blocks:
            index, mask = block.view(ctx.options.window, 1, query.dtype)
            inputs = [query[block.rows], keys.index_select(0, index), values.index_select(0, index)]
            if sinks is not None:
                inputs.append(sinks)
            leaves = [x.detach().requires_grad_() for x in inputs]
            options = ctx.options if sinks is None else replace(ctx.options, sinks=leaves[3])
            with torch.enable_grad():  # type: ignore[no-untyped-call]
                output = _attend_block(leaves[0], leaves[1], leaves[2], mask, options)
            grads = torch.autograd.grad(output, leaves, grad[block.rows])
            d_query[block.rows] = grads[0]
            d_keys.index_add_(0, index, grads[1].float())
            d_values.index_add_(0, index, grads[2].float())
            if d_sinks is not None:
                d_sinks += grads[3]
        return d_query, d_keys.to(keys.dtype), d_values.to(values.dtype), d_sinks, None, None


class TreeAttention:
    """Differentiable attention in which every node of a tree sees itself and its ancestors."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        nodes = np.arange(len(tree))
        costs = CPU_TRAIN if device.type == "cpu" else ACCELERATOR
        self._blocks = plan_blocks(tree, nodes, nodes, costs, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        output: Tensor = _Recomputed.apply(  # type: ignore[no-untyped-call]
            query, key.contiguous(), value.contiguous(), options.sinks, self._blocks, options
        )
        return output
