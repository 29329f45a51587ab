"""Stepping the built-in engines: on the thread that waits for them, or on a helper meanwhile.

Synchronous training does all torch work on one thread. A second brings a second OpenMP team, and
with more threads than cores each small operation pays to wake its workers. So while a helper
samples, it and the learner each take half of the threads.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class SteppedEngine(Protocol):
    wake: threading.Event

    def step(self) -> bool: ...


class EngineLoop:
    def __init__(self, engines: Iterable[SteppedEngine]) -> None:
        self._engines = list(engines)
        self._wake = threading.Event()
        self._helping = self._busy = False
        for engine in self._engines:
            engine.wake = self._wake

    def run_until(self, future: Future[T], check: Callable[[], None] = lambda: None) -> T:
        """The future's result. While idle, `check` is called every second, and may raise."""
        future.add_done_callback(lambda _: self._wake.set())
        while True:
            self._wake.clear()
            if future.done():
                return future.result()
            if not self._step() and not self._wake.wait(1.0):
                check()

    @contextmanager
    def in_background(self, layers: Sequence[nn.Module] = ()) -> Iterator[None]:
        """Go on sampling. At each of its `layers`, the caller takes whatever threads are free.

        With none, the threads are left alone: a compiled layer is compiled for their number.
        """
        total = torch.get_num_threads()
        half = max(total // 2, 1) if layers else total

        def share(*_: Any) -> None:
            wanted = max(total - half, 1) if self._busy and layers else total
            if torch.get_num_threads() != wanted:
                torch.set_num_threads(wanted)

        def share_both_ways(layer: nn.Module, args: Any, output: Any) -> None:
            share()
            if isinstance(output, Tensor) and output.requires_grad:
                output.register_hook(share)

        self._helping = self._busy = True
        with ThreadPoolExecutor(1, "etude-sampler") as pool, ExitStack() as hooks:
            helper = pool.submit(self._help, half)
            try:
                for layer in layers:
                    hooks.enter_context(layer.register_forward_hook(share_both_ways))
                share()
                yield
            finally:
                self._helping = False
                self._wake.set()
                fault = helper.exception()
                torch.set_num_threads(total)
        if fault:
            raise fault

    def _help(self, threads: int) -> None:
        torch.get_num_threads()  # or torch would set this thread's count again at its first use
        torch.set_num_threads(threads)
        while True:
            self._wake.clear()
            if not self._helping:
                return
            self._busy = self._step()
            if not self._busy:
                self._wake.wait()
                self._busy = True

    def _step(self) -> bool:
        return any([engine.step() for engine in self._engines])  # noqa: C419
