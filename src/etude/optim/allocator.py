"""Keeping freed memory for the next step.

glibc hands each large block back to the kernel when it is freed, so every step on a CPU would pay
again to fault in and clear gigabytes of activations.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
DEFAULTS = {M_TRIM_THRESHOLD: 64 << 20, M_MMAP_MAX: 65536}
"""The threshold is the most that glibc would have raised it to by itself."""
RETAINING = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}


def prefer_huge_pages() -> None:
    """Takes effect only if torch has not yet allocated a tensor."""
    if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@contextmanager
def retained_memory() -> Iterator[None]:
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in RETAINING.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in DEFAULTS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
