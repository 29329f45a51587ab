"""The program that kills what a dead process has left running. `process.py` starts it.

    reaper.py exec PARENT SECONDS COMMAND...
    reaper.py hold PID...

It runs without site-packages, so it imports only the standard library.
"""

import os
import select
import signal
import sys
import time

POLL_SECONDS = 0.1


def exec_watched(parent: int, orphan_seconds: float, command: list[str]) -> None:
    """Become `command`, at the head of a process group that a watcher in the group will kill.

    The watcher is nobody's child, so it outlives Ray's killing of a worker's children.
    """
    program = os.getpid()
    if os.getpgid(0) != program:
        os.setpgid(0, 0)
    intermediate = os.fork()
    if intermediate == 0:
        if os.fork() == 0:
            _watch(parent, program, orphan_seconds)
        os._exit(0)
    os.waitpid(intermediate, 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"{type(error).__name__}: {error.strerror}: {command[0]!r}")


def _watch(parent: int, program: int, orphan_seconds: float) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # A pipe that stayed open here would never reach its end.
    os.closerange(0, max(map(int, os.listdir("/dev/fd"))) + 1)
    _wait_for_any([parent, program], None)
    _wait_for_any([program], orphan_seconds)
    os.killpg(0, signal.SIGKILL)


def _wait_for_any(pids: list[int], seconds: float | None) -> None:
    """Wait until one of the processes has ended, or for `seconds`."""
    try:
        select.select([os.pidfd_open(pid) for pid in pids], [], [], seconds)
    except (OSError, AttributeError):  # one has already gone, or the system has no pidfd
        start = time.monotonic()
        while all(map(_exists, pids)):
            if seconds is not None and time.monotonic() - start >= seconds:
                return
            time.sleep(POLL_SECONDS)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # it runs as another user
        pass
    return True


def hold(pids: list[int]) -> None:
    """Kill the processes when stdin closes. They are held by descriptor, as ids are reused."""
    descriptors = []
    for pid in pids:
        try:
            descriptors.append(os.pidfd_open(pid))
        except (OSError, AttributeError):
            continue
    sys.stdin.read()
    for descriptor in descriptors:
        try:
            signal.pidfd_send_signal(descriptor, signal.SIGKILL)
        except ProcessLookupError:
            continue


if __name__ == "__main__":
    if sys.argv[1] == "exec":
        exec_watched(int(sys.argv[2]), float(sys.argv[3]), sys.argv[4:])
    else:
        hold([int(pid) for pid in sys.argv[2:]])
