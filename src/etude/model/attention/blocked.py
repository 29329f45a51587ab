"""Attention over a tree, block by block, in plain torch. It runs on any device.

Memory grows with the tree and not with its depth. A block has Q queries and K keys.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from etude.core.tree import TokenTree
from etude.model.attention.blocks import ACCELERATOR, Block, plan_blocks
from etude.model.attention.interface import Options

KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a plan for each new shape: nearly every block has one."""
FOLDED_ROWS = 32
"""Up to this many queries, the heads that share a key head attend as one taller matrix."""


Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
"""From queries [1, H, Q, D], keys and values [1, J, K, D], a mask and a scale to the output."""


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    key, value = _ungrouped(query, key, value)  # CUDA's masked kernel needs equal head counts
    with sdpa_kernel(KERNELS):
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    if group == 1:
        return key, value
    return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Sequence[Block],
    options: Options,
    kernel: Kernel = masked_attention,
) -> Tensor:
    """Attention without gradients, block by block, over stores of keys and values."""
    outputs = []
    for block in blocks:
        rows = query[block.rows]
        fold = query.shape[1] // keys.shape[1] if len(rows) <= FOLDED_ROWS else 1
        index, mask = block.view(options.window, fold, query.dtype)
        key, value = keys.index_select(0, index), values.index_select(0, index)
        outputs.append(attend_block(rows, key, value, mask, options, kernel))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def attend_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    options: Options,
    kernel: Kernel = masked_attention,
) -> Tensor:
    rows, heads, _ = query.shape
    query, key, value = map(heads_first, (query, key, value))
    if len(mask) > rows:
        query = query.reshape(1, key.shape[1], len(mask), -1)
    if options.fused:
        output = kernel(query, key, value, mask, options.scale)
    else:
        key, value = _ungrouped(query, key, value)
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
            with torch.enable_grad():
                output = attend_block(leaves[0], leaves[1], leaves[2], mask, options)
            grads = torch.autograd.grad(output, leaves, grad[block.rows])
            d_query[block.rows] = grads[0]
            d_keys.index_add_(0, index, grads[1].float())
            d_values.index_add_(0, index, grads[2].float())
            if d_sinks is not None:
                d_sinks += grads[3]
        return d_query, d_keys.to(keys.dtype), d_values.to(values.dtype), d_sinks, None, None


class BlockedAttention:
    """Differentiable attention in which every node of a tree sees itself and its ancestors."""

    costs = ACCELERATOR

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        nodes = np.arange(len(tree))
        self.blocks = plan_blocks(tree, nodes, nodes, self.costs, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        output: Tensor = _Recomputed.apply(*inputs, options.sinks, self.blocks, options)
        return output
