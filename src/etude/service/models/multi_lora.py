"""Sampling for many adapters. Each has a lane with its own cache, and they take steps in turn."""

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

LANES = 4
"""That have a cache at one time."""
TURN_SECONDS = 20.0


@dataclass
class _QueuedRequest:
    adapter: Path | None
    requests: Sequence[Request]
    samples: list[Sample]
    done: Future[None] = field(default_factory=Future)
    futures: list[Future[Sample]] = field(default_factory=list)


@dataclass
class _AdapterEngine:
    engine: Engine
    adapter: Adapter | None = None
    asked: list[_QueuedRequest] = field(default_factory=list)
    opened: float | None = None
    """When it was given a cache, if it has one."""
    used: float = 0.0


class MultiLoraScheduler:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._slots = engine, AdapterSwap(engine.inference_model)
        self._lanes: dict[Path | None, _AdapterEngine] = {}
        self._inbox: deque[_QueuedRequest] = deque()
        self.wake = threading.Event()

    def submit(
        self, adapter: Path | None, requests: Sequence[Request]
    ) -> tuple[list[Sample], Future[None]]:
        """From any thread. The samples grow until the future is done."""
        self._inbox.append(asked := _QueuedRequest(adapter, requests, [Sample() for _ in requests]))
        self.wake.set()
        return asked.samples, asked.done

    def step(self) -> bool:
        while self._inbox:
            self._admit(self._inbox.popleft())
        active = self._active()
        for key, lane in active:
            try:
                if lane.opened is None:
                    lane.adapter = (
                        self._slots.placed(Adapter.read(key), trains=False) if key else None
                    )
                    lane.opened = time.monotonic()
                self._slots.install(lane.adapter)
                lane.engine.step()
            except Exception as error:  # weights that are not finite fail only their own user
                del self._lanes[key]
                for asked in lane.asked:
                    _end(asked, error)
            for asked in lane.asked:
                if asked.done.done() or all(future.done() for future in asked.futures):
                    _end(asked)
            lane.asked, lane.used = [a for a in lane.asked if not a.done.done()], time.monotonic()
        return bool(active)

    def drop_idle(self, since: float) -> None:
        self._lanes = {
            k: lane for k, lane in self._lanes.items() if lane.asked or lane.used > since
        }

    def _admit(self, asked: _QueuedRequest) -> None:
        lane = self._lanes.get(asked.adapter) or _AdapterEngine(self._engine.sibling())
        try:
            asked.futures = lane.engine.submit(asked.requests, asked.samples)
        except ValueError as error:
            return _end(asked, error)
        self._lanes[asked.adapter] = lane
        return lane.asked.append(asked)

    def _active(self) -> list[tuple[Path | None, _AdapterEngine]]:
        """While others wait, one that has had its turn goes to the back."""
        busy = [(key, lane) for key, lane in self._lanes.items() if lane.asked]
        busy.sort(key=lambda item: item[1].opened or math.inf)
        if len(busy) > LANES and (busy[0][1].opened or math.inf) < time.monotonic() - TURN_SECONDS:
            key, lane = busy.pop(0)
            lane.engine.drop_cache()
            lane.adapter = lane.opened = None
            self._lanes[key] = self._lanes.pop(key)
        idle = sorted(
            (k for k, lane in self._lanes.items() if not lane.asked),
            key=lambda k: -self._lanes[k].used,
        )
        for key in idle[max(LANES - len(busy), 0) :]:
            del self._lanes[key]
        return busy[:LANES]


def _end(asked: _QueuedRequest, error: Exception | None = None) -> None:
    for future in asked.futures:
        future.cancel()
    with suppress(InvalidStateError):  # its caller has given up
        asked.done.set_exception(error) if error else asked.done.set_result(None)
