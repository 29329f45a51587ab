"""The built-in sampler: continuous batching over a runner.

Any thread may submit. The engine has no thread of its own: a `Driver` calls `step`.
"""

import asyncio
import copy
import itertools
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from etude.core.engines import Request, Sample
from etude.core.errors import InputError
from etude.model.language_model import LanguageModel
from etude.model.linear import Packs, pack_for_decoding
from etude.sampler.config import SamplerConfig
from etude.sampler.draw import Draw, draw_tokens, likeliest
from etude.sampler.runners import PlainRunner, Runner, TreeRunner

CPU_CACHE_BYTES = 0.5e9
MAX_CACHE_TOKENS = 1 << 21


@dataclass
class _Sequence:
    id: int
    request: Request
    tokens: list[int]
    random: random.Random
    sample: Sample = field(default_factory=Sample)
    future: Future[Sample] = field(default_factory=Future)


class Engine:
    """Samples from a twin of `model`: call `update` when that changes.

    The twin shares the model's storage, unless `own_weights` lets it sample while the model learns.
    """

    def __init__(
        self,
        model: LanguageModel,
        config: SamplerConfig,
        max_context: int,
        decode: Callable[[Sequence[int]], str],
        own_weights: bool = False,
        packs: Packs | None = None,
    ) -> None:
        twin = model.twin(snapshot=own_weights)
        pairs = zip(twin.net.parameters(), model.net.parameters(), strict=True)
        self._copies = [(ours, its) for ours, its in pairs if own_weights and its.requires_grad]
        self.twin, self.device, self._packed = twin, twin.device, pack_for_decoding(twin, packs)
        self._whole, self.dtype = True, twin.head.weight.dtype
        trained = sorted(name for name, p in model.net.named_parameters() if p.requires_grad)
        self.moving = {name: twin.net.get_parameter(name) for name in trained}
        """What an update may change, in the order that a learner sends it."""
        self._capacity = _capacity(twin, config, max_context) if twin.shares else 0
        self.wake = threading.Event()
        """Set when there is new work."""
        self._max_batch, self._max_context, self._decode = config.max_batch, max_context, decode
        self._vocabulary = len(model.net.get_input_embeddings().weight)
        self._ids = itertools.count()
        self.version = 0
        self._begin()

    def _begin(self) -> None:
        twin = self.twin
        self._runner: Runner = (
            TreeRunner(twin, self._capacity) if twin.shares else PlainRunner(twin)
        )
        self._inbox: deque[list[_Sequence]] = deque()
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._full = False  # nothing is admitted until a sequence ends
        self._stepping = threading.Lock()

    def sibling(self) -> "Engine":
        """Over the same twin, with a cache and requests of its own."""
        other = copy.copy(self)
        other._begin()
        return other

    @property
    def tokens_computed(self) -> int:
        return self._runner.tokens_computed

    def counters(self) -> dict[str, float]:
        seen = {"images_encoded": vision.encoded} if (vision := self.twin.vision) else {}
        return {"tokens_sampler": self.tokens_computed, **seen}

    def submit(
        self, requests: Sequence[Request], into: Sequence[Sample] = ()
    ) -> list[Future[Sample]]:
        """A caller that watches its samples grow gives them as `into`."""
        for request in requests:
            request.check(self._max_context, self._vocabulary)
        batch = [
            _Sequence(next(self._ids), r, list(r.context), random.Random(r.seed)) for r in requests
        ]
        for sequence, sample in zip(batch, into, strict=False):
            sequence.sample = sample
        self._inbox.append(batch)
        self.wake.set()
        return [sequence.future for sequence in batch]

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return await asyncio.gather(*map(asyncio.wrap_future, self.submit(requests)))

    def update(self, version: int, weights: Iterable[tuple[str, Tensor]] | None = None) -> None:
        """Replies under way go on, from a context that is computed again with the new weights.

        By default those are the model's. If `weights` breaks off, nothing is sampled until a whole
        update has come.
        """
        with self._stepping:
            self._forget()
            if self.twin.device != self.device:
                self.twin.to(self.device)
            whole, self._whole = self._whole or weights is not None, False
            for ours, its in self._copies:
                ours.copy_(its.detach())
            for name, weight in weights or ():
                self.moving[name].copy_(weight)
            self._whole, self.version = whole, version

    def rest(self, with_weights: bool = False) -> None:
        """`with_weights` moves a GPU's to the host too. They must be the engine's own."""
        with self._stepping:
            self._forget()
            if self.device.type == "cuda":
                if with_weights:
                    self.twin.cpu()
                torch.cuda.empty_cache()

    def drop_cache(self) -> None:
        """Replies under way go on, from a context that is computed again."""
        self._waiting.extendleft(reversed(self._running))
        self._running, self._full = [], False
        self._runner.reset()

    def _forget(self) -> None:
        self.drop_cache()
        for layer in self._packed:
            layer.forget()

    @torch.inference_mode()
    def step(self) -> bool:
        """Advance every running sequence. False if there was nothing to do."""
        with self._stepping:
            if self._whole:
                self._schedule()
            if not self._running:
                return False
            images = [image for sequence in self._running for image in sequence.request.images]
            rows, logits = self._runner.run([sequence.id for sequence in self._running], images)
            ready = [sequence for sequence in self._running if sequence.id in rows]
            draws = [Draw(rows[s.id], s.request.sampling, s.random.random()) for s in ready]
            for sequence, (token, logprob) in zip(ready, draw_tokens(logits, draws), strict=True):
                if (sampling := sequence.request.sampling).alternatives:
                    sequence.sample.alternatives.append(
                        likeliest(logits[rows[sequence.id]], sampling)
                    )
                self._append(sequence, token, logprob)
            return True

    def _schedule(self) -> None:
        """Oldest first. When the cache is full, the youngest go back to wait."""
        while self._inbox:
            for sequence in self._inbox.popleft():
                (self._waiting.appendleft if sequence.request.urgent else self._waiting.append)(
                    sequence
                )
        queue = deque(sequence for sequence in self._running if not self._retire(sequence))
        self._running = []
        while queue:
            if self._runner.extend(queue[0].id, queue[0].tokens):
                self._running.append(queue.popleft())
            else:
                self._defer(queue.pop())
        while self._waiting and len(self._running) < self._max_batch:
            if self._full and self._running:
                break
            sequence = self._waiting.popleft()
            if sequence.future.done():  # given up, or finished just before an update
                continue
            if self._runner.extend(sequence.id, sequence.tokens):
                self._running.append(sequence)
            else:
                self._defer(sequence)

    def _retire(self, sequence: _Sequence) -> bool:
        if sequence.future.done():
            self._runner.release(sequence.id)
            self._full = False
        return sequence.future.done()

    def _defer(self, sequence: _Sequence) -> None:
        self._runner.release(sequence.id)
        self._waiting.appendleft(sequence)
        self._full = True

    def _append(self, sequence: _Sequence, token: int, logprob: float) -> None:
        sample, sampling = sequence.sample, sequence.request.sampling
        sequence.tokens.append(token)
        sample.tokens.append(token)
        sample.logprobs.append(logprob)
        sample.versions.append(self.version)
        if token in sampling.stop_ids or self._ends_with(sample.tokens, sampling.stop):
            sample.finish = "stop"
        if sample.finish == "stop" or len(sample.tokens) == sampling.max_tokens:
            with suppress(InvalidStateError):  # its caller has given up
                sequence.future.set_result(sample)

    def _ends_with(self, tokens: list[int], stops: Sequence[str]) -> bool:
        if not stops:
            return False
        # A token is at least a byte. The spare ones keep a leading space from being dropped.
        tail = self._decode(tokens[-max(len(stop.encode()) for stop in stops) - 2 :])
        return any(stop in tail for stop in stops)


def _capacity(model: LanguageModel, config: SamplerConfig, max_context: int) -> int:
    """The cache's size in tokens: always enough for one sequence, so the oldest can finish."""
    if config.cache_gb is None:
        on_cuda = model.device.type == "cuda"
        room = torch.cuda.mem_get_info(model.device)[0] / 5 if on_cuda else CPU_CACHE_BYTES
        return max(min(int(room / model.cache_bytes), MAX_CACHE_TOKENS), max_context)
    tokens = int(config.cache_gb * 1e9 / model.cache_bytes)
    if tokens < max_context:
        raise InputError(
            f"sampler.cache_gb = {config.cache_gb} holds {tokens} tokens, but one context may have "
            f"{max_context}. Raise it, or lower rollout.max_context."
        )
    return tokens
