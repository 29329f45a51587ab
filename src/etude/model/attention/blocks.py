"""Cutting attention over a token tree into small blocks, so that no N x N mask ever exists.

A block is a run of queries in depth-first order. Its keys are the first query's ancestors and the
nodes from there to the last query, which is all that any of its queries can see.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from etude.core.tree import Ints, TokenTree

KEPT_MASK_ENTRIES = 1 << 22
"""Masks are kept from layer to layer while a pass needs no more entries than this in all."""


@dataclass(frozen=True)
class Costs:
    """What attention costs on a device, in units of one query meeting one key."""

    block: int
    key: int
    """Gathering one key and its value."""
    rows: int = 1
    """A block of more queries than this has a multiple of it."""

    def of(self, blocks: Sequence["Block"]) -> int:
        return sum(self.block + b.keys.shape[1] * (self.key + b.queries.shape[1]) for b in blocks)


ACCELERATOR = Costs(block=1_000_000, key=128)
MAX_ROWS = 1024


@dataclass
class Block:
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
        if known := self._views.get((window, repeat)):
            return known
        node, position = self.queries[:, :, None]
        keys, common = self.keys, self.common if window is None else 0
        if window is not None:
            keys = keys[:, keys[1] > position.min() - window]
        hidden = (node < keys[0, common:]) | (node >= keys[2, common:])
        if window is not None:
            hidden |= position - keys[1] >= window
        mask = hidden.new_zeros(len(hidden), keys.shape[1], dtype=dtype)
        mask[:, common:].masked_fill_(hidden, -torch.inf)
        view = keys[3], mask.repeat(repeat, 1) if repeat > 1 else mask
        if self.keep_masks:
            self._views[window, repeat] = view
        return view


def plan_blocks(
    tree: TokenTree, queries: Ints, store: Ints, costs: Costs, device: torch.device
) -> list[Block]:
    """Blocks for the ascending nodes `queries`. Node i's key is at `store[i]`."""
    table = np.stack([np.arange(len(tree)), tree.positions, tree.ends, store])
    keep_masks = int(tree.positions[queries].sum()) <= KEPT_MASK_ENTRIES
    blocks = []
    start = 0
    while start < len(queries):
        ahead = queries[start : start + MAX_ROWS]
        first = int(ahead[0])
        sizes = np.arange(1, len(ahead) + 1)
        key_counts = tree.positions[first] + 1 + ahead - first
        size = 1 + int(np.argmin((costs.block + key_counts * (costs.key + sizes)) / sizes))
        size -= size % costs.rows if size > costs.rows else 0
        keys = np.concatenate([tree.ancestors(first), np.arange(first, ahead[size - 1] + 1)])
        blocks.append(
            Block(
                slice(start, start + size),
                torch.from_numpy(table[:2].take(ahead[:size], axis=1)).to(device),
                torch.from_numpy(table.take(keys, axis=1)).to(device),
                int(((keys <= first) & (tree.ends[keys] > ahead[size - 1])).sum()),
                keep_masks,
            )
        )
        start += size
    return blocks
