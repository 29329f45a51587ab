"""Calling a user's code, sync or async, under a deadline and without holding anything else up."""

import asyncio
import inspect
import queue
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from etude.core.errors import CallTimeout, describe
from etude.system import watchdog

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future[Any]]
CLEAN_UP_SECONDS = 5.0
"""How long async code has to end once its deadline has cancelled it."""


class TimedCaller:
    """Runs one episode's blocking calls on one thread of its own, as sqlite3 and others need.

    It is a daemon thread and not a pool's: a call that never returns must not use up a worker, or
    keep the process from ending.
    """

    def __init__(self, timeout: float, keeps_thread: bool = True) -> None:
        """Unless it `keeps_thread`, each call gets a thread that ends with it."""
        self._timeout = timeout
        self._keeps_thread = keeps_thread
        self._jobs: queue.SimpleQueue[Job | None] | None = None
        self._thread: threading.Thread | None = None
        self._running: Future[Any] | None = None
        self._deadline: asyncio.Timeout | None = None
        self._pauses = 0
        self._left = timeout

    async def call(self, function: Callable[[], Any], name: str) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as self._deadline:
                direct = inspect.iscoroutinefunction(function)
                result = function() if direct else await asyncio.wrap_future(self._send(function))
                if inspect.isawaitable(result):
                    result = await _until_overdue(result, self._deadline)
                if self._deadline.expired():  # it swallowed its cancellation
                    raise TimeoutError
                return result
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError(f"{name} awaited something that was cancelled") from error
        except SystemExit as error:
            raise RuntimeError(f"{name} called sys.exit") from error
        except (TimeoutError, watchdog.Interrupted) as error:
            expired = self._deadline and self._deadline.expired()
            if isinstance(error, TimeoutError) and not expired:
                raise
            if self._running and self._running.running() and self._thread:
                watchdog.interrupt(self._thread)  # or a loop with no end would slow the whole run
            self.close()  # its thread may be stuck, so the next call gets a new one
            raise CallTimeout(f"{name} took over {self._timeout:g} s (rollout.timeout)") from None
        except Exception:
            raise
        except BaseException as error:  # it would end the event loop
            if isinstance(error, GeneratorExit) and not _is_running():
                raise  # this coroutine is being closed
            raise _carried(error) from None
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
            self._thread = threading.Thread(
                target=_work, args=[self._jobs], name="etude-env", daemon=True
            )
            self._thread.start()
        self._running = Future()
        self._jobs.put((function, self._running))
        if not self._keeps_thread:
            self.close()
        return self._running


@types.coroutine
def _until_overdue(
    awaitable: Awaitable[Any], deadline: asyncio.Timeout
) -> Generator[Any, Any, Any]:
    """Awaits in the caller's own task, but abandons code that will not end once it is cancelled."""
    steps, error, give_up = awaitable.__await__(), None, None
    task = asyncio.current_task()
    assert task
    try:
        while True:
            try:
                waited_for = steps.throw(error) if error else next(steps)
            except StopIteration as end:
                return end.value
            error = None
            try:
                yield waited_for
            except BaseException as thrown:
                error = thrown
            if isinstance(error, asyncio.CancelledError) and deadline.expired():
                if give_up:
                    task.uncancel()
                    raise error
                give_up = task.get_loop().call_later(CLEAN_UP_SECONDS, task.cancel)
    finally:
        if give_up:
            give_up.cancel()


def on_a_thread(function: Callable[[], Any]) -> Future[Any]:
    jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
    jobs.put((function, future := Future[Any]()))
    jobs.put(None)
    threading.Thread(target=_work, args=[jobs], name="etude-env", daemon=True).start()
    return future


def _work(jobs: "queue.SimpleQueue[Job | None]") -> None:
    watchdog.watch_this_thread()
    with suppress(watchdog.Interrupted):  # it may come just as a call ends
        while job := jobs.get():
            _run(*job)


def _run(function: Callable[[], Any], future: Future[Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        result = function()
    except StopIteration as error:  # asyncio cannot carry it
        future.set_exception(_carried(error))
    except (Exception, watchdog.Interrupted) as error:
        future.set_exception(error)
    except BaseException as error:
        future.set_exception(_carried(error))
    else:
        future.set_result(result)


def _is_running() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def _carried(error: BaseException) -> BaseException:
    """An ordinary exception, which costs only its episode."""
    return RuntimeError(f"raised {describe(error)}").with_traceback(error.__traceback__)


watchdog.INTERRUPTIBLE.update([_run.__code__, TimedCaller.call.__code__])


async def all_of(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like gather, but a failure or a cancellation lets the others close before it is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
