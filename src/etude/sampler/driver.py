"""Stepping the built-in engines on the thread that waits for their results.

All torch work then happens on one thread. A second thread would bring a second OpenMP team, and
with more threads than cores each small operation pays to wake its workers.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from etude.sampler.engine import Engine

T = TypeVar("T")


class Driver:
    def __init__(self, engines: Iterable[Engine]) -> None:
        self._engines = list(engines)
        self._wake = threading.Event()
        for engine in self._engines:
            engine.wake = self._wake

    def wait(self, future: Future[T], check: Callable[[], None] = lambda: None) -> T:
        """The future's result. While idle, `check` is called every second, and may raise."""
        future.add_done_callback(lambda _: self._wake.set())
        while True:
            self._wake.clear()
            if future.done():
                return future.result()
            busy = [engine.step() for engine in self._engines]
            if not any(busy) and not self._wake.wait(1.0):
                check()
