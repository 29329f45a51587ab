"""How many cores this process has, and handing work to another thread."""

import asyncio
import math
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def run_apart(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, for a caller that may have an event loop of its own."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def fulfil(job: Callable[[], T], future: Future[T]) -> None:
    """Run a job unless its future was cancelled, and put its outcome there."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)


QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cores() -> int:
    """The cores that affinity and any quota allow. More workers would time right answers out."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # with no quota, it says "max"
        allowed, period = map(int, QUOTA.read_text().split())
        return min(count or 1, math.ceil(allowed / period))
    return count or 1
