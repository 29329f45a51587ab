"""Sampling for many adapters. Each has a lane with its own cache, and they take steps in turn."""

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
from etude.service.models.slots import Slots

LANES = 4


@dataclass
class _Asked:
    adapter: Path | None
    requests: Sequence[Request]
    samples: list[Sample]
    done: Future[None] = field(default_factory=Future)
    futures: list[Future[Sample]] = field(default_factory=list)


@dataclass
class _Lane:
    adapter: Adapter | None
    engine: Engine
    asked: list[_Asked] = field(default_factory=list)
    used: float = 0.0


class Lanes:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._slots = engine, Slots(engine.twin)
        self._lanes: dict[Path | None, _Lane] = {}
        self._waiting: deque[_Asked] = deque()

    def submit(
        self, adapter: Path | None, requests: Sequence[Request]
    ) -> tuple[list[Sample], Future[None]]:
        """From any thread. The samples grow until the future is done."""
        self._waiting.append(asked := _Asked(adapter, requests, [Sample() for _ in requests]))
        return asked.samples, asked.done

    def step(self) -> bool:
        """In the order that they came, so that a busy lane is given up in the end."""
        while self._waiting and self._admit(self._waiting[0]):
            self._waiting.popleft()
        busy = [(key, lane) for key, lane in self._lanes.items() if lane.asked]
        for key, lane in busy:
            self._slots.install(lane.adapter)
            try:
                lane.engine.step()
            except Exception as error:  # weights that are not finite fail only their own user
                del self._lanes[key]
                for asked in lane.asked:
                    _end(asked, error)
            for asked in lane.asked:
                if asked.done.done() or all(future.done() for future in asked.futures):
                    _end(asked)
            lane.asked, lane.used = [a for a in lane.asked if not a.done.done()], time.monotonic()
        return bool(busy or self._waiting)

    def drop_idle(self, since: float) -> None:
        self._lanes = {
            k: lane for k, lane in self._lanes.items() if lane.asked or lane.used > since
        }

    def _admit(self, asked: _Asked) -> bool:
        key = asked.adapter
        if key not in self._lanes and len(self._lanes) >= LANES:
            if not (idle := [k for k, lane in self._lanes.items() if not lane.asked]):
                return False
            del self._lanes[min(idle, key=lambda k: self._lanes[k].used)]
        try:
            if key not in self._lanes:
                adapter = self._slots.placed(Adapter.read(key), trains=False) if key else None
                self._lanes[key] = _Lane(adapter, self._engine.sibling())
            asked.futures = self._lanes[key].engine.submit(asked.requests, asked.samples)
            self._lanes[key].asked.append(asked)
        except Exception as error:
            _end(asked, error)
        return True


def _end(asked: _Asked, error: Exception | None = None) -> None:
    for future in asked.futures:
        future.cancel()
    with suppress(InvalidStateError):  # its caller has given up
        asked.done.set_exception(error) if error else asked.done.set_result(None)
