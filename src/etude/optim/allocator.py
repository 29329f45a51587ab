"""Keeping freed memory for the next step.

glibc hands each large block back to the kernel when it is freed, so every step on a CPU would pay
again to fault in and clear gigabytes of activations.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = 1, -1, -4, -8
MADV_HUGEPAGE = 14
DEFAULTS = {M_MXFAST: 128, M_TRIM_THRESHOLD: 64 << 20, M_MMAP_MAX: 65536}
"""The threshold is the most that glibc would have raised it to by itself."""
RETAINING = {M_MXFAST: 0, M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
"""Without fast bins, the scraps that alignment leaves can merge with their neighbours."""


@contextmanager
def retained_memory() -> Iterator[None]:
    """Have glibc keep freed memory inside the block, and hand it back afterwards.

    One setting outlasts the block: threads that start later share one arena. glibc reads that limit
    only once, so it cannot be raised again.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for option, value in RETAINING.items():
        libc.mallopt(option, value)
    libc.mallopt(M_ARENA_MAX, 1)  # or what the threads that load weights free stays theirs
    _ask_for_huge_pages(libc)
    try:
        yield
    finally:
        for option, value in DEFAULTS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def _ask_for_huge_pages(libc: ctypes.CDLL) -> None:
    """Grow the heap by untouched memory, and mark that.

    torch's own switch aligns each tensor to 2 MB, and the gaps between them come to a gigabyte.
    """
    page = os.sysconf("SC_PAGE_SIZE")
    size = min(os.sysconf("SC_PHYS_PAGES") // 2 * page, 16 << 30)
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % page), ctypes.c_size_t(size), MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
