"""Flex attention over a tree, for soft caps and sinks, which FlashAttention lacks.

The lists of blocks come from the tree's intervals, so no N x N mask is ever built.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from etude.core.tree import TokenTree
from etude.model.attention.interface import Options
from etude.optim import devices
from etude.optim.torch_private import call_compiled, mark_static

BLOCK = 128
MIN_NODES = BLOCK + 1
"""The compiler would make another kernel for a tree of one block."""
TABLE_NODES = 1 << 18
"""The mask's tables are padded to a multiple of this, so that their size is a constant."""


class FlexAttention:
    """Differentiable tree attention through flex attention, with a block mask for each window."""

    traceable = True

    def __init__(
        self, tree: TokenTree, device: torch.device, windows: Iterable[int | None]
    ) -> None:
        self.masks = {window: _block_mask(tree, window, device) for window in windows}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        attend = _attend if torch.compiler.is_compiling() else partial(call_compiled, _attend)
        output: Tensor = attend(query, key, value, self.masks[options.window], options)
        return output


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, options: Options) -> Tensor:
    query, key, value = (x.to(value.dtype).transpose(0, 1)[None] for x in (query, key, value))
    output, aux = flex_attention(
        query,
        key,
        value,
        score_mod=None if options.softcap is None else _capped(options.softcap),
        block_mask=mask,
        scale=options.scale,
        enable_gqa=True,
        return_aux=AuxRequest(lse=options.sinks is not None),
    )
    if options.sinks is not None and aux.lse is not None:
        # A sink is one more key, whose value is zero.
        share = torch.sigmoid(aux.lse - options.sinks.float()[:, None])
        output = (output * share[..., None]).to(value.dtype)
    result: Tensor = output[0].transpose(0, 1)
    return result


def _capped(softcap: float) -> Callable[..., Tensor]:
    def cap(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap

    return cap


def _block_mask(tree: TokenTree, window: int | None, device: torch.device) -> BlockMask:
    nodes = len(tree)
    oldest = np.zeros(nodes) if window is None else tree.positions - window + 1

    def table(values: NDArray[Any]) -> Tensor:
        padded = torch.zeros(nodes + -nodes % TABLE_NODES, dtype=torch.int32, device=device)
        padded[:nodes] = devices.upload(values.astype(np.int32), device)
        return mark_static(padded)

    ends, positions, oldest_seen = table(tree.ends), table(tree.positions), table(oldest)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[key] >= oldest_seen[query])

    starts = np.arange(0, nodes, BLOCK)
    query, key = starts[:, None], starts[None, :]

    def block_min(values: NDArray[Any]) -> NDArray[Any]:
        return np.minimum.reduceat(values, starts)

    def block_max(values: NDArray[Any]) -> NDArray[Any]:
        return np.maximum.reduceat(values, starts)

    some = (key <= query) & (query < block_max(tree.ends))
    some &= block_max(tree.positions) >= block_min(oldest)[:, None]
    full = (key < query) & (query + BLOCK <= block_min(tree.ends))
    full &= block_min(tree.positions) >= block_max(oldest)[:, None]
    counts, blocks, full_counts, full_blocks = (
        devices.upload(array[None, None].astype(np.int32), device)
        for chosen in (some & ~full, full)
        for array in (chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable"))
    )
    return BlockMask.from_kv_blocks(
        counts, blocks, full_counts, full_blocks, BLOCK, visible, (nodes, nodes)
    )
