"""Starting someone else's program so that it, and all that it starts, ends with this process."""

import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

REAPER = """
import os, signal, sys, threading, time
parent, *command = sys.argv[1:]
if os.getpgid(0) != os.getpid():
    os.setpgid(0, 0)
child = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGPIPE])
os.close(0), os.close(1)
keeper = os.getpid()
if not os.fork():
    while os.getppid() == keeper:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)

def watch():
    while os.getppid() == int(parent):
        time.sleep(0.5)
    time.sleep(3)
    os.killpg(0, signal.SIGKILL)

threading.Thread(target=watch, daemon=True).start()
os.waitpid(child, 0)
os.killpg(0, signal.SIGKILL)
"""
"""It leads a process group, which it kills when the program ends or 3 s after its parent has.
Its double does so if it is itself killed, as Ray kills a worker's children."""


PID_REAPER = """
import os, select, signal, sys
held = []
for pid in sys.argv[1:]:
    try:
        held.append(os.pidfd_open(int(pid)))
    except (OSError, AttributeError):
        pass
sys.stdin.read()
for process in held:
    if not select.select([process], [], [], 0)[0]:
        signal.pidfd_send_signal(process, signal.SIGKILL)
"""
"""When its input closes, it kills processes that it holds by descriptor, as an id may be reused."""


@contextmanager
def killed_on_exit(pids: Iterable[int]) -> Iterator[None]:
    """For those that a library has started. On Linux they end with the block, or this process."""
    command = [sys.executable, "-I", "-S", "-c", PID_REAPER, *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def with_reaper(command: Sequence[str]) -> list[str]:
    """The program's exit status is lost."""
    return [sys.executable, "-I", "-S", "-c", REAPER, str(os.getpid()), *command]
