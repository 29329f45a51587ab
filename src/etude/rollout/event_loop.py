"""The event loop that episodes run on. It has its own thread, so it works inside a notebook too."""

import asyncio
import gc
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from etude.core.errors import RunError
from etude.rollout.timeouts import on_a_thread
from etude.system import watchdog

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


T = TypeVar("T")

CLOSING_SECONDS = 3.0
GC_THRESHOLD = 20_000
"""New objects between two collections. At Python's 700, the collector walks every episode in flight
so often that it is among the largest costs of a turn."""


class EventLoopThread:
    """Runs an `EpisodeLoop` on a thread for the length of a `with` block."""

    def __init__(self, patience: float) -> None:
        """`patience` is how many seconds async code may block the loop."""
        self._patience = patience
        self._loop = EpisodeLoop()
        self._thread = threading.Thread(target=self._run, name="etude-rollouts", daemon=True)
        self._stack = ExitStack()
        self._checked_at: float | None = None
        """When `check` was last called, unless the loop has run since."""
        self._blocked = 0.0
        self._submitted: set[Future[Any]] = set()
        self._running: set[asyncio.Task[Any]] = set()
        self.closers: list[Callable[[], Awaitable[None]]] = []
        """Awaited last, for what episodes share."""

    def __enter__(self) -> Self:
        self._stack.enter_context(watchdog.watching(self._patience))
        thresholds = gc.get_threshold()
        if 0 < thresholds[0] < GC_THRESHOLD:
            gc.set_threshold(GC_THRESHOLD, *thresholds[1:])
            self._stack.callback(gc.set_threshold, *thresholds)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Cancel what is left, and give its environments a moment to close."""
        for future in self._submitted.copy():
            future.cancel()
        asyncio.run_coroutine_threadsafe(self._finish(), self._loop)
        with self._stack:
            self._thread.join(2 * CLOSING_SECONDS + 1)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        future = asyncio.run_coroutine_threadsafe(self._watched(coroutine), self._loop)
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        self._checked_at = None
        return future

    def wait(self, future: Future[T]) -> T:
        while not wait([future], timeout=1.0).done:
            self.check()
        return future.result()

    def check(self) -> None:
        """Call this now and then. No deadline on the loop can fire while the loop is blocked."""
        checked_at, now = self._checked_at, time.monotonic()
        self._checked_at = now
        self._loop.call_soon_threadsafe(setattr, self, "_checked_at", None)
        # A long gap means that this thread could not run either, which is the watchdog's matter.
        self._blocked = 0.0 if checked_at is None else self._blocked + min(now - checked_at, 1.5)
        if self._blocked > max(self._patience, 1.5):
            frame = sys._current_frames()[self._thread.ident or 0]
            raise RunError(
                f"Async code has blocked every episode for over {self._patience:g} s, in "
                f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}, line "
                f"{frame.f_lineno}). Await in it, or make it a plain def, which gets a thread."
            )

    def _run(self) -> None:
        watchdog.watch_this_thread()
        while not self._loop.is_closed():
            # Either leaves `run_forever` when a task of an environment's own raises it.
            with suppress(KeyboardInterrupt, SystemExit):
                self._loop.run_forever()
                self._loop.close()

    async def _watched(self, coroutine: Coroutine[Any, Any, T]) -> T:
        task = asyncio.current_task()
        assert task
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return await coroutine

    async def _finish(self) -> None:
        if self._running:
            await asyncio.wait(self._running, timeout=CLOSING_SECONDS)
        await asyncio.gather(*(close() for close in self.closers), return_exceptions=True)
        if left := asyncio.all_tasks() - {asyncio.current_task()}:  # an environment's own
            for task in left:
                task.cancel()
            await asyncio.wait(left, timeout=0.5)
        self._loop.stop()
