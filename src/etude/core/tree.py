"""The token tree: sequences laid out so that each distinct prefix appears once.

Nodes are numbered depth first. So a node's descendants are the nodes from it up to its `end`, and
node j is visible from node i exactly when `j <= i < ends[j]`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


def common_prefix(a: Ints, b: Ints) -> int:
    length = min(len(a), len(b))
    differing = np.flatnonzero(a[:length] != b[:length])
    return int(differing[0]) if len(differing) else length


def without_padding(tokens: Sequence[int], pad: int | None) -> list[int]:
    """The tokens up to the one at which transformers reads a classifier: the last but padding."""
    end = next((i for i in range(len(tokens), 0, -1) if tokens[i - 1] != pad), 1)
    return list(tokens[:end])


def prefix_order(sequences: Sequence[Ints]) -> list[int]:
    """An order in which sequences that share a prefix are neighbours."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes())


@dataclass(frozen=True)
class TokenTree:
    tokens: Ints
    positions: Ints
    """Each node's depth: its position in every sequence that passes through it."""
    ends: Ints
    paths: list[Ints]
    """For each sequence, in the order given, the node of each of its tokens."""

    @classmethod
    def of(
        cls, sequences: Sequence[Sequence[int] | Ints], groups: Sequence[int] = ()
    ) -> "TokenTree":
        """With `groups`, which must share no prefix, each group's nodes come before the next's."""
        arrays = [np.asarray(sequence, dtype=np.int64) for sequence in sequences]
        tokens, positions, ends = np.empty((3, sum(map(len, arrays))), dtype=np.int64)
        previous = path = np.empty(0, dtype=np.int64)
        paths = [path] * len(arrays)
        size = 0
        order = prefix_order(arrays)
        for i in sorted(order, key=groups.__getitem__) if groups else order:
            sequence = arrays[i]
            shared = common_prefix(previous, sequence)
            ends[path[shared:]] = size
            grown = size + len(sequence) - shared
            tokens[size:grown] = sequence[shared:]
            positions[size:grown] = np.arange(shared, len(sequence))
            paths[i] = path = np.concatenate([path[:shared], np.arange(size, grown)])
            previous, size = sequence, grown
        ends[path] = size
        return cls(tokens[:size], positions[:size], ends[:size], paths)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def parents(self) -> Ints:
        """Each node's parent, and -1 for a root."""
        parents = np.full(len(self), -1)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents

    def ancestors(self, node: int) -> Ints:
        return np.flatnonzero(self.ends[:node] > node)
