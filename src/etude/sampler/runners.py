"""The sampler's back-end interface, and two runners in plain torch that work on any device.

A runner owns the KV cache and the attention over it. `sampler.cpu` and `sampler.paged` are the
tuned ones.
"""

import inspect
import itertools
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from etude.core.images import Image
from etude.core.tree import Ints, TokenTree
from etude.model.attention.blocked import attend
from etude.model.attention.blocks import ACCELERATOR, Block, plan_blocks
from etude.model.attention.interface import Options
from etude.model.language_model import LanguageModel
from etude.sampler.kv_cache import ROOT, PrefixCache
from etude.sampler.request import RunningRequest, SampledTokens
from etude.sampler.sampling import draw_next

PLAIN_BATCH = 8

CachedAttention = Callable[[Tensor, Tensor, Tensor, Options], Tensor]
"""From a layer's queries, and its whole stores of keys and values, to its output."""


class Runner(Protocol):
    tokens_computed: int
    capacity: int
    """The KV cache's size in tokens. A change takes effect at `reset`."""

    @property
    def kernels(self) -> Mapping[str, str]:
        """Which path each part takes, for the run's record."""

    def allocate(self, request: RunningRequest) -> bool:
        """Make room for the request's next step. If there is none, the caller releases it."""

    def release(self, request: RunningRequest) -> None:
        """What it has computed stays in the cache, until the room is needed."""

    def run(self, requests: Sequence[RunningRequest]) -> list[SampledTokens]:
        """One step. A request gets no token until its whole context has been prefilled."""

    def reset(self, keep_memory: bool = False) -> None:
        """Forget every request and the cache. The model's weights may then change or move."""

    def sibling(self) -> "Runner":
        """Another over the same model, with a cache of its own."""


class TreeRunner:
    """Keeps keys, values and final states by prefix, so no prefix is computed twice."""

    kernels = {"sampler": "blocked"}
    costs = ACCELERATOR
    prefill_tokens = 8192

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self.tokens_computed = 0
        self.model, self.capacity = model, capacity
        self.reset()

    def sibling(self) -> Self:
        return type(self)(self.model, self.capacity)

    def reset(self, keep_memory: bool = False) -> None:
        self._stores: list[Tensor] = []  # in the order that one pass fills them
        self._cache = PrefixCache(self.capacity)
        self._paths: dict[RunningRequest, array[int]] = {}

    def allocate(self, request: RunningRequest) -> bool:
        path = self._paths.setdefault(request, array("q"))
        path.extend(self._cache.advance(path[-1] if path else ROOT, request.tokens[len(path) :]))
        return len(path) == len(request.tokens)

    def release(self, request: RunningRequest) -> None:
        if path := self._paths.pop(request, None):
            self._cache.release(path[-1])

    def run(self, requests: Sequence[RunningRequest]) -> list[SampledTokens]:
        computed = self._cache.computed
        pending, room = [], self.prefill_tokens
        for request in requests:
            if room and not computed[self._paths[request][-1]]:
                path = np.array(self._paths[request])
                start = int(computed[path].argmin())
                path = path[: start + room]
                pending.append((path, start))
                room -= len(path) - start
                computed[path] = True  # already, so that those who share it do not ask again
        if pending:
            self._compute(pending, [image for one in requests for image in one.request.images])
            self.tokens_computed += self.prefill_tokens - room
        tips = {r: self._paths[r][-1] for r in requests if computed[self._paths[r][-1]]}
        rows = {slot: row for row, slot in enumerate(dict.fromkeys(tips.values()))}
        states = self._stores[-1].index_select(0, self.model.tensor(list(rows)))
        return draw_next({r: rows[slot] for r, slot in tips.items()}, self.model.logits(states))

    def attention(self, blocks: Sequence[Block], paths: Sequence[Ints] | None) -> CachedAttention:
        """For one pass. In one that only decodes, `paths` has the slots that each query sees."""
        return lambda query, keys, values, options: attend(query, keys, values, blocks, options)

    def store_size(self, size: int, needed: int) -> int:
        """How many slots a store that is too small grows to."""
        return self.capacity

    def _compute(self, pending: Sequence[tuple[Ints, int]], images: Sequence[Image]) -> None:
        """Run the model over each path from its start on."""
        model = self.model
        tree = TokenTree.of([path for path, _ in pending])  # a tree of slots
        fresh = np.concatenate(
            [nodes[start:] for nodes, (_, start) in zip(tree.paths, pending, strict=True)]
        )
        queries = np.sort(fresh)
        blocks = plan_blocks(tree, queries, tree.tokens, self.costs, model.device)
        decodes = len(queries) == len(pending)
        cached = self.attention(
            blocks, [pending[i][0] for i in np.argsort(fresh)] if decodes else None
        )
        slots = model.tensor(tree.tokens[queries])
        places, needed = itertools.count(), int(tree.tokens.max()) + 1

        def store(rows: Tensor) -> Tensor:
            return self._store(next(places), rows, needed).index_copy_(0, slots, rows)

        def attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
            return cached(query, store(key), store(value), options)

        tokens = self._cache.tokens[tree.tokens[queries]]
        store(model.hidden(tokens, tree.positions[queries], attention, images))

    def _store(self, place: int, like: Tensor, slots: int) -> Tensor:
        if place == len(self._stores):
            self._stores.append(like[:0])
        if len(old := self._stores[place]) < slots:
            self._stores[place] = like.new_empty(self.store_size(len(old), slots), *like.shape[1:])
            self._stores[place][: len(old)] = old
        return self._stores[place]


class PlainRunner:
    """For models that the tree cannot serve: each sequence alone, with the model's own cache."""

    kernels = {"sampler": "unshared"}
    capacity = 0

    def __init__(self, model: LanguageModel) -> None:
        self.tokens_computed = 0
        self._model = model
        accepted = inspect.signature(model.net.forward).parameters
        names = ("cache", "past_key_values", "cache_params")
        self._cache_name = next((name for name in names if name in accepted), None)
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self.reset()

    def sibling(self) -> "PlainRunner":
        return PlainRunner(self._model)

    def reset(self, keep_memory: bool = False) -> None:
        self._caches: dict[RunningRequest, dict[str, Any]] = {}

    def allocate(self, request: RunningRequest) -> bool:
        self._caches.setdefault(request, {})
        return len(self._caches) <= PLAIN_BATCH

    def release(self, request: RunningRequest) -> None:
        self._caches.pop(request, None)

    def run(self, requests: Sequence[RunningRequest]) -> list[SampledTokens]:
        logits = []
        for request in requests:
            cache = self._caches[request]
            tokens = request.tokens[-1:] if cache else request.tokens
            inputs = self._model.tensor(tokens)[None]
            output = self._model.net(input_ids=inputs, use_cache=True, **cache, **self._last_only)
            name = self._cache_name
            self._caches[request] = {name: output[name]} if name and name in output else {}
            self.tokens_computed += len(tokens)
            logits.append(output.logits[0, -1].float())
        return draw_next({r: row for row, r in enumerate(requests)}, torch.stack(logits))
