"""Blocked attention through the CPU's fused kernel."""

from collections.abc import Sequence
from functools import reduce
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from etude.model.attention.blocked import BlockedAttention, heads_first
from etude.model.attention.blocks import Block, Costs
from etude.model.attention.interface import Options

DECODE_COSTS = Costs(block=2_000, key=8)


class CpuAttention(BlockedAttention):
    costs = Costs(block=3_000, key=32, rows=32)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if not (options.fused and key.dtype == torch.float32 and key.shape == value.shape):
            return super().__call__(query, key, value, options)
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        output: Tensor = _CpuFlash.apply(*inputs, self.blocks, options)
        return output


def grouped_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """The CPU's masked kernel takes grouped heads as they are."""
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=grouped)


class _CpuFlash(torch.autograd.Function):
    """Gathers each block's keys again on the way back, where its log-sums spare a forward pass."""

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
