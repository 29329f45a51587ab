"""Attention over a tree as variable-length FlashAttention.

In depth-first order a tree is a list of runs, each an unbroken chain of nodes. A run is one
sequence of the call: its queries are its own nodes, and its keys are its ancestors and then itself.
The causal mask aligns at the end, so none is built. Keys are gathered for the call and again on
the way back, and are never kept.

This is the only module that calls torch's FlashAttention operators. `varlen_attn` wraps the same
two, but would keep the gathered keys of every layer until the backward pass.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.core.tree import TokenTree
from etude.model.attention.interface import Options
from etude.optim import devices


class VarlenAttention:
    traceable = True

    def __init__(self, tree: TokenTree, device: torch.device, max_keys: int) -> None:
        """It takes one call, unless that would gather more than `max_keys` keys."""
        starts = np.flatnonzero(np.diff(tree.positions, prepend=-2) != 1)
        queries = np.diff(starts, append=len(tree))
        paths = [np.empty(0, dtype=np.int64)]
        for start, count in zip(starts, queries, strict=True):
            ancestors = paths[-1][: tree.positions[start]]
            paths.append(np.concatenate([ancestors, np.arange(start, start + count)]))
        keys = tree.positions[starts] + queries
        key_ends = np.cumsum(keys)
        edges: list[Any] = []
        calls, first = [], 0
        while first < len(starts):
            limit = key_ends[first] - keys[first] + max_keys
            last = max(int(np.searchsorted(key_ends, limit, "right")), first + 1)
            own_queries, own_keys = queries[first:last], keys[first:last]
            calls += [last - first, own_queries.sum(), own_keys.sum()]
            calls += [own_queries.max(), own_keys.max()]
            edges += [[0], np.cumsum(own_queries), [0], np.cumsum(own_keys)]
            first = last
        self._index = devices.upload(np.concatenate(paths), device)
        self._edges = devices.upload(np.concatenate(edges).astype(np.int32), device)
        # On the host, and a tensor so that a compiled layer does not depend on its values.
        self._calls = torch.tensor(calls)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        layout = self._index, self._edges, self._calls
        query, key = query.to(value.dtype), key.to(value.dtype)
        output: Tensor = _forward(query, key, value, *layout, options.scale, options.window)[0]
        return output


class _Call(NamedTuple):
    rows: slice
    nodes: Tensor
    """The node of each key."""
    sizes: tuple[Tensor, Tensor, int, int]
    """Where each run's queries and keys begin, and the most of each that a run has."""


def _each_call(index: Tensor, edges: Tensor, calls: Tensor) -> Iterator[_Call]:
    row = key = edge = 0
    for runs, rows, keys, most_rows, most_keys in calls.view(-1, 5).tolist():
        row_edges, key_edges = edges[edge : edge + 2 * (runs + 1)].chunk(2)
        sizes = row_edges, key_edges, most_rows, most_keys
        yield _Call(slice(row, row + rows), index[key : key + keys], sizes)
        row, key, edge = row + rows, key + keys, edge + 2 * (runs + 1)


def _settings(scale: float, window: int | None) -> dict[str, Any]:
    left = -1 if window is None else window - 1
    return {"scale": scale, "window_size_left": left, "window_size_right": 0}


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)


@torch.library.custom_op("etude::varlen_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    index: Tensor,
    edges: Tensor,
    calls: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """The output [N, H, D], and each query's log-sum-exp [H, N]."""
    outputs, log_sums = [], []
    for call in _each_call(index, edges, calls):
        output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
            query[call.rows].contiguous(),
            key.index_select(0, call.nodes),
            value.index_select(0, call.nodes),
            *call.sizes,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            **_settings(scale, window),
        )
        outputs.append(output)
        log_sums.append(log_sum)
    return _joined(outputs), _joined(log_sums, 1)


@torch.library.custom_op("etude::varlen_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    output: Tensor,
    log_sums: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    index: Tensor,
    edges: Tensor,
    calls: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    # A shared key has a term from every run below it, so its sum is taken in float32.
    d_key, d_value = (x.new_zeros(x.shape, dtype=torch.float32) for x in (key, value))
    d_queries = []
    for call in _each_call(index, edges, calls):
        d_query, d_keys, d_values = torch.ops.aten._flash_attention_backward(
            grad[call.rows].contiguous(),
            query[call.rows].contiguous(),
            key.index_select(0, call.nodes),
            value.index_select(0, call.nodes),
            output[call.rows],
            log_sums[:, call.rows].contiguous(),
            *call.sizes,
            dropout_p=0.0,
            is_causal=True,
            rng_state=query.new_empty(2, dtype=torch.uint64),  # read only with dropout
            unused=query.new_empty(0),
            **_settings(scale, window),
        )
        d_queries.append(d_query)
        d_key.index_add_(0, call.nodes, d_keys.float())
        d_value.index_add_(0, call.nodes, d_values.float())
        del d_keys, d_values
    return _joined(d_queries), d_key.to(key.dtype), d_value.to(value.dtype)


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
