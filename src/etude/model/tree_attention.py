"""Tree attention with gradients, in memory that grows with the tree and not with its depth."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import gcd
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.tree import TokenTree
from etude.model.attention import Options, attend, attend_block, heads_first
from etude.model.blocks import ACCELERATOR, CPU_TRAIN, Block, plan_blocks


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


class _CpuFlash(torch.autograd.Function):
    """The same, through the CPU's fused kernel. Its log-sums spare the way back a forward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        blocks: Sequence[Block],
        options: Options,
    ) -> Tensor:
        output, sums = query.new_empty(query.shape), []
        for block in blocks:
            index, mask = block.view(options.window, 1, query.dtype)
            inputs = query[block.rows], keys.index_select(0, index), values.index_select(0, index)
            part, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *map(heads_first, inputs), attn_mask=mask, scale=options.scale
            )
            output[block.rows] = part[0].transpose(0, 1)
            sums.append(log_sums)
        ctx.save_for_backward(query, keys, values, output, *sums)
        ctx.blocks, ctx.options = blocks, options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, keys, values, output, *sums = ctx.saved_tensors
        d_query, d_keys, d_values = (
            torch.empty_like(query),
            torch.zeros_like(keys),
            torch.zeros_like(values),
        )
        # The kernel gives a thread whole key heads. Queries are cut so that every thread has some.
        threads = torch.get_num_threads()
        shares = threads // gcd(threads, keys.shape[1])
        for block, log_sums in zip(ctx.blocks, sums, strict=True):
            index, mask = block.view(ctx.options.window, 1, query.dtype)
            parts = gcd(len(mask), shares)
            d_rows, rows, outputs, log_sums = (
                x.unflatten(0, (parts, -1)).transpose(1, 2)
                for x in (grad[block.rows], query[block.rows], output[block.rows], log_sums[0].T)
            )
            key, value = (
                heads_first(x.index_select(0, index)).expand(parts, -1, -1, -1)
                for x in (keys, values)
            )
            grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                d_rows,
                rows,
                key,
                value,
                outputs,
                log_sums,
                dropout_p=0.0,
                is_causal=False,
                attn_mask=mask.unflatten(0, (parts, 1, -1)),
                scale=ctx.options.scale,
            )
            d_rows, d_key, d_value = (g.transpose(1, 2) for g in grads)
            d_query[block.rows] = d_rows.flatten(0, 1)
            d_keys.index_add_(0, index, reduce(Tensor.add_, d_key))
            d_values.index_add_(0, index, reduce(Tensor.add_, d_value))
        return d_query, d_keys, d_values, None, None


class TreeAttention:
    """Differentiable attention in which every node of a tree sees itself and its ancestors."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        nodes = np.arange(len(tree))
        costs = CPU_TRAIN if device.type == "cpu" else ACCELERATOR
        self._blocks = plan_blocks(tree, nodes, nodes, costs, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        output: Tensor
        if options.fused and key.is_cpu and key.dtype == torch.float32 and key.shape == value.shape:
            output = _CpuFlash.apply(*inputs, self._blocks, options)
        else:
            output = _Recomputed.apply(*inputs, options.sinks, self._blocks, options)
        return output
