"""Sampling for many LoRA adapters over one base model.

Each adapter has an engine with its own KV cache, and the engines take steps in turn. Any thread may
call `submit`. Only the model's main thread calls the other methods.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from etude.core.engines import Request, Sample
from etude.model.lora import Adapter
from etude.sampler.engine import Engine
from etude.service.models.adapter_swap import AdapterSwap

MAX_ACTIVE_ADAPTERS = 4
"""How many adapters have a KV cache at one time."""
TIME_SLICE_SECONDS = 20.0


@dataclass
class _QueuedRequest:
    adapter: Path | None
    requests: Sequence[Request]
    samples: list[Sample]
    done: Future[None] = field(default_factory=Future)
    futures: list[Future[Sample]] = field(default_factory=list)

    def finish(self, error: Exception | None = None) -> None:
        for future in self.futures:
            future.cancel()
        with suppress(InvalidStateError):  # Its caller has given up.
            if error:
                self.done.set_exception(error)
            else:
                self.done.set_result(None)


@dataclass
class _AdapterEngine:
    folder: Path | None
    """The adapter's, or None for the base model."""
    engine: Engine
    adapter: Adapter | None = None
    queued: list[_QueuedRequest] = field(default_factory=list)
    active_since: float = math.inf
    """When it was given a KV cache. Infinite while it has none."""
    last_used: float = 0.0


class MultiLoraScheduler:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._swap = AdapterSwap(engine.inference_model)
        self._engines: dict[Path | None, _AdapterEngine] = {}
        self._inbox: deque[_QueuedRequest] = deque()
        self.wake = threading.Event()

    def submit(
        self, adapter: Path | None, requests: Sequence[Request]
    ) -> tuple[list[Sample], Future[None]]:
        """Returns the requests' samples, which grow until the future is done."""
        queued = _QueuedRequest(adapter, requests, [Sample() for _ in requests])
        self._inbox.append(queued)
        self.wake.set()
        return queued.samples, queued.done

    def step(self) -> bool:
        """Steps each active adapter's engine once, and returns whether there was any."""
        while self._inbox:
            self._admit(self._inbox.popleft())
        active = self._schedule()
        for entry in active:
            self._step_one(entry)
        return bool(active)

    def drop_idle(self, unused_since: float) -> None:
        for entry in list(self._engines.values()):
            if not entry.queued and entry.last_used <= unused_since:
                del self._engines[entry.folder]

    def _admit(self, queued: _QueuedRequest) -> None:
        folder = queued.adapter
        entry = self._engines.get(folder) or _AdapterEngine(folder, self._engine.sibling())
        try:
            queued.futures = entry.engine.submit(queued.requests, queued.samples)
        except ValueError as error:
            queued.finish(error)
            return
        self._engines[folder] = entry
        entry.queued.append(queued)

    def _schedule(self) -> list[_AdapterEngine]:
        """Chooses the engines to step. While others wait, the oldest is preempted in its turn."""
        busy = [entry for entry in self._engines.values() if entry.queued]
        busy.sort(key=lambda entry: entry.active_since)
        slice_began = time.monotonic() - TIME_SLICE_SECONDS
        if len(busy) > MAX_ACTIVE_ADAPTERS and busy[0].active_since < slice_began:
            oldest = busy.pop(0)
            oldest.engine.drop_cache()
            oldest.adapter = None
            oldest.active_since = math.inf
            self._engines[oldest.folder] = self._engines.pop(oldest.folder)  # to the back
        idle = [entry for entry in self._engines.values() if not entry.queued]
        idle.sort(key=lambda entry: -entry.last_used)
        for entry in idle[max(MAX_ACTIVE_ADAPTERS - len(busy), 0) :]:
            del self._engines[entry.folder]
        return busy[:MAX_ACTIVE_ADAPTERS]

    def _step_one(self, entry: _AdapterEngine) -> None:
        try:
            if entry.active_since == math.inf:
                entry.adapter = self._swap.load(entry.folder)
                entry.active_since = time.monotonic()
            self._swap.install(entry.adapter)
            entry.engine.step()
        except Exception as error:  # Weights that are not finite must fail only their own user.
            del self._engines[entry.folder]
            for queued in entry.queued:
                queued.finish(error)
        for queued in entry.queued:
            if queued.done.done() or all(future.done() for future in queued.futures):
                queued.finish()
        entry.queued = [queued for queued in entry.queued if not queued.done.done()]
        entry.last_used = time.monotonic()
