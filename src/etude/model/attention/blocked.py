"""Attention over a token tree, block by block, in plain torch. It runs on any device.

A block is a run of Q queries in depth-first order. Its K keys are the first query's ancestors and
the nodes from there to the last query, which is all that any of its queries can see. So no N x N
mask ever exists, and memory grows with the tree and not with its depth.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from etude.core.tree import Ints, TokenTree
from etude.model.attention.interface import Options

CACHED_MASK_ENTRIES = 1 << 22
"""Masks are kept from layer to layer while a pass needs no more entries than this in all."""
MAX_ROWS = 1024
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a plan for each new shape: nearly every block has one."""
FOLDED_ROWS = 32
"""Up to this many queries, the heads that share a key head attend as one taller matrix."""

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]
"""From queries [1, H, Q, D], keys and values [1, J, K, D], a mask and a scale to the output."""


@dataclass(frozen=True)
class AttentionCosts:
    """What attention costs on a device, in units of one query meeting one key."""

    block: int
    key: int
    """Gathering one key and its value."""
    rows: int = 1
    """A block of more queries than this has a multiple of it."""

    def of(self, blocks: Sequence["QueryBlock"]) -> int:
        """The cost of attending over these blocks."""
        return sum(self.block + b.keys.shape[1] * (self.key + b.queries.shape[1]) for b in blocks)


ACCELERATOR_COSTS = AttentionCosts(block=1_000_000, key=128)


@dataclass
class QueryBlock:
    """A run of queries, with the keys that they may see."""

    rows: slice
    """Which of the pass's queries these are."""
    queries: Tensor
    """[2, Q]: each query's node and position."""
    keys: Tensor
    """[4, K]: each key's node, position, end, and index in the store of keys."""
    common: int
    """How many of the first keys every query sees, if there is no window."""
    keep_masks: bool
    _views: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def view(self, window: int | None, repeat: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The keys' indices [K], and the additive mask [repeat * Q, K]."""
        if cached := self._views.get((window, repeat)):
            return cached
        node, position = self.queries[:, :, None]
        keys, common = self.keys, self.common
        if window is not None:
            common = 0
            keys = keys[:, keys[1] > position.min() - window]
        masked = (node < keys[0, common:]) | (node >= keys[2, common:])
        if window is not None:
            masked |= position - keys[1] >= window
        mask = masked.new_zeros(len(masked), keys.shape[1], dtype=dtype)
        mask[:, common:].masked_fill_(masked, -torch.inf)
        view = keys[3], mask.repeat(repeat, 1) if repeat > 1 else mask
        if self.keep_masks:
            self._views[window, repeat] = view
        return view


def plan_blocks(
    tree: TokenTree, queries: Ints, store: Ints, costs: AttentionCosts, device: torch.device
) -> list[QueryBlock]:
    """Cut the ascending nodes `queries` into the cheapest blocks. Node i's key is at `store[i]`."""
    table = np.stack([np.arange(len(tree)), tree.positions, tree.ends, store])
    keep_masks = int(tree.positions[queries].sum()) <= CACHED_MASK_ENTRIES
    blocks = []
    start = 0
    while start < len(queries):
        ahead = queries[start : start + MAX_ROWS]
        first = int(ahead[0])
        sizes = np.arange(1, len(ahead) + 1)
        key_counts = tree.positions[first] + 1 + ahead - first
        size = 1 + int(np.argmin((costs.block + key_counts * (costs.key + sizes)) / sizes))
        if size > costs.rows:
            size -= size % costs.rows
        keys = np.concatenate([tree.ancestors(first), np.arange(first, ahead[size - 1] + 1)])
        blocks.append(
            QueryBlock(
                slice(start, start + size),
                torch.from_numpy(table[:2].take(ahead[:size], axis=1)).to(device),
                torch.from_numpy(table.take(keys, axis=1)).to(device),
                int(((keys <= first) & (tree.ends[keys] > ahead[size - 1])).sum()),
                keep_masks,
            )
        )
        start += size
    return blocks


def fits_sdpa(options: Options) -> bool:
    """Whether torch's fused kernels can compute attention with these options."""
    return options.softcap is None and options.sinks is None


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    key, value = _repeat_kv(query, key, value)  # CUDA's masked kernel needs equal head counts
    with sdpa_kernel(KERNELS):
        return scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _repeat_kv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    group = query.shape[1] // key.shape[1]
    if group == 1:
        return key, value
    return key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Sequence[QueryBlock],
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
    """Attention for one block. A mask taller than the queries means that heads are folded."""
    rows, heads, _ = query.shape
    query, key, value = map(heads_first, (query, key, value))
    if len(mask) > rows:
        query = query.reshape(1, key.shape[1], len(mask), -1)
    if fits_sdpa(options):
        output = kernel(query, key, value, mask, options.scale)
    else:
        key, value = _repeat_kv(query, key, value)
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


class _BlockedAttentionFunction(torch.autograd.Function):
    """Keeps only the layer's inputs, and gathers each block's keys again on the way back."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        sinks: Tensor | None,
        blocks: Sequence[QueryBlock],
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

    costs = ACCELERATOR_COSTS

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        nodes = np.arange(len(tree))
        self.blocks = plan_blocks(tree, nodes, nodes, self.costs, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        inputs = query.contiguous(), key.contiguous(), value.contiguous()
        output: Tensor = _BlockedAttentionFunction.apply(
            *inputs, options.sinks, self.blocks, options
        )
        return output
