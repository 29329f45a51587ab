"""An event loop on which one episode's stall is not another's."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from etude.rollout.calls import on_a_thread

TICK_SECONDS, LONGEST_GAP = 0.1, 0.5


class EpisodeLoop(asyncio.SelectorEventLoop):
    """Its clock stops while it cannot run, so one episode's stall is not another's timeout."""

    def __init__(self) -> None:
        self._seen, self._lost = time.monotonic(), 0.0
        super().__init__()
        self._tick()

    def time(self) -> float:
        now = time.monotonic()
        self._lost += max(now - self._seen - LONGEST_GAP, 0.0)
        self._seen = now
        return now - self._lost

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        """`asyncio.to_thread` gets a thread that can be interrupted, and that no exit waits for."""
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        return asyncio.wrap_future(on_a_thread(partial(func, *args)), loop=self)

    def _tick(self) -> None:
        self.call_later(TICK_SECONDS, self._tick)
