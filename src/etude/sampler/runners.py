"""Two ways to get next-token logits for a batch of growing sequences: shared, and plain."""

import inspect
import itertools
from array import array
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from etude.core.images import Image
from etude.core.tree import Ints, TokenTree
from etude.model.attention import Options, attend
from etude.model.blocks import ACCELERATOR, CPU_DECODE, plan_blocks
from etude.model.language_model import LanguageModel
from etude.model.sparse_attention import PAIR_COST, SparseAttention
from etude.sampler.prefix_cache import ROOT, PrefixCache

PLAIN_BATCH = 8
FIRST_SLOTS = 2048


class Runner(Protocol):
    tokens_computed: int

    def extend(self, owner: int, tokens: Sequence[int]) -> bool:
        """Make room for `owner`'s sequence, which has only grown since the last call."""

    def release(self, owner: int) -> None: ...

    def run(self, owners: Sequence[int], images: Sequence[Image]) -> tuple[dict[int, int], Tensor]:
        """One step. Returns logits, and the row of each owner whose context is now complete."""

    def reset(self) -> None:
        """Forget every sequence."""


class TreeRunner:
    """Keeps keys, values and final states by prefix, so no prefix is computed twice."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self.tokens_computed = 0
        self._model = model
        self._capacity = capacity
        on_cpu = model.device.type == "cpu"
        self._costs = CPU_DECODE if on_cpu else ACCELERATOR
        self._plain_floats = on_cpu and model.head.weight.dtype == torch.float32
        self._step_tokens = 1024 if on_cpu else 8192
        self.reset()

    def reset(self) -> None:
        self._stores: list[Tensor] = []  # in the order that one pass fills them
        self._cache = PrefixCache(self._capacity)
        self._paths: dict[int, array[int]] = {}

    def extend(self, owner: int, tokens: Sequence[int]) -> bool:
        path = self._paths.setdefault(owner, array("q"))
        path.extend(self._cache.advance(path[-1] if path else ROOT, tokens[len(path) :]))
        return len(path) == len(tokens)

    def release(self, owner: int) -> None:
        if path := self._paths.pop(owner, None):
            self._cache.release(path[-1])

    def run(self, owners: Sequence[int], images: Sequence[Image]) -> tuple[dict[int, int], Tensor]:
        computed = self._cache.computed
        pending, room = [], self._step_tokens
        for owner in owners:
            if room and not computed[self._paths[owner][-1]]:
                path = np.array(self._paths[owner])
                start = int(computed[path].argmin())
                path = path[: start + room]
                pending.append((path, start))
                room -= len(path) - start
                computed[path] = True  # already, so that those who share it do not ask again
        if pending:
            self._compute(pending, images)
            self.tokens_computed += self._step_tokens - room
        tips = {o: self._paths[o][-1] for o in owners if computed[self._paths[o][-1]]}
        rows = {slot: row for row, slot in enumerate(dict.fromkeys(tips.values()))}
        states = self._stores[-1].index_select(0, self._model.tensor(list(rows)))
        return {owner: rows[slot] for owner, slot in tips.items()}, self._model.logits(states)

    def _compute(self, pending: Sequence[tuple[Ints, int]], images: Sequence[Image]) -> None:
        """Run the model over each path from its start on."""
        model = self._model
        tree = TokenTree.of([path for path, _ in pending])  # a tree of slots
        fresh = [nodes[start:] for nodes, (_, start) in zip(tree.paths, pending, strict=True)]
        queries = np.sort(np.concatenate(fresh))
        blocks = plan_blocks(tree, queries, tree.tokens, self._costs, model.device)
        slots = model.tensor(tree.tokens[queries])
        sparse = None
        pairs = len(pending) * max(len(path) for path, _ in pending)
        decoding = self._plain_floats and len(queries) == len(pending)
        if decoding and PAIR_COST * pairs < self._costs.of(blocks):
            sparse = SparseAttention([pending[i][0] for i in np.argsort(np.concatenate(fresh))])
        places, needed = itertools.count(), int(tree.tokens.max()) + 1

        def store(rows: Tensor) -> Tensor:
            return self._store(next(places), rows, needed).index_copy_(0, slots, rows)

        def attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            if sparse and options.fused:
                return sparse(query, store(key), store(value), options)
            return attend(query, store(key), store(value), blocks, options)

        tokens = self._cache.tokens[tree.tokens[queries]]
        store(model.hidden(tokens, tree.positions[queries], attention, images))

    def _store(self, place: int, like: Tensor, slots: int) -> Tensor:
        """On a CPU it grows by doubling. On an accelerator it claims its memory at once."""
        if place == len(self._stores):
            self._stores.append(like[:0])
        if len(old := self._stores[place]) < slots:
            size = max(2 * len(old), slots, FIRST_SLOTS) if like.is_cpu else self._capacity
            self._stores[place] = like.new_empty(min(size, self._capacity), *like.shape[1:])
            self._stores[place][: len(old)] = old
        return self._stores[place]


class PlainRunner:
    """For models that the tree cannot serve: each sequence alone, with the model's own cache."""

    def __init__(self, model: LanguageModel) -> None:
        self.tokens_computed = 0
        self._model = model
        accepted = inspect.signature(model.net.forward).parameters
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in accepted), None)
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self.reset()

    def reset(self) -> None:
        self._tokens: dict[int, Sequence[int]] = {}
        self._caches: dict[int, dict[str, Any]] = {}

    def extend(self, owner: int, tokens: Sequence[int]) -> bool:
        self._tokens[owner] = tokens
        return owner in self._caches or len(self._tokens) <= PLAIN_BATCH

    def release(self, owner: int) -> None:
        self._tokens.pop(owner, None)
        self._caches.pop(owner, None)

    def run(self, owners: Sequence[int], images: Sequence[Image]) -> tuple[dict[int, int], Tensor]:
        logits = []
        for owner in owners:
            cache = self._caches.get(owner, {})
            tokens = self._tokens[owner][-1:] if cache else self._tokens[owner]
            inputs = self._model.tensor(tokens)[None]
            output = self._model.net(input_ids=inputs, use_cache=True, **cache, **self._last_only)
            name = self._cache_name
            self._caches[owner] = {name: output[name]} if name and name in output else {}
            self.tokens_computed += len(tokens)
            logits.append(output.logits[0, -1].float())
        return {owner: row for row, owner in enumerate(owners)}, torch.stack(logits)
