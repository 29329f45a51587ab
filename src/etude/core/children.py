"""Starting someone else's program so that it, and all that it starts, ends with this process."""

import os
import sys
from collections.abc import Sequence

KEEPER = """
import os, signal, sys, threading, time
parent, *command = sys.argv[1:]
if os.getpgid(0) != os.getpid():
    os.setpgid(0, 0)
child = os.posix_spawnp(command[0], command, os.environ, setsigdef=[signal.SIGPIPE])
os.close(0), os.close(1)

def watch():
    while os.getppid() == int(parent):
        time.sleep(0.5)
    time.sleep(3)
    os.killpg(0, signal.SIGKILL)

threading.Thread(target=watch, daemon=True).start()
os.waitpid(child, 0)
os.killpg(0, signal.SIGKILL)
"""
"""It leads a process group, which it kills when the program ends or 3 s after its parent has."""


def tethered(command: Sequence[str]) -> list[str]:
    """The program's exit status is lost."""
    return [sys.executable, "-I", "-S", "-c", KEEPER, str(os.getpid()), *command]
