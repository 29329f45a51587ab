"""Attention over a token tree as variable-length FlashAttention.

In depth-first order a tree is a list of runs, each an unbroken chain of nodes. A run is one causal
sequence: its queries are its own nodes, and its keys are its ancestors and then itself. The causal
mask aligns at a sequence's end, so none is built.

That copies a prompt's keys for every reply below it. So a long prefix with many short replies, a
stem, is left out of their keys, and is instead one sequence with no mask, whose queries are all its
descendants. The two results are joined by their log-sum-exp, as in cascade attention.

Keys are gathered for a call and again in the backward pass. torch's public `varlen_attn` would keep
every layer's gathered keys until then.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from etude.core.tree import Ints, TokenTree
from etude.model.attention.interface import Options
from etude.optim import devices
from etude.optim.torch_private import varlen_flash_backward_op, varlen_flash_forward_op

QUERY_COST = 2
"""The memory traffic of a query that meets a stem, forward and back, in that of a copied key."""


class VarlenCall(NamedTuple):
    """The sequences of one FlashAttention call, as arrays of nodes on the host."""

    causal: bool
    """The causal calls come first, and have every node as a query once, in order."""
    queries: list[Ints]
    """Each sequence's nodes. No node is a query twice in one call."""
    keys: list[Ints]


def plan_calls(tree: TokenTree, max_keys: int, windowed: bool) -> list[VarlenCall]:
    """Plan one causal call, split if it copies over `max_keys` keys, and one per level of stems.

    A window counts back through a sequence's keys, so with one there are no stems.
    """
    run_starts = np.flatnonzero(np.diff(tree.positions, prepend=-2) != 1)
    stems = [] if windowed else _find_stems(tree, run_starts)
    in_stem = np.zeros(len(tree), dtype=bool)
    levels: list[VarlenCall] = []
    above: list[int] = []  # where the subtrees of the enclosing stems end
    for start, end in stems:
        in_stem[start:end] = True
        above = [*(last for last in above if last > start), int(tree.ends[start])]
        if len(levels) < len(above):
            levels.append(VarlenCall(False, [], []))
        levels[len(above) - 1].queries.append(np.arange(end, above[-1]))
        levels[len(above) - 1].keys.append(np.arange(start, end))

    calls = []
    path = np.empty(0, dtype=np.int64)
    room = 0
    edges = sorted({*run_starts.tolist(), *(end for _, end in stems), len(tree)})
    for start, end in pairwise(edges):
        ancestors = path[: tree.positions[start]]
        run = np.arange(start, end)
        path = np.concatenate([ancestors, run])
        keys = np.r_[ancestors[~in_stem[ancestors]], run]
        if len(keys) > room:
            calls.append(VarlenCall(True, [], []))
            room = max_keys
        calls[-1].queries.append(run)
        calls[-1].keys.append(keys)
        room -= len(keys)
    return calls + levels


def _find_stems(tree: TokenTree, run_starts: Ints) -> list[tuple[int, int]]:
    """Find the stretches between forks that cost more to copy than to attend to apart."""
    starts = np.union1d(run_starts, np.flatnonzero(np.diff(tree.ends)) + 1)
    ends, subtree_ends = np.append(starts[1:], len(tree)), tree.ends[starts]
    leaves = np.cumsum(np.r_[0, tree.ends == np.arange(len(tree)) + 1])
    copies = leaves[subtree_ends] - leaves[starts] - 1
    chosen = copies * (ends - starts) > QUERY_COST * (subtree_ends - ends)
    return list(zip(starts[chosen].tolist(), ends[chosen].tolist(), strict=True))


class VarlenAttention:
    """Differentiable tree attention through FlashAttention, planned once for all layers."""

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
    """Flatten the calls into three tensors, so a compiled layer does not depend on their number.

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
    """One FlashAttention call, with its indices on the device."""

    causal: bool
    queries: Tensor | slice
    keys: Tensor
    sizes: tuple[Tensor, Tensor, int, int]
    """Where each sequence's queries and keys begin, and the most of each that one has."""


def _unpack(nodes: Tensor, edges: Tensor, sizes: Tensor) -> Iterator[_DeviceCall]:
    row = 0
    for causal, sequences, queries, keys, max_queries, max_keys in sizes.view(-1, 6).tolist():
        query_edges, key_edges = edges[: 2 * (sequences + 1)].chunk(2)
        yield _DeviceCall(
            bool(causal),
            slice(row, row + queries) if causal else nodes[:queries],  # a slice needs no copy
            nodes[queries : queries + keys],
            (query_edges, key_edges, max_queries, max_keys),
        )
        row += queries
        nodes = nodes[queries + keys :]
        edges = edges[2 * (sequences + 1) :]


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
        output, log_sums, *_ = varlen_flash_forward_op()(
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
        terms: tuple[Tensor, Tensor, Tensor] = varlen_flash_backward_op()(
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
