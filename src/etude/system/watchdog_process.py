"""The process that `watchdog.watching` starts. It imports nothing of Etude's.

Its input has the lines "beat" and "thread ID", and the number of each signal as one byte.
"""

import os
import select
import signal
import struct
import sys
import time
from collections import deque

TICK = 0.25
STOP_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
# These three are seconds without a beat.
AFTER_SIGNAL = 2.0
GIVE_UP_AFTER_SIGNAL = 20.0
MIN_BEFORE_GIVING_UP = 300.0
THREADS_PER_TURN = 32
GIVING_UP = "Error: some code holds the GIL and cannot be interrupted, so the process is ended."


def is_suspended(pid: int) -> bool:
    """Whether a process is stopped, as by Ctrl-Z or a debugger. Only Linux tells."""
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] in "Tt"
    except OSError:
        return False


def interrupt(pid: int, memory: int, address: int, main: int, thread: int) -> bool:
    """Let a thread handle a signal. Returns whether Python ran, which puts the record back."""
    usual = struct.pack("L", main)
    os.pwrite(memory, struct.pack("L", thread), address)
    os.kill(pid, signal.SIGURG)
    time.sleep(0.02)
    ran = os.pread(memory, len(usual), address) == usual
    os.pwrite(memory, usual, address)
    return ran


def watch(pid: int, patience: float, memory: int, address: int, main: int) -> None:
    threads: deque[int] = deque()
    known: set[int] = set()
    silent = 0.0
    unread = b""
    stop: int | None = None
    sends_again = False
    while os.getppid() == pid:
        began = time.monotonic()
        if select.select([0], [], [], TICK)[0]:
            data = os.read(0, 1 << 16)
            if not data:
                return
            stop = next((byte for byte in data if byte in STOP_SIGNALS), stop)
            text = bytes(byte for byte in data if byte >= ord(" ") or byte == ord("\n"))
            *lines, unread = (unread + text).split(b"\n")
            named = {int(line[7:]) for line in lines if line[7:].isdigit()}
            threads.extendleft(named - known)
            known |= named
            if b"beat" in lines:
                if sends_again and stop:  # the interrupted thread took it from the main one
                    os.kill(pid, stop)
                silent = 0.0
                stop = None
                sends_again = False
                continue
        if not is_suspended(pid):
            silent += min(time.monotonic() - began, 2 * TICK)
        if silent > (GIVE_UP_AFTER_SIGNAL if stop else max(2 * patience, MIN_BEFORE_GIVING_UP)):
            if stop or sys.platform == "linux":  # elsewhere it may only be suspended
                print(GIVING_UP, file=sys.stderr)
                os.kill(pid, signal.SIGKILL)
                return
        elif memory >= 0 and silent > (AFTER_SIGNAL if stop else patience):
            # Only a few at a time, so that a beat is soon heard.
            for _ in range(min(len(threads), THREADS_PER_TURN)):
                threads.rotate(-1)
                if interrupt(pid, memory, address, main, threads[-1]):
                    silent = 0.0
                    break
            sends_again = True


if __name__ == "__main__":
    pid, patience, memory, address, main = sys.argv[1:]
    watch(int(pid), float(patience), int(memory), int(address), int(main))
