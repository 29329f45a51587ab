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

_users: weakref.WeakSet[object] = weakref.WeakSet()
_watching = threading.Lock()


def yield_to_neighbours(user: object) -> None:
    """Watch for neighbours while `user` lives, unless the user has chosen how threads wait."""
    chosen = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    threads = torch.get_num_threads()
    if psutil.LINUX and threads > 1 and not chosen and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        _users.add(user)
        if _watching.acquire(blocking=False):
            threading.Thread(target=_watch, args=(threads,), name="etude-cpu", daemon=True).start()


def _watch(threads: int) -> None:
    cpus = os.sched_getaffinity(0)
    crowded_above = max(len(cpus) - threads, 0) + BUSY_CORES

    def is_crowded() -> bool:
        return bool(_users) and _cores_used_by_others(cpus) > crowded_above

    try:
        while _users:
            if is_crowded():
                team = threading.Thread(
                    target=_hold_team, args=(len(cpus), is_crowded), daemon=True
                )
                team.start()
                team.join()
    finally:
        _watching.release()


def _hold_team(cpus: int, wanted: Callable[[], bool]) -> None:
    """A team outlives its work, asleep, until the thread that started it ends."""
    process = ctypes.CDLL(None)
    process.GOMP_parallel(process.getpid, None, cpus + 1, 0)
    while wanted():
        pass


def _cores_used_by_others(cpus: set[int]) -> float:
    """Over the next `SECONDS`."""

    def used() -> float:
        times = (one for cpu, one in enumerate(psutil.cpu_times(percpu=True)) if cpu in cpus)
        return float(sum(one.user + one.nice + one.system for one in times)) - time.process_time()

    before, started = used(), time.monotonic()
    time.sleep(SECONDS)
    return (used() - before) / (time.monotonic() - started)
