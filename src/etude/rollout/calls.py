"""Calling a user's code, sync or async, under a deadline and without holding anything else up."""

import asyncio
import inspect
import queue
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

from etude.core.errors import Overdue, describe

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future[Any]]


class Caller:
    """Runs one episode's blocking calls on one thread of its own, as sqlite3 and others need.

    It is a daemon thread and not a pool's: a call that never returns must not use up a worker, or
    keep the process from ending.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._jobs: queue.SimpleQueue[Job | None] | None = None
        self._deadline: asyncio.Timeout | None = None
        self._pauses = 0
        self._left = timeout

    async def call(self, function: Callable[[], Any], name: str) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as self._deadline:
                direct = inspect.iscoroutinefunction(function)
                result = function() if direct else await asyncio.wrap_future(self._send(function))
                return await result if inspect.isawaitable(result) else result
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError(f"{name} awaited something that was cancelled") from error
        except SystemExit as error:
            raise RuntimeError(f"{name} called sys.exit") from error
        except TimeoutError:
            if not (self._deadline and self._deadline.expired()):
                raise
            self.close()  # its thread may be stuck, so the next call gets a new one
            raise Overdue(f"{name} took over {self._timeout:g} s (rollout.timeout)") from None
        finally:
            self._deadline = None

    def pause(self, paused: bool) -> None:
        """Stop or restart the running call's clock, while it waits for a model and not itself."""
        self._pauses += 1 if paused else -1
        deadline, now = self._deadline, asyncio.get_running_loop().time()
        if deadline is None or deadline.expired():
            return
        if paused and (when := deadline.when()) is not None:
            self._left = when - now
            deadline.reschedule(None)
        elif not self._pauses:
            deadline.reschedule(now + self._left)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause(True)
        try:
            yield
        finally:
            self.pause(False)

    def renew(self) -> None:
        """Give the running call its whole time again."""
        with self.paused():
            self._left = self._timeout

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    def _send(self, function: Callable[[], Any]) -> Future[Any]:
        if self._jobs is None:
            self._jobs = queue.SimpleQueue()
            threading.Thread(target=_work, args=[self._jobs], name="etude-env", daemon=True).start()
        future: Future[Any] = Future()
        self._jobs.put((function, future))
        return future


def _work(jobs: "queue.SimpleQueue[Job | None]") -> None:
    while job := jobs.get():
        function, future = job
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except (StopIteration, SystemExit) as error:  # asyncio cannot carry either
                carried = RuntimeError(f"raised {describe(error)}")
                future.set_exception(carried.with_traceback(error.__traceback__))
            except BaseException as error:
                future.set_exception(error)


async def all_of(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like gather, but a failure or a cancellation lets the others close before it is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
