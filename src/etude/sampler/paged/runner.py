"""The CUDA runner. A step prefills the requests that have joined, and then decodes a burst.

A sequence's slot table is uploaded when it joins, and after that the device only appends to it.
The last token of a context is left to the first decode step, so prefill makes no logits.

A hybrid's burst reads each sequence's state from one row and writes it to another. A reply that
stops within the burst has gone past its end, so the earlier row is what its next turn starts from.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from etude.core.tree import Ints, TokenTree, prefix_order
from etude.model.language_model import LanguageModel
from etude.model.lora_batch import AdapterRuns, adapted_scan, applying
from etude.model.scan import Scan
from etude.optim import devices
from etude.sampler.paged import decoder
from etude.sampler.paged.attention import attending
from etude.sampler.paged.eager import EagerSampling
from etude.sampler.paged.kernels import PagedBatch, Tiles
from etude.sampler.paged.kv_cache import SCRATCH_ROW, SCRATCH_SLOT, KVCache, RadixCache, RadixNode
from etude.sampler.paged.tiles import plan_decode, plan_prefill
from etude.sampler.routes import RouteCache
from etude.sampler.scheduler import RunningRequest, SampledTokens
from etude.sampler.states import SCRATCH_STATE, CacheBudget, StateCache

PREFILL_TOKENS, MIN_PREFILL_TOKENS = 8192, 128
PLAN_BURSTS = 8
"""A plan is made again after this many, so that tails that have grown are split."""


@dataclass
class _Sequence:
    """Where a running request lies in the KV cache."""

    node: RadixNode
    """The pinned end of what it may share: its context when it joined, without the last token."""
    prefix: int
    """How many tokens that is."""
    slots: Ints
    """By position. Those from `prefix` to `allocated` are its own."""
    allocated: int
    table_row: int


class _Prefill(NamedTuple):
    """A range of a request's context that is still to be prefilled."""

    running: RunningRequest
    start: int
    end: int


class PagedRunner:
    """A runner over the paged KV cache, with chunked prefill and bursts of decode steps."""

    def __init__(self, model: LanguageModel, capacity: int, budget: CacheBudget) -> None:
        self.tokens_computed = 0
        self.model, self.capacity = model, capacity
        self._budget = budget
        self._cache = KVCache(model, budget)
        self._routes = RouteCache(model)
        self.decoder = decoder.Decoder(model, self._cache, self._routes, budget.max_batch)
        self.compiled = False
        self.reset()

    @property
    def kernels(self) -> dict[str, str]:
        return {
            "sampler": "paged",
            "sampler_layers": "compiled" if self.compiled else "eager",
            "decode": "graphs" if self.decoder.uses_graphs else "eager",
        }

    def reset(self, keep_memory: bool = False) -> None:
        if not keep_memory:
            self._cache.free()
        self._radix: RadixCache | None = None
        self._states: StateCache | None = None
        self._sequences: dict[RunningRequest, _Sequence] = {}
        self._free_rows = list(range(self._budget.max_batch, SCRATCH_ROW, -1))
        self._prefills: deque[_Prefill] = deque()
        self._prefill_tokens = PREFILL_TOKENS
        self._order: list[RunningRequest] = []
        self._plan_expires = 0

    def allocate(self, running: RunningRequest) -> bool:
        radix = self._radix or self._open_cache()
        sequence = self._sequences.get(running)
        if sequence is None:
            return self._admit(radix, running)
        end = _burst_end(running)
        slots = self._take(radix, end - sequence.allocated)
        if slots is None:
            return False
        sequence.slots[sequence.allocated : end] = slots
        sequence.allocated = end
        return True

    def release(self, running: RunningRequest) -> None:
        sequence = self._sequences.pop(running, None)
        if sequence is None or self._radix is None:
            return
        start, end = sequence.prefix, len(running.tokens) - 1
        written = np.array(running.tokens[start:end], dtype=np.int64)
        if self._states:
            self._states.keep(sequence.slots[:end])
        self._radix.insert(sequence.node, written, sequence.slots[start:end])
        self._radix.release(sequence.slots[end : sequence.allocated])
        self._radix.unpin(sequence.node)
        self._free_rows.append(sequence.table_row)
        self._plan_expires = 0

    def routes(self, running: RunningRequest, start: int, end: int) -> NDArray[np.int16]:
        return self._routes[self._sequences[running].slots[start:end]]

    def run(
        self, batch: Sequence[RunningRequest], bucket: int | None = None
    ) -> list[SampledTokens]:
        """Prefill, then decode a burst. By default in the smallest bucket that holds the batch."""
        if self._states:
            self._prefill_states(self._states, batch)
        while self._prefills:
            self._prefill_chunk()
        if self._plan_expires <= 0:
            self._plan(batch)
        self._plan_expires -= 1
        return self._decode(self._order, bucket)

    def _open_cache(self) -> RadixCache:
        self._cache.allocate(self.capacity)
        self.decoder.drop_stale_graphs()
        capacity = self._cache.capacity
        self._routes.allocate(capacity)
        if self.model.mixer_states:
            count = self._budget.states(capacity)
            self._states = StateCache(self.model, self._cache.states, capacity, count)
        self._radix = RadixCache(capacity)
        return self._radix

    def _take(self, radix: RadixCache, count: int) -> Ints | None:
        slots = radix.take(count)
        if self._states and slots is not None:
            self._states.forget(slots)
        return slots

    def _admit(self, radix: RadixCache, running: RunningRequest) -> bool:
        """Give a new request slots. Its context enters the tree now, for its group to share."""
        if self._states and len(self._sequences) >= self._states.max_running:
            return False
        context = np.array(running.tokens[:-1], dtype=np.int64)
        end = _burst_end(running)
        cached_node, cached = radix.match(radix.root_of(running.adapter), context)
        radix.pin(cached_node)
        fresh = self._take(radix, end - len(cached))
        if fresh is not None:
            slots = np.zeros(len(context) + running.remaining, dtype=np.int64)
            slots[:end] = np.concatenate([cached, fresh])
            new = slice(len(cached), len(context))
            node = radix.insert(cached_node, context[new], slots[new])
            radix.pin(node)
            row = self._free_rows.pop()
            table = self._cache.table
            table[row, : len(context)] = devices.upload(slots[: len(context)], table.device)
            self._sequences[running] = _Sequence(node, len(context), slots, end, row)
            if self._states:  # where it leaves the cached tree, and where its context ends
                self._states.want([*cached[-1:], *slots[: len(context)][-1:]])
            elif new.start < new.stop:
                self._prefills.append(_Prefill(running, new.start, new.stop))
            self._plan_expires = 0
        radix.unpin(cached_node)
        return fresh is not None

    def _prefill_chunk(self) -> None:
        """Prefill one chunk, oldest first, since a later context may build on an earlier one."""
        chunk = []
        budget = self._prefill_tokens
        for span in self._prefills:
            chunk.append(span._replace(end=min(span.end, span.start + budget)))
            budget -= chunk[-1].end - span.start
            if not budget:
                break
        if not self._try_prefill(chunk):
            return
        for done in chunk:
            span = self._prefills.popleft()
            if done.end < span.end:
                self._prefills.appendleft(span._replace(start=done.end))

    def _prefill_states(self, states: StateCache, batch: Sequence[RunningRequest]) -> None:
        """Prefill a hybrid, until each request has the state before its last token."""
        paths = [self._sequences[r].slots[: len(r.tokens) - 1] for r in batch]
        while True:
            states.hold(paths)
            spans, saved = states.plan(paths, self._prefill_tokens)
            if not spans:
                return
            slots = np.concatenate([paths[number][start:end] for number, start, end in spans])
            chunk = [_Prefill(batch[number], start, end) for number, start, end in spans]
            if not self._try_prefill(chunk, states.scan(paths, spans, saved, slots)):
                states.drop(saved)

    def _try_prefill(self, chunk: Sequence[_Prefill], scan: Scan | None = None) -> bool:
        """False if memory ran out. Chunks are then smaller."""
        try:
            self._prefill(chunk, scan)
        except torch.OutOfMemoryError:
            if self._prefill_tokens <= MIN_PREFILL_TOKENS:
                raise
            self._prefill_tokens //= 2
            return False
        self.tokens_computed += sum(span.end - span.start for span in chunk)
        return True

    def _prefill(self, chunk: Sequence[_Prefill], scan: Scan | None) -> None:
        model, cache = self.model, self._cache
        sequences = [self._sequences[span.running] for span in chunk]
        tokens = np.concatenate([span.running.tokens[span.start : span.end] for span in chunk])
        positions = np.concatenate([np.arange(span.start, span.end) for span in chunk])
        slots = [s.slots[span.start : span.end] for s, span in zip(sequences, chunk, strict=True)]
        rows = [sequence.table_row for sequence in sequences]
        tiles = plan_prefill(rows, list(map(len, slots)), self.decoder.tile_width)
        work = Tiles(
            devices.upload(np.array(tiles, np.int32), model.device), self.decoder.wide_rows
        )
        batch = PagedBatch(
            cache.addresses,
            cache.table,
            model.tensor(np.concatenate(slots)),
            model.tensor(positions),
            (work,),
            parts=model.tensor(np.ones_like(positions)),
            max_parts=1,
        )
        images = [image for span in chunk for image in span.running.request.images]
        if images and model.vision and model.vision.uses_mrope:
            parts = [self._coordinates(span.running, span.start, span.end) for span in chunk]
            positions = np.concatenate(parts, 1)
        keep_routes = partial(self._routes.put, np.concatenate(slots))
        adapters, sizes = [span.running.adapter for span in chunk], list(map(len, slots))
        if len(set(adapters)) > 1:
            scan = adapted_scan(scan, adapters, sizes)
        with (
            attending(batch) as attention,
            applying(AdapterRuns(adapters, sizes)),
            self._routes.recording(keep_routes),
        ):
            model.hidden_states(tokens, positions, attention, images, scan)

    def _coordinates(self, running: RunningRequest, start: int, end: int) -> Ints:
        """The M-RoPE coordinates [3, N] of a request's positions, which may pass its last token."""
        positions = np.arange(start, end)
        if images := running.request.images:
            tree = TokenTree.of([running.tokens + [0] * (end - len(running.tokens))])
            positions = self.model.rope_positions(tree, images)[..., start:end]
        return np.broadcast_to(positions, (3, end - start))

    def _plan(self, batch: Sequence[RunningRequest]) -> None:
        """Make neighbours of those who share a prefix, and cut the batch into tiles."""
        sequences = [self._sequences[running] for running in batch]
        prefixes = [sequence.slots[: sequence.prefix] for sequence in sequences]
        order = prefix_order(prefixes)
        self._order = [batch[i] for i in order]
        self._plan_expires = PLAN_BURSTS
        plan = plan_decode(
            [prefixes[i] for i in order],
            [len(batch[i].tokens) for i in order],
            [sequences[i].table_row for i in order],
            self.decoder.tile_width,
        )
        self.decoder.set_plan(plan)

    def _decode(self, batch: Sequence[RunningRequest], bucket: int | None) -> list[SampledTokens]:
        model = self.model
        steps = [min(decoder.BURST, running.remaining) for running in batch]
        eager_sampling = EagerSampling(model, self.decoder, batch, steps)
        burst = self._burst(batch, steps, eager_sampling.addresses)
        if model.vision and burst.tokens.min() < 0:
            images = [image for running in batch for image in running.request.images]
            table = model.net.get_input_embeddings()
            self.decoder.patches[: len(batch)] = model.vision.embed(table, burst.tokens, images)
        self.decoder.set_adapters([running.adapter for running in batch])
        self.decoder.begin(burst, bucket)
        for step in range(max(steps)):
            self.decoder.step()
            eager_sampling.after(step)
        tokens, logprobs = self.decoder.results(max(steps))
        tops, kept = eager_sampling.top_logprobs(), eager_sampling.candidates()
        if self._routes.shape:
            self._routes.put(burst.slots[: max(steps)], self.decoder.routes(max(steps)))
        self.tokens_computed += sum(steps)
        return [
            SampledTokens(
                running, tokens[i][:n], logprobs[i][:n], tops.get(i, [])[:n], kept.get(i, [])[:n]
            )
            for i, (running, n) in enumerate(zip(batch, steps, strict=True))
        ]

    def _burst(
        self, batch: Sequence[RunningRequest], steps: Sequence[int], logit_copies: Ints
    ) -> decoder.Burst:
        positions = np.array([len(running.tokens) - 1 for running in batch])
        slots = np.full((decoder.BURST, len(batch)), SCRATCH_SLOT)
        uniforms = np.zeros((decoder.BURST, len(batch)))
        for i, (running, count) in enumerate(zip(batch, steps, strict=True)):
            slots[:count, i] = self._sequences[running].slots[positions[i] : positions[i] + count]
            uniforms[:count, i] = [running.rng.random() for _ in range(count)]
        coordinates = None
        if self.model.vision and self.model.vision.uses_mrope:
            spans = map(self._coordinates, batch, positions, positions + decoder.BURST)
            coordinates = np.stack([span.T for span in spans], 2)
        return decoder.Burst(
            np.array([running.tokens[-1] for running in batch]),
            positions,
            positions + np.array(steps) - 1,
            np.array([self._sequences[running].table_row for running in batch]),
            logit_copies,
            np.array([r.request.sampling.temperature for r in batch], dtype=np.float32),
            slots,
            uniforms,
            self._state_rows(self._states, batch, steps) if self._states else None,
            coordinates,
        )

    def _state_rows(
        self, states: StateCache, batch: Sequence[RunningRequest], steps: Sequence[int]
    ) -> Ints:
        rows = np.full((decoder.BURST, 2, len(batch)), SCRATCH_STATE)
        for i, (running, count) in enumerate(zip(batch, steps, strict=True)):
            slots, done = self._sequences[running].slots, len(running.tokens) - 1
            rows[:count, :, i] = states.take(int(slots[done + count - 1]))
            rows[0, 0, i] = states.row_after(slots[:done])
        return rows


def _burst_end(running: RunningRequest) -> int:
    """How many slots a request has filled once its next burst is over."""
    return len(running.tokens) - 1 + min(decoder.BURST, running.remaining)
