"""The decode step: run the layers, sample a token and feed it back, without a host sync.

A step reads and writes only buffers that never move, so it is one CUDA graph for each batch bucket.
The host fills the buffers, replays the graph for a burst of steps, and then reads the tokens.
With requests of several adapters, there is a graph for each bucket and number of the bank's pages.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.core.tree import Ints
from etude.model.cuda import checks
from etude.model.language_model import LanguageModel
from etude.model.lora_batch import AdapterFactors, RowAdapters, applying
from etude.model.scan import DecodeScan
from etude.optim import devices, graphs
from etude.sampler.adapter_bank import AdapterBank
from etude.sampler.paged.attention import attending
from etude.sampler.paged.kernels import PagedBatch, Tiles
from etude.sampler.paged.kv_cache import KVCache
from etude.sampler.paged.sampling import draw
from etude.sampler.paged.tiles import MAX_PARTS, DecodePlan, Tile, max_tiles
from etude.sampler.routes import RouteCache

BURST = 16
"""Steps between two looks by the host. A reply that stops wastes the rest of its burst."""
MIN_BUCKET = 8
WIDE_ROWS, NARROW_ROWS = 64, 16
"""The rows of a tile for shared keys, and for a sequence's own. 16 is a tensor core's least."""


class Burst(NamedTuple):
    """One burst's inputs, for B sequences. Those of shape [BURST, B] have a row for each step."""

    tokens: Ints
    positions: Ints
    last_positions: Ints
    """A sequence that reaches its limit within the burst stays here, and writes to scratch."""
    table_rows: Ints
    logit_copies: Ints
    """The address that each step copies a sequence's logits to, or 0."""
    temperatures: NDArray[np.float32]
    slots: Ints
    uniforms: NDArray[np.float64]
    state_rows: Ints | None = None
    """For a hybrid, [BURST, 2, B]: the row of states that each step reads, and that it writes."""
    coordinates: Ints | None = None
    """For M-RoPE, [BURST, 3, B]."""


def buckets(max_batch: int) -> list[int]:
    """The batch sizes that have a graph. A batch is padded to the next."""
    sizes = [MIN_BUCKET]
    while sizes[-1] < max_batch:
        size = sizes[-1]
        if size < 128:
            sizes.append(size + min(size, 16))
        else:
            sizes.append(size + (32 if size < 512 else 128))
    return sizes


class Decoder:
    """Holds the fixed buffers of the decode step, and a CUDA graph of it for each batch bucket."""

    def __init__(
        self, model: LanguageModel, cache: KVCache, routes: RouteCache, max_batch: int
    ) -> None:
        self._model, self._cache, self._route_cache = model, cache, routes
        self.buckets = buckets(max_batch)
        self.uses_graphs = False
        self._pool: graphs.GraphPool | None = None
        self._graphs: dict[tuple[int, int], Callable[[], None]] = {}
        """By bucket, and by how many of the bank's pages it reads."""
        self._weights: list[int] = []

        group = max(layer.heads // layer.kv_heads for layer in model.attention_layers)
        min_rows = 1 << (group - 1).bit_length()
        self.wide_rows, self.narrow_rows = max(WIDE_ROWS, min_rows), max(NARROW_ROWS, min_rows)
        self.tile_width = self.wide_rows // group
        """How many queries read a prefix together."""

        max_size = self.buckets[-1]
        weight = model.head.weight
        integers = partial(torch.zeros, dtype=torch.int64, device=model.device)
        floats = partial(torch.zeros, dtype=torch.float32, device=model.device)
        self._inputs = {name: integers(max_size) for name in Burst._fields[:5]} | {
            "temperatures": floats(max_size),
            "slots": integers(BURST, max_size),
            "uniforms": floats(BURST, max_size, dtype=torch.float64),
            "state_rows": integers(BURST, 2, max_size),
            "coordinates": integers(BURST, 3, max_size),
        }
        self._shared, self._private = (
            integers(max_tiles(max_size), len(Tile._fields), dtype=torch.int32) for _ in range(2)
        )
        self._parts, self._step = integers(max_size), integers(1)
        self._drawn, self._logprobs = integers(BURST, max_size), floats(BURST, max_size)
        self._routes = integers(BURST, max_size, *(routes.shape or (0,)), dtype=torch.int16)
        self.states = weight.new_zeros(max_size, weight.shape[1])
        """The last step's final hidden states."""
        table = model.net.get_input_embeddings().weight
        self.patches = table.new_zeros(max_size if model.vision else 0, table.shape[1])
        """The embeddings of input tokens that are an image's patches."""
        self._bank = AdapterBank(model)
        self._page_mask = integers(max_size, 0, dtype=torch.bool)
        self._size, self._bucket, self._pages = 0, self.buckets[0], 0

    def drop_stale_graphs(self) -> None:
        """Drop the graphs if the weights' addresses have changed, as by a move."""
        weights = [t.data_ptr() for t in (*self._model.parameters(), *self._model.buffers())]
        if weights != self._weights:
            self._weights = weights
            self._graphs = {}
            self._pool = None

    def set_plan(self, plan: DecodePlan) -> None:
        for buffer, tiles in ((self._shared, plan.shared), (self._private, plan.private)):
            padded = np.zeros(buffer.shape, dtype=np.int32)
            padded[: len(tiles)] = np.reshape(tiles, (-1, len(Tile._fields)))
            buffer.copy_(devices.upload(padded, buffer.device))
        self._fill(self._parts, plan.parts)

    def set_adapters(self, adapters: Sequence[AdapterFactors]) -> None:
        """Say which adapter each sequence of the next burst takes."""
        self._pages = 0
        if not any(adapter.rank for adapter in adapters):
            return
        capacity = self._bank.capacity
        try:
            mask = self._bank.page_mask(adapters)
        finally:
            if self._bank.capacity != capacity:  # its tensors have moved
                self._graphs = {key: graph for key, graph in self._graphs.items() if not key[1]}
                self._pool = self._pool if self._graphs else None
                self._page_mask = self._page_mask.new_ones(self.buckets[-1], self._bank.capacity)
        self._pages = mask.shape[1]
        padded = np.pad(mask, ((0, self.buckets[-1] - len(mask)), (0, 0)), "edge")
        self._page_mask[:, : self._pages] = devices.upload(padded, self._model.device)

    def begin(self, burst: Burst, bucket: int | None = None) -> None:
        """Upload a burst's inputs, and choose the bucket that runs it."""
        self._size = len(burst.tokens)
        # A graph that exists is better than a smaller one that would have to be captured.
        captured = sorted(size for size, pages in self._graphs if pages == self._pages)
        sizes = [*captured, *self.buckets] if self.uses_graphs else self.buckets
        self._bucket = bucket or next(size for size in sizes if size >= self._size)
        for name, values in burst._asdict().items():
            if values is not None:
                self._fill(self._inputs[name], values)
        self._step.zero_()
        if self.uses_graphs and (self._bucket, self._pages) not in self._graphs:
            self.uses_graphs = checks.passes("CUDA graphs", self._capture)

    def step(self) -> None:
        if self.uses_graphs:
            self._graphs[self._bucket, self._pages]()
        else:
            self._run(self._bucket)

    def redraw(self, step: int, rows: Tensor, logits: Tensor, temperature: float) -> None:
        """Replace these rows' newest tokens by draws from `logits`."""
        inputs = self._inputs
        uniforms = inputs["uniforms"][step].index_select(0, rows)
        tokens, logprobs = draw(logits, logits.new_full((len(rows),), temperature), uniforms)
        inputs["tokens"].index_copy_(0, rows, tokens)
        self._drawn[step].index_copy_(0, rows, tokens)
        self._logprobs[step].index_copy_(0, rows, logprobs)

    def newest(self, rows: Tensor) -> Callable[[], list[int]]:
        """Send these rows' newest tokens to the host, which can read them during the next step."""
        return devices.download(self._inputs["tokens"].index_select(0, rows))

    def results(self, steps: int) -> tuple[list[list[int]], list[list[float]]]:
        """Each sequence's tokens and log-probs. This is where the host waits for the device."""
        both = torch.stack([self._drawn.double(), self._logprobs.double()]).cpu()
        tokens, logprobs = both[:, :steps, : self._size].mT
        return tokens.long().tolist(), logprobs.tolist()

    def routes(self, steps: int) -> Tensor:
        """The burst's routes [steps, B, layers, k]."""
        return self._routes[:steps, : self._size]

    def _adapters(self, rows: slice) -> RowAdapters | None:
        return self._bank.masked(self._page_mask[rows, : self._pages]) if self._pages else None

    def _run(self, size: int) -> None:
        model, cache, step = self._model, self._cache, self._step
        current = {name: buffer[..., :size] for name, buffer in self._inputs.items()}
        slots, uniforms = (current[name].index_select(0, step)[0] for name in ("slots", "uniforms"))
        tokens, positions = current["tokens"], current["positions"]
        places = current["table_rows"] * cache.table.shape[1] + positions
        cache.table.view(-1).index_copy_(0, places, slots.int())
        work = (
            Tiles(self._shared[: max_tiles(size)], self.wide_rows),
            Tiles(self._private[: max_tiles(size)], self.narrow_rows),
        )
        batch = PagedBatch(
            cache.addresses, cache.table, slots, positions, work, self._parts, MAX_PARTS
        )
        inputs = {"input_ids": tokens[None]}
        if model.vision:
            text = model.net.get_input_embeddings()(tokens.clamp(min=0))
            embeddings = torch.where(tokens[:, None] < 0, self.patches[:size], text)
            inputs = {"inputs_embeds": embeddings[None]}
        rope_positions, scan = positions, None
        if model.vision and model.vision.uses_mrope:
            rope_positions = current["coordinates"].index_select(0, step)[0]
        if model.mixer_states:
            scan = DecodeScan(cache.states, *current["state_rows"].index_select(0, step)[0])

        def keep_routes(routes: Tensor) -> None:
            self._routes[:, :size].index_copy_(0, step, routes[None])

        with applying(self._adapters(slice(size))):
            with attending(batch) as attention, self._route_cache.recording(keep_routes):
                states = model.run_layers(inputs, rope_positions, attention, scan)
            drawn, logprobs = draw(
                model.logits(states), current["temperatures"], uniforms, current["logit_copies"]
            )
        self.states[:size] = states
        self._drawn[:, :size].index_copy_(0, step, drawn[None])
        self._logprobs[:, :size].index_copy_(0, step, logprobs[None])
        tokens.copy_(drawn)
        positions.copy_(torch.minimum(positions + 1, current["last_positions"]))
        step.add_(1)

    def _capture(self) -> None:
        """Capture this bucket's graph, and compare its first step with the same one run eagerly."""
        run = partial(self._run, self._bucket)
        mutated = [self._inputs["tokens"], self._inputs["positions"], self._step]
        saved = [buffer.clone() for buffer in mutated]

        def rewind() -> None:
            for buffer, value in zip(mutated, saved, strict=True):
                buffer.copy_(value)

        def outcome(step: Callable[[], None]) -> Sequence[Tensor]:
            outputs = self.states[: self._size], self._logprobs[0, : self._size]
            for output in outputs:
                output.zero_()
            step()
            found = [output.nan_to_num(0, 0, 0) for output in outputs]  # the engine refuses those
            rewind()
            return found

        try:
            expected = outcome(run)
            self._pool = self._pool or graphs.GraphPool(self._model.device)
            replay = self._graphs[self._bucket, self._pages] = self._pool.capture(run, rewind)
            checks.require_close(outcome(replay), expected, self.states.dtype)
        finally:
            rewind()

    @staticmethod
    def _fill(buffer: Tensor, values: NDArray[Any]) -> None:
        """Upload values, padded with zeros, which name the scratch slot, table and state."""
        padded = np.zeros(buffer.shape, dtype=values.dtype)
        padded[..., : values.shape[-1]] = values
        buffer.copy_(devices.upload(padded, buffer.device))
