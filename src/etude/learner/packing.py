"""Cutting a batch into ranks' shares and micro-batches, where the tree loses least by it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from etude.core.engines import Datum
from etude.core.tree import Ints, TokenTree, common_prefix, prefix_order

PASS_COST = 64
"""What one more pass costs, in tokens."""
RECOMPUTED_COST = 4 / 3
"""What a token costs where its forward pass is made twice."""


@dataclass(frozen=True)
class MicroBatch:
    members: list[int]
    tokens: int
    """At most this many are computed. Over the limit only for a single episode."""


def pack(
    data: Sequence[Datum], budget: int, shares: bool = True, recompute_factor: float = 1.0
) -> list[MicroBatch]:
    """A pass over `budget` recomputes its layers, and may then hold `stretch` times as many tokens.

    That pays where episodes share a long opening, which every pass has to compute anew.
    """
    order, added, shared = _ordered(data, shares)
    limit = int(budget * recompute_factor) if shares else budget

    # least[j] is the cheapest way to pack the first j episodes; its last pass begins at begins[j].
    least = np.zeros(len(order) + 1)
    begins = np.zeros(len(order) + 1, dtype=np.int64)
    for end in range(1, len(order) + 1):
        first = min(int(np.searchsorted(added, added[end] - limit)), end - 1)
        sizes = added[end] - added[first:end] + shared[first:end]
        allowed = sizes <= limit
        allowed[-1] = True
        work = np.where(sizes > budget, RECOMPUTED_COST * sizes, sizes)
        costs = np.where(allowed, least[first:end] + work + PASS_COST, np.inf)
        least[end], begins[end] = costs.min(), first + costs.argmin()

    batches = []
    end = len(order)
    while end:
        begin = int(begins[end])
        batches.append(MicroBatch(order[begin:end], int(added[end] - added[begin] + shared[begin])))
        end = begin
    return batches[::-1]


def partition(data: Sequence[Datum], dp_size: int) -> list[list[int]]:
    """Each rank's episodes: runs of neighbours in the tree, of which the largest is least."""
    if dp_size == 1:
        return [list(range(len(data)))]
    order, added, shared = _ordered(data, True)

    def cuts(most: int) -> list[int]:
        ends = [0]
        while len(ends) <= dp_size and ends[-1] < len(order):
            room = added[ends[-1]] - shared[ends[-1]] + most
            ends.append(max(int(np.searchsorted(added, room, "right")) - 1, ends[-1]))
        return ends

    ends = cuts(
        bisect_left(range(added[-1] + 1), True, key=lambda most: cuts(most)[-1] == len(order))
    )
    return [order[a:b] for a, b in pairwise(ends)] + [[]] * (dp_size + 1 - len(ends))


def _ordered(data: Sequence[Datum], shares: bool) -> tuple[list[int], Ints, Ints]:
    """Their order in the tree, the running total of its tokens, and what each shares."""
    fed = [
        [np.asarray(b.tokens[: b.targets[-1]], dtype=np.int64) for b in datum.branches]
        for datum in data
    ]
    order = prefix_order([branches[0] for branches in fed])
    alone = np.array(
        [len(TokenTree.of(fed[i])) if shares else sum(map(len, fed[i])) for i in order]
    )
    shared = np.zeros(len(order), dtype=np.int64)  # with the episode before
    for i in range(1, len(order) if shares else 0):
        shared[i] = common_prefix(fed[order[i - 1]][0], fed[order[i]][0])
    added = np.concatenate([[0], np.cumsum(alone - shared)]).astype(np.int64)
    return order, added, shared
