"""Which slots of the KV cache hold which prefix: a radix tree over runs of tokens. No tensors.

A context is matched a run at a time by array comparison, so the host's work does not grow with
each token as a trie's does.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from etude.core.tree import Ints, common_prefix

SCRATCH_SLOT = 0
"""Never handed out. Padding, and requests that have ended within a burst, write here."""


@dataclass(eq=False)
class Node:
    tokens: Ints
    slots: Ints
    parent: "Node | None"
    children: dict[int, "Node"] = field(default_factory=dict)
    """By their first token."""
    pins: int = 0
    """The requests whose cached prefix ends here."""


class RadixCache:
    """Leaves that nobody pins are evicted when slots run out, least recently used first."""

    def __init__(self, capacity: int) -> None:
        none = np.empty(0, dtype=np.int64)
        self.root = Node(none, none, None)
        self._free = np.arange(capacity, SCRATCH_SLOT, -1)  # a stack, of which `free` are left
        self.free = capacity
        self._idle: OrderedDict[Node, None] = OrderedDict()

    def match(self, node: Node, tokens: Ints) -> tuple[Node, Ints]:
        """Follow `tokens` down from `node`, as far as they are cached. Returns their slots too."""
        slots, matched = [self.root.slots], 0
        while matched < len(tokens) and (child := node.children.get(int(tokens[matched]))):
            length = common_prefix(child.tokens, tokens[matched:])
            node = child if length == len(child.tokens) else self._split(node, child, length)
            slots.append(node.slots)
            matched += length
        return node, np.concatenate(slots)

    def insert(self, node: Node, tokens: Ints, slots: Ints) -> Node:
        """Cache `tokens` below `node`, and take over their slots. Returns the last token's node."""
        node, known = self.match(node, tokens)
        self.give_back(slots[: len(known)])  # another request has written the same
        if len(known) == len(tokens):
            return node
        leaf = Node(tokens[len(known) :].copy(), slots[len(known) :].copy(), node)
        node.children[int(leaf.tokens[0])] = leaf
        self._idle.pop(node, None)
        self._idle[leaf] = None
        return leaf

    def pin(self, node: Node) -> None:
        node.pins += 1
        self._idle.pop(node, None)

    def unpin(self, node: Node) -> None:
        node.pins -= 1
        self._note_if_idle(node)

    def take(self, count: int) -> Ints | None:
        """Free slots, evicting if it must. None if the pinned prefixes leave too few."""
        while self.free < count and self._idle:
            self._evict(count - self.free)
        if self.free < count:
            return None
        self.free -= count
        return self._free[self.free : self.free + count][::-1].copy()

    def give_back(self, slots: Ints) -> None:
        self._free[self.free : self.free + len(slots)] = slots[::-1]
        self.free += len(slots)

    def _split(self, parent: Node, child: Node, length: int) -> Node:
        """Returns the upper part. The lower stays the same node, since requests may pin it."""
        upper = Node(child.tokens[:length], child.slots[:length], parent)
        child.tokens, child.slots, child.parent = child.tokens[length:], child.slots[length:], upper
        parent.children[int(upper.tokens[0])] = upper
        upper.children[int(child.tokens[0])] = child
        return upper

    def _evict(self, count: int) -> None:
        """Up to `count` tokens, from the end of the oldest leaf."""
        leaf = next(iter(self._idle))
        self.give_back(leaf.slots[-count:])
        if count < len(leaf.tokens):
            leaf.tokens, leaf.slots = leaf.tokens[:-count], leaf.slots[:-count]
            return
        del self._idle[leaf]
        assert leaf.parent
        del leaf.parent.children[int(leaf.tokens[0])]
        if self._note_if_idle(leaf.parent):
            self._idle.move_to_end(leaf.parent, last=False)  # it is as old as its last child was

    def _note_if_idle(self, node: Node) -> bool:
        idle = node is not self.root and not node.pins and not node.children
        if idle:
            self._idle[node] = None
        return idle
