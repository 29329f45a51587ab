"""What all of a sandbox's processes use together. Resource limits count only one at a time."""

from __future__ import annotations

import os

MOST_FILES = 200_000
"""A tmpfs counts only contents against its size, and each file costs the kernel a kilobyte."""


def measure() -> tuple[int, int, float]:
    """Threads, resident bytes and CPU seconds, of everything but the supervisor."""
    threads = pages = ticks = 0
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                fields = file.read(4096).rpartition(b")")[2].split()
            ticks += sum(map(int, fields[13 if name == "1" else 11 : 15]))
            if name != "1":
                threads, pages = threads + max(int(fields[17]), 1), pages + int(fields[21])
        except (OSError, IndexError):  # it has just ended
            continue
    return threads, pages * os.sysconf("SC_PAGE_SIZE"), ticks / os.sysconf("SC_CLK_TCK")


def too_many_files() -> bool:
    counts = map(os.statvfs, ("/workspace", "/tmp", "/dev/shm"))
    return any(count.f_files - count.f_ffree > MOST_FILES for count in counts)
