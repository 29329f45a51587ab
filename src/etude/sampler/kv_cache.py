"""Which cache slot holds which prefix: a trie with one slot a token. It holds no tensors."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

ROOT = -1


class PrefixCache:
    """A request holds the tip of its path. Leaves that nobody holds are evicted, oldest first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.tokens = np.zeros(capacity, dtype=np.int64)
        self.computed = np.zeros(capacity, dtype=bool)
        self._children: dict[tuple[int, int], int] = {}
        self._keys: list[tuple[int, int]] = []  # each slot's parent and token
        self._holds: list[int] = []  # each slot's children, and the requests that end at it
        self._idle: OrderedDict[int, None] = OrderedDict()

    def advance(self, tip: int, tokens: Sequence[int]) -> list[int]:
        """Move a hold from `tip` down `tokens`. Returns their slots, as far as there is room."""
        slots, children, slot = [], self._children, tip
        for token in tokens:  # each turn comes this way with its whole context
            if (child := children.get((slot, token))) is None:
                break
            slots.append(slot := child)
        if slots:
            self._hold(slot)
            self.release(tip)
        for token in tokens[len(slots) :]:
            if (child := self._add(slot, token)) is None:
                break
            slots.append(slot := child)
        return slots

    def _add(self, tip: int, token: int) -> int | None:
        key = (tip, token)
        if len(self._keys) < self.capacity:
            child = len(self._keys)
            self._keys.append(key)
            self._holds.append(1)
        elif self._idle:
            child = self._evict()
            self._keys[child], self._holds[child] = key, 1
        else:
            return None
        # The request's hold on `tip` has become the new child's.
        self._children[key] = child
        self.tokens[child], self.computed[child] = token, False
        return child

    def release(self, slot: int) -> None:
        if slot != ROOT:
            self._holds[slot] -= 1
            if not self._holds[slot]:
                self._idle[slot] = None

    def _hold(self, slot: int) -> None:
        self._holds[slot] += 1
        self._idle.pop(slot, None)

    def _evict(self) -> int:
        slot, _ = self._idle.popitem(last=False)
        parent, _ = key = self._keys[slot]
        del self._children[key]
        self.release(parent)
        if parent in self._idle:
            self._idle.move_to_end(parent, last=False)  # it is as old as its last child was
        return slot
