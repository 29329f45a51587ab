"""Laying a tree out as the sequences of variable-length attention calls. Host code, no tensors.

In depth-first order a tree is a list of runs, each an unbroken chain of nodes. A run is one causal
sequence: its queries are its own nodes, and its keys are its ancestors and then itself.

That copies a prompt's keys for every reply below it. So a long prefix with many short replies, a
stem, is left out of their keys, and is instead one sequence with no mask, whose queries are all its
descendants. The two results are joined by their log-sum-exp.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from etude.core.tree import Ints, TokenTree

QUERY_COST = 2
"""The memory traffic of a query that meets a stem, forward and back, in that of a copied key."""


class VarlenCall(NamedTuple):
    causal: bool
    """The causal calls come first, and have every node as a query once, in order."""
    queries: list[Ints]
    """Each sequence's nodes. No node is a query twice in one call."""
    keys: list[Ints]


def plan_calls(tree: TokenTree, max_keys: int, windowed: bool) -> list[VarlenCall]:
    """One causal call, unless it would copy over `max_keys` keys, and one for each level of stems.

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

    calls, path, room = [], np.empty(0, dtype=np.int64), 0
    edges = sorted({*run_starts.tolist(), *(end for _, end in stems), len(tree)})
    for start, end in pairwise(edges):
        ancestors, own = path[: tree.positions[start]], np.arange(start, end)
        path, keys = np.concatenate([ancestors, own]), np.r_[ancestors[~in_stem[ancestors]], own]
        if len(keys) > room:
            calls.append(VarlenCall(True, [], []))
            room = max_keys
        calls[-1].queries.append(own)
        calls[-1].keys.append(keys)
        room -= len(keys)
    return calls + levels


def _find_stems(tree: TokenTree, run_starts: Ints) -> list[tuple[int, int]]:
    """Of the stretches between forks, those that cost more to copy than to attend to apart."""
    starts = np.union1d(run_starts, np.flatnonzero(np.diff(tree.ends)) + 1)
    ends, subtree_ends = np.append(starts[1:], len(tree)), tree.ends[starts]
    leaves = np.cumsum(np.r_[0, tree.ends == np.arange(len(tree)) + 1])
    copies = leaves[subtree_ends] - leaves[starts] - 1
    chosen = copies * (ends - starts) > QUERY_COST * (subtree_ends - ends)
    return list(zip(starts[chosen].tolist(), ends[chosen].tolist(), strict=True))
