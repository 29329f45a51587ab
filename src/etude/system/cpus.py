"""What this process may use of its machine."""

import math
import os
from contextlib import suppress
from pathlib import Path

QUOTA = Path("/sys/fs/cgroup/cpu.max")


def cores() -> int:
    """Within its affinity and any container's quota. More workers would time right answers out."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # with no quota, it says "max"
        allowed, period = map(int, QUOTA.read_text().split())
        return min(count or 1, math.ceil(allowed / period))
    return count or 1
