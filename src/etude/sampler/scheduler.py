"""Continuous batching: which requests run in the next step, and which are preempted.

Any thread may append to a scheduler's `inbox`. All else belongs to the thread that steps the
engine.
"""

import random
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from etude.core.engines import Request, Sample
from etude.model.lora_batch import AdapterFactors
from etude.sampler.guide import Guide

NO_ADAPTER = AdapterFactors()


@dataclass(eq=False)
class RunningRequest:
    """A request's state, from when it is submitted until its reply ends."""

    request: Request
    tokens: list[int]
    """The context, and then the reply so far."""
    rng: random.Random
    """One number is drawn from it for each token, so a reply does not depend on its batch."""
    sample: Sample = field(default_factory=Sample)
    future: Future[Sample] = field(default_factory=Future)
    routes: list[NDArray[np.int16]] = field(default_factory=list)
    """What will be the sample's, noted at each step, since an update would compute others."""
    adapter: AdapterFactors = NO_ADAPTER
    """For a model of `MultiLoRA` layers. Requests share a prefix only if this is one object."""
    guide: Guide | None = None

    @property
    def remaining(self) -> int:
        """How many more tokens the reply may have."""
        return self.request.sampling.max_tokens - len(self.sample.tokens)


class SampledTokens(NamedTuple):
    """A request's next tokens. Any that come after a stop are dropped."""

    running: RunningRequest
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]]
    candidates: Sequence[Sequence[int]]


class Runner(Protocol):
    """A sampler's back end. It owns the KV cache, and runs prefill and decoding over it."""

    tokens_computed: int
    capacity: int
    """The KV cache's size in tokens. A change takes effect at `reset`."""

    @property
    def kernels(self) -> Mapping[str, str]:
        """Which path each part takes, for the run's record."""

    def allocate(self, running: RunningRequest) -> bool:
        """Reserve KV slots for the request's next step. After False, the caller releases it."""

    def release(self, running: RunningRequest) -> None:
        """Free the request's slots. What they hold stays cached until it is evicted."""

    def run(self, batch: Sequence[RunningRequest]) -> list[SampledTokens]:
        """Run one step. A request gets no token until its whole context has been prefilled."""

    def routes(self, running: RunningRequest, start: int, end: int) -> NDArray[np.int16]:
        """The routes of a request's tokens that have been computed, if the model has any."""

    def reset(self, keep_memory: bool = False) -> None:
        """Forget every request and the KV cache. The model's weights may then change or move."""


class Scheduler:
    """Admits the oldest requests first, and preempts the youngest when the KV cache is full."""

    def __init__(self, runner: Runner, max_batch: int) -> None:
        self.inbox: deque[list[RunningRequest]] = deque()
        self.running: list[RunningRequest] = []
        self._waiting: deque[RunningRequest] = deque()
        self._runner = runner
        self.max_batch = max_batch
        self._cache_full = False  # nothing is admitted until a request ends

    def schedule(self) -> None:
        """Decide `running` for the next step, and reserve its KV slots."""
        self._drain_inbox()
        self._extend_running()
        self._admit_waiting()

    def preempt_all(self) -> None:
        """Send every running request back to wait, because the runner is being reset."""
        self._waiting.extendleft(reversed(self.running))
        self.running = []
        self._cache_full = False

    def _drain_inbox(self) -> None:
        while self.inbox:
            for new in self.inbox.popleft():
                if new.request.priority:
                    self._waiting.appendleft(new)
                else:
                    self._waiting.append(new)

    def _extend_running(self) -> None:
        unfinished: deque[RunningRequest] = deque()
        for running in self.running:
            if running.future.done():
                self._runner.release(running)
                self._cache_full = False
            else:
                unfinished.append(running)
        self.running = []
        while unfinished:
            if self._runner.allocate(unfinished[0]):
                self.running.append(unfinished.popleft())
            else:
                self._preempt(unfinished.pop())

    def _admit_waiting(self) -> None:
        while self._waiting and len(self.running) < self.max_batch:
            if self._cache_full and self.running:
                break
            oldest = self._waiting.popleft()
            if oldest.future.done():  # cancelled, or finished just before an update
                continue
            if self._runner.allocate(oldest):
                self.running.append(oldest)
            else:
                self._preempt(oldest)

    def _preempt(self, running: RunningRequest) -> None:
        self._runner.release(running)
        self._waiting.appendleft(running)
        self._cache_full = True
