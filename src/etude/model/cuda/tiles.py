"""Dividing tree attention into tiles, so that only blocks in which something is visible are read.

A tile is one program's work for one head: a block of queries against ranges of keys, or for the
keys' gradient, a block of keys against ranges of queries. Where every pair is visible, a range
needs no mask. This is host code, with no tensors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from etude.core.tree import Ints, TokenTree

Flags = NDArray[np.bool_]

PROGRAMS = 512
"""No program has more than about this share of the work on the keys' gradient."""
MIN_STEPS = 16
"""Fewer do not repay a tile of their own."""


class TileShape(NamedTuple):
    """A program holds `rows` nodes, and goes through the others `step` at a time."""

    rows: int
    step: int
    warps: int
    stages: int


class TileShapes(NamedTuple):
    """For the output, the queries' gradient, and that of the keys and values."""

    output: TileShape
    queries: TileShape
    keys: TileShape


class TreePlan(NamedTuple):
    """All that the kernels read of a tree, as one array.

    It begins with each node's end and then its position. A tile is five numbers: its block, its
    place in the order of blocks, and where its ranges with no mask begin, its masked ones begin,
    and those end. A range is its first node and its last plus one.
    """

    table: Ints
    tiles: list[tuple[int, int]]
    """For each of the three kernels: where its tiles begin, longest first, and how many it has."""
    edges: int
    """Where the places begin at which each block of keys has its first tile."""


def padded_dim(key_dim: int, value_dim: int) -> int:
    """A head's size in a kernel: a power of 2, and at least the 16 that a tensor core takes."""
    return max(1 << (max(key_dim, value_dim) - 1).bit_length(), 16)


def tile_shapes(head_bytes: int, shared_memory: int) -> TileShapes:
    """By the bytes of one head's key, padded to a power of 2, and those that a program may have."""
    if head_bytes <= 256:  # these and the next were the fastest of a sweep on an H100
        return TileShapes(*[TileShape(64, 32 if head_bytes > 128 else 64, 4, 3)] * 3)
    if head_bytes == 512 and shared_memory >= 200 << 10:
        return TileShapes(
            TileShape(64, 32, 4, 2), TileShape(128, 32, 8, 2), TileShape(64, 32, 8, 3)
        )
    return TileShapes(*[TileShape(32 if head_bytes == 512 else 16, 16, 4, 1)] * 3)


def plan_tree(tree: TokenTree, window: int | None, shapes: TileShapes, kv_heads: int) -> TreePlan:
    """A prompt's keys meet every query below them, so the work on their gradient is split."""
    parts, tiles = [tree.ends, tree.positions], []
    for shape, by_keys in zip(shapes, (False, False, True), strict=True):
        if by_keys:
            blocks = _visible_blocks(tree, window, shape.step, shape.rows).transpose(2, 1, 0)
            span = max(int(blocks.sum()) * kv_heads // PROGRAMS, MIN_STEPS)
        else:
            blocks = _visible_blocks(tree, window, shape.rows, shape.step)
            span = blocks.shape[2]
        start = sum(map(len, parts))
        listed, ranges = _tiles(blocks, min(span, blocks.shape[2]))
        listed[:, 2:] += start + listed.size
        parts += [listed.ravel(), ranges * shape.step]
        tiles.append((start, len(listed)))
    edges = np.cumsum([0, *np.bincount(listed[:, 0])])
    return TreePlan(np.concatenate([*parts, edges]), tiles, sum(map(len, parts)))


def _visible_blocks(tree: TokenTree, window: int | None, queries: int, keys: int) -> Flags:
    """[query blocks, 2, key blocks]: whether all of a block is visible, or else some may be."""
    query, key = np.arange(0, len(tree), queries), np.arange(0, len(tree), keys)
    low, high, first = np.minimum.reduceat, np.maximum.reduceat, query[:, None]
    some = (key < first + queries) & (first < high(tree.ends, key))
    every = (key + keys <= first) & (first + queries <= low(tree.ends, key))
    if window is not None:
        some &= high(tree.positions, key) > low(tree.positions, query)[:, None] - window
        every &= low(tree.positions, key) > high(tree.positions, query)[:, None] - window
    return np.stack([every, some & ~every], 1)


def _tiles(blocks: Flags, span: int) -> tuple[Ints, Ints]:
    """A tile for each `span` of a row that has any work, and their ranges, in blocks."""
    padded = np.pad(blocks, ((0, 0), (0, 0), (0, -blocks.shape[2] % span)))
    pieces = padded.reshape(len(blocks), 2, -1, span).swapaxes(1, 2)
    rows, spans = np.nonzero(pieces.any((2, 3)))
    pieces = pieces[rows, spans]
    tile, masked, column = np.diff(pieces, prepend=False, append=False).nonzero()
    bounds = np.searchsorted(2 * tile + masked, 2 * np.arange(len(rows))[:, None] + np.arange(3))
    listed = np.column_stack([rows, np.arange(len(rows)), bounds])
    return listed[np.argsort(-pieces.sum((1, 2)), kind="stable")], spans[tile] * span + column
