"""Keeping a step quick when another process is busy on the same cores.

OpenMP's threads spin between operations, which is quickest on an idle machine. Beside a busy
process they spin while the thread that they wait for has no core, and a step takes three times as
long. `OMP_WAIT_POLICY=passive` mends that, but slows an idle machine and is read only when torch
is imported.

GNU OpenMP documents that it all but stops spinning while it has more threads than there are CPUs.
So for as long as a neighbour is seen, a spare team of threads is kept asleep. The work is divided
as before, so no number changes.
"""

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable

import psutil
import torch

SECONDS = 0.5
"""Between two looks at the machine."""
BUSY_CORES = 0.25
"""How much of the cores that torch's threads need must go to others."""

_owners: weakref.WeakSet[object] = weakref.WeakSet()
_watching = threading.Lock()


def yield_to_neighbours(owner: object) -> None:
    """Watch for busy neighbours while `owner` lives, unless the user has set how threads wait.

    One daemon thread watches for the whole process.
    """
    user_chose = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    threads = torch.get_num_threads()
    if (
        psutil.LINUX
        and threads > 1
        and not user_chose
        and hasattr(ctypes.CDLL(None), "GOMP_parallel")
    ):
        _owners.add(owner)
        if _watching.acquire(blocking=False):
            threading.Thread(target=_watch, args=(threads,), name="etude-cpu", daemon=True).start()


def _watch(threads: int) -> None:
    cpus = os.sched_getaffinity(0)
    crowded_above = max(len(cpus) - threads, 0) + BUSY_CORES

    def is_crowded() -> bool:
        return bool(_owners) and _cores_used_by_others(cpus) > crowded_above

    try:
        while _owners:
            if is_crowded():
                team = threading.Thread(
                    target=_hold_team, args=(len(cpus), is_crowded), daemon=True
                )
                team.start()
                team.join()
    finally:
        _watching.release()


def _hold_team(cpus: int, wanted: Callable[[], bool]) -> None:
    """Start a spare OpenMP team, which sleeps until this thread ends, and stay while `wanted`."""
    process = ctypes.CDLL(None)
    process.GOMP_parallel(process.getpid, None, cpus + 1, 0)
    while wanted():
        pass


def _cores_used_by_others(cpus: set[int]) -> float:
    """How many of these cores other processes keep busy, measured over the next `SECONDS`."""

    def used() -> float:
        times = (t for cpu, t in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
        return float(sum(t.user + t.nice + t.system for t in times)) - time.process_time()

    before, started = used(), time.monotonic()
    time.sleep(SECONDS)
    return (used() - before) / (time.monotonic() - started)
