"""Attention over a tree as variable-length FlashAttention, laid out by `varlen_layout`.

The causal mask aligns at a sequence's end, so none is built. Keys are gathered for a call and again
on the way back, and are never kept.

This is the only module that calls torch's FlashAttention operators. `varlen_attn` wraps the same
two, but would keep the gathered keys of every layer until the backward pass.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.core.tree import TokenTree
from etude.model.attention.interface import Options
from etude.model.attention.varlen_layout import VarlenCall, plan_calls
from etude.optim import devices


class VarlenAttention:
    traceable = True

    def __init__(
        self, tree: TokenTree, device: torch.device, windows: Iterable[int | None], max_keys: int
    ) -> None:
        self._layouts = {
            windowed: _pack(plan_calls(tree, max_keys, windowed), device)
            for windowed in {window is not None for window in windows}
        }

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        layout = self._layouts[options.window is not None]
        query, key = query.to(value.dtype), key.to(value.dtype)
        output: Tensor = _forward(query, key, value, *layout, options.scale, options.window)[0]
        return output


def _pack(calls: list[VarlenCall], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """As three flat tensors, so that a compiled layer does not depend on how many calls there are.

    They hold the nodes, the sequences' edges and, on the host, each call's sizes.
    """
    nodes, edges, sizes = [], [], []
    for causal, queries, keys in calls:
        query_counts, key_counts = list(map(len, queries)), list(map(len, keys))
        nodes += [*queries, *keys]
        edges += [np.cumsum([0, *query_counts]), np.cumsum([0, *key_counts])]
        sizes += [int(causal), len(queries), sum(query_counts), sum(key_counts)]
        sizes += [max(query_counts), max(key_counts)]
    return (
        devices.upload(np.concatenate(nodes), device),
        devices.upload(np.concatenate(edges).astype(np.int32), device),
        torch.tensor(sizes),
    )


class _DeviceCall(NamedTuple):
    causal: bool
    queries: Tensor | slice
    keys: Tensor
    sizes: tuple[Tensor, Tensor, int, int]
    """Where each sequence's queries and keys begin, and the most of each that one has."""


def _unpack(nodes: Tensor, edges: Tensor, sizes: Tensor) -> Iterator[_DeviceCall]:
    row = 0
    for causal, sequences, queries, keys, most_queries, most_keys in sizes.view(-1, 6).tolist():
        query_edges, key_edges = edges[: 2 * (sequences + 1)].chunk(2)
        yield _DeviceCall(
            bool(causal),
            slice(row, row + queries) if causal else nodes[:queries],  # a slice needs no copy
            nodes[queries : queries + keys],
            (query_edges, key_edges, most_queries, most_keys),
        )
        row, nodes, edges = row + queries, nodes[queries + keys :], edges[2 * (sequences + 1) :]


def _settings(call: _DeviceCall, scale: float, window: int | None) -> dict[str, Any]:
    return {
        "dropout_p": 0.0,
        "is_causal": call.causal,
        "scale": scale,
        "window_size_left": -1 if window is None else window - 1,
        "window_size_right": 0 if call.causal else -1,
    }


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)


@torch.library.custom_op("etude::varlen_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    nodes: Tensor,
    edges: Tensor,
    sizes: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """The output [N, H, D], and each query's log-sum-exp [H, N]."""

    def attend(call: _DeviceCall) -> tuple[Tensor, Tensor]:
        output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
            query[call.queries].contiguous(),
            key.index_select(0, call.keys),
            value.index_select(0, call.keys),
            *call.sizes,
            return_debug_mask=False,
            **_settings(call, scale, window),
        )
        return output, log_sums

    calls = list(_unpack(nodes, edges, sizes))
    runs = [attend(call) for call in calls if call.causal]
    output, log_sums = _joined([run[0] for run in runs]), _joined([run[1] for run in runs], 1)
    for call in calls[len(runs) :]:
        stem_output, stem_log_sums = attend(call)
        total = torch.logaddexp(log_sums[:, call.queries], stem_log_sums)
        share = (stem_log_sums - total).exp().T[:, :, None].to(output.dtype)
        output[call.queries] = output[call.queries].lerp_(stem_output, share)
        log_sums[:, call.queries] = total
    return output, log_sums


@torch.library.custom_op("etude::varlen_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    nodes: Tensor,
    edges: Tensor,
    sizes: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Given the joined output and log-sums, each call yields its own term of the gradient."""
    # A shared key has a term from every run below it, so its sum is taken in float32.
    d_key, d_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))

    def differentiate(call: _DeviceCall) -> Tensor:
        terms: tuple[Tensor, Tensor, Tensor] = torch.ops.aten._flash_attention_backward(
            grad[call.queries].contiguous(),
            query[call.queries].contiguous(),
            key.index_select(0, call.keys),
            value.index_select(0, call.keys),
            output[call.queries].contiguous(),
            log_sums[:, call.queries].contiguous(),
            *call.sizes,
            rng_state=query.new_empty(2, dtype=torch.uint64),  # read only with dropout
            unused=query.new_empty(0),
            **_settings(call, scale, window),
        )
        d_query, d_keys, d_values = terms
        d_key.index_add_(0, call.keys, d_keys.float())
        d_value.index_add_(0, call.keys, d_values.float())
        return d_query

    calls = list(_unpack(nodes, edges, sizes))
    runs = [differentiate(call) for call in calls if call.causal]
    d_query = _joined(runs)
    for call in calls[len(runs) :]:
        d_query[call.queries] += differentiate(call)
    return d_query, d_key.to(key.dtype), d_value.to(value.dtype)


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, heads = query.shape[:2]
    return query.new_empty(query.shape), query.new_empty(heads, rows, dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(*inputs: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in inputs[3:6])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:-2])
    ctx.settings = inputs[-2:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save)
