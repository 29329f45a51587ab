"""Dividing attention into tiles, so that a prefix is read once for all who share it.

A tile is one program's work for one KV head: neighbouring queries against a range of the keys in
one slot table. It leaves each of its queries a partial result, its `part`, and the merge kernel
joins a query's parts by their log-sum-exp. This is host code, with no tensors.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from etude.core.tree import Ints, common_prefix

MAX_PARTS = 16
MAX_LEVELS = 4
"""Nested shared prefixes, such as a system prompt and a task. Deeper ones are read apart."""
MIN_SHARED = 32
"""Fewer keys than this do not repay a part of their own."""
MIN_KEYS = 128
SPLITS = 128
"""Long ranges are split into at most this many more tiles, so that a small batch fills a GPU."""
OPEN = 1 << 30
"""The end of a range that runs up to the query, wherever that has got to."""


class Tile(NamedTuple):
    """The `queries` from `first` on, against the keys from `start` to `end` in one slot table."""

    first: int
    queries: int
    table_row: int
    start: int
    end: int
    part: int


class DecodePlan(NamedTuple):
    """The tiles of a decode step."""

    shared: list[Tile]
    private: list[Tile]
    """Tiles of one query each."""
    parts: Ints
    """How many partial results each query has."""


class _Range(NamedTuple):
    """The keys from `start` to `end`, which the queries from `first` to `last` have in common."""

    first: int
    last: int
    start: int
    end: int


def max_tiles(batch: int) -> int:
    """The most shared tiles, or private ones, in a plan for this many queries."""
    return batch + SPLITS


def plan_decode(
    prefixes: Sequence[Ints], lengths: Sequence[int], table_rows: Sequence[int], width: int
) -> DecodePlan:
    """Plan a decode step. The plan stays right as sequences grow, until one joins or leaves.

    `prefixes` holds the slots that each sequence may share, in `prefix_order`. A tile has at most
    `width` queries.
    """
    shared, private_starts = _shared_ranges(prefixes, width)
    work = sum((r.end - r.start) * -(-(r.last - r.first) // width) for r in shared)
    work += sum(lengths) - int(private_starts.sum())
    chunk = max(MIN_KEYS, -(-work // SPLITS))
    plan = DecodePlan([], [], np.zeros(len(prefixes), dtype=np.int64))

    def add(tiles: list[Tile], keys: _Range, max_pieces: int, last_end: int) -> None:
        length, part = keys.end - keys.start, int(plan.parts[keys.first])
        pieces = max(min(length // chunk, max_pieces), 1)
        edges = [keys.start + length * i // pieces for i in range(pieces)] + [last_end]
        for first in range(keys.first, keys.last, width):
            count = min(width, keys.last - first)
            for i, (start, end) in enumerate(pairwise(edges)):
                tiles.append(Tile(first, count, table_rows[first], start, end, part + i))
        plan.parts[keys.first : keys.last] += pieces

    for keys in shared:  # each level leaves half of the parts to those below it
        add(plan.shared, keys, (MAX_PARTS - int(plan.parts[keys.first])) // 2, keys.end)
    for i, (start, end) in enumerate(zip(private_starts.tolist(), lengths, strict=True)):
        add(plan.private, _Range(i, i + 1, start, end), MAX_PARTS - int(plan.parts[i]), OPEN)
    return plan


def _shared_ranges(prefixes: Sequence[Ints], width: int) -> tuple[list[_Range], Ints]:
    """The ranges, parents first, and where each sequence's own keys then begin."""
    count = len(prefixes)
    common = np.array([common_prefix(*prefixes[i : i + 2]) for i in range(count - 1)])
    private_starts = np.zeros(count, dtype=np.int64)
    ranges, room = [], count
    subtrees = [(0, count, 0)] if count > 1 and width > 1 else []
    while subtrees:
        first, last, level = subtrees.pop()
        start, end = int(private_starts[first]), int(common[first : last - 1].min())
        tiles = -(-(last - first) // width)
        if end - start >= MIN_SHARED and tiles <= room:
            ranges.append(_Range(first, last, start, end))
            private_starts[first:last] = end
            room -= tiles
            level += 1
        forks = first + 1 + np.flatnonzero(common[first : last - 1] == end)
        cuts = [first, *forks.tolist(), last]
        if level < MAX_LEVELS:
            subtrees += [(a, b, level) for a, b in pairwise(cuts) if b - a > 1]
    return ranges, private_starts


def plan_prefill(table_rows: Sequence[int], counts: Sequence[int], width: int) -> list[Tile]:
    """The tiles for runs of queries, each in one sequence. Every query has one part."""
    tiles, start = [], 0
    for row, count in zip(table_rows, counts, strict=True):
        end = start + count
        tiles += [Tile(i, min(width, end - i), row, 0, OPEN, 0) for i in range(start, end, width)]
        start = end
    return tiles
