"""Temporary folders that do not outlast their process for long, even if it is killed."""

import fcntl
import os
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

PREFIX = "etude-sandbox-"


class Scratch:
    """A folder that is deleted when closed or dropped. Its lock shows that it is in use."""

    def __init__(self, parent: str | None = None) -> None:
        _sweep(parent or tempfile.gettempdir())
        self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(lock, fcntl.LOCK_EX)
        self._finalize = weakref.finalize(self, _delete, self.path, lock)

    def close(self) -> None:
        self._finalize()


def _delete(path: Path, lock: int) -> None:
    shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


@cache
def _sweep(folder: str) -> None:
    """Delete the scratch folders that killed processes have left.

    A new and empty one may be about to be locked.
    """
    for path in Path(folder).glob(f"{PREFIX}*"):
        with suppress(OSError):
            status = path.lstat()
            is_old = status.st_mtime < time.time() - 60
            if status.st_uid == os.getuid() and (is_old or any(path.iterdir())):
                lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(path, ignore_errors=True)
                finally:
                    os.close(lock)
