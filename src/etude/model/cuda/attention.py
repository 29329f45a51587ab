"""Tree attention in Triton, as operators that a compiled layer calls without looking into them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from etude.core.tree import TokenTree
from etude.model.attention.interface import AttentionLayer, Options
from etude.model.cuda import attention_kernels as kernels
from etude.model.cuda import tiles
from etude.optim import devices

SUM_BLOCK = 2048


class FusedAttention:
    """Differentiable attention over a tree, planned once for all layers of these kinds."""

    traceable = True

    def __init__(
        self,
        tree: TokenTree,
        kinds: Sequence[AttentionLayer],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        dim = max(tiles.padded_dim(kind.key_dim, kind.value_dim) for kind in kinds)
        shapes = tiles.tile_shapes(dim * dtype.itemsize, devices.shared_memory(device))
        self._plans = {}
        for window in {kind.window for kind in kinds}:
            plan = tiles.plan_tree(tree, window, shapes, min(kind.kv_heads for kind in kinds))
            launches = [[*at, *shape] for at, shape in zip(plan.tiles, shapes, strict=True)]
            # Tensors, so that a compiled layer does not depend on their values. One is the host's.
            self._plans[window] = (
                devices.upload(plan.table.astype(np.int32), device),
                torch.tensor([*np.ravel(launches), plan.edges]),
            )

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        inputs = [x.to(value.dtype).contiguous() for x in (query, key, value)]
        settings = options.scale, options.window, options.softcap
        plan = self._plans[options.window]
        output: Tensor = _forward(*inputs, options.sinks, *plan, *settings)[0]
        return output


def _launch(
    kernel: Any,
    launch: Sequence[int],
    heads: int,
    tensors: Sequence[Any],
    settings: tuple[float, int | None, float | None],
) -> None:
    """Run a program for each tile and head. `tensors` begins with the queries, keys and values."""
    (start, count, rows, step, warps, stages), (scale, window, softcap) = launch, settings
    query, _, value, *_ = tensors
    with torch.cuda.device_of(query):
        kernel[(count * heads,)](
            *tensors,
            start,
            len(query),
            scale,
            WINDOW=window,
            SOFTCAP=softcap,
            HEADS=query.shape[1],
            KV_HEADS=value.shape[1],
            KEY_DIM=query.shape[2],
            VALUE_DIM=value.shape[2],
            DIM=tiles.padded_dim(query.shape[2], value.shape[2]),
            ROWS=rows,
            STEP=step,
            num_warps=warps,
            num_stages=stages,
        )


@torch.library.custom_op("etude::tree_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    plan: Tensor,
    launches: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The output [N, H, D], and each query's log-sum-exp [H, N]."""
    output, log_sums = _forward_shapes(query, key, value)
    tensors = query, key, value, sinks, output, log_sums, plan
    settings = scale, window, softcap
    _launch(kernels.attend, launches.tolist()[:6], query.shape[1], tensors, settings)
    return output, log_sums


@torch.library.custom_op("etude::tree_attention_backward", mutates_args=())
def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    d_output: Tensor,
    log_sums: Tensor,
    plan: Tensor,
    launches: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The three gradients, and each output's product with its own [H, N]."""
    d_query, d_key, d_value, deltas = _backward_shapes(query, key, value)
    numbers, settings = launches.tolist(), (scale, window, softcap)
    of_queries, of_keys, edges = numbers[6:12], numbers[12:18], numbers[18]
    given = d_output, log_sums, deltas
    tensors: Sequence[Tensor] = query, key, value, output, *given, d_query, plan
    _launch(kernels.query_gradient, of_queries, query.shape[1], tensors, settings)

    count, rows = of_keys[1:3]
    terms = [x.new_empty(count * rows, *x.shape[1:], dtype=torch.float32) for x in (key, value)]
    tensors = query, key, value, *given, *terms, plan
    _launch(kernels.key_gradient, of_keys, key.shape[1], tensors, settings)
    for parts, total in zip(terms, (d_key, d_value), strict=True):
        width = math.prod(total.shape[1:])
        grid = triton.cdiv(len(total), rows), triton.cdiv(rows * width, SUM_BLOCK)
        with torch.cuda.device_of(total):
            kernels.sum_terms[grid](parts, total, plan, edges, len(total), width, rows, SUM_BLOCK)
    return d_query, d_key, d_value, deltas


def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return value.new_empty(*query.shape[:2], value.shape[2]), _for_each_head(query)


def _backward_shapes(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *(x.new_empty(x.shape) for x in (query, key, value)), _for_each_head(query)


def _for_each_head(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-3], *output)
    ctx.settings = inputs[-3:]


def _differentiate(ctx: Any, d_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, plan, launches, output, log_sums = ctx.saved_tensors
    *gradients, deltas = _backward(
        query, key, value, output, d_output.contiguous(), log_sums, plan, launches, *ctx.settings
    )
    d_sinks = None
    if sinks is not None:
        shares = (sinks.float()[:, None] - log_sums * math.log(2)).exp()
        d_sinks = -(shares * deltas).sum(1).to(sinks.dtype)
    return *gradients, d_sinks, *[None] * 5


_forward.register_fake(_forward_shapes)
_backward.register_fake(_backward_shapes)
_forward.register_autograd(_differentiate, setup_context=_save)
