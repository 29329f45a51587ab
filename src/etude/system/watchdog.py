"""Interrupting a thread that holds the GIL, as one does in a regular expression that backtracks.

No Python runs meanwhile, not even a signal handler, so another process keeps watch. Such C code
does check for signals, but CPython lets only the thread that it has recorded as the main one handle
them. The watchdog therefore writes each watched thread's id into that record in turn, and sends a
signal. The one thread that can run then raises `Interrupted`, and the record is put back.

That record is private to CPython, and this is the only module that touches it. It is written only
once the process has hung. Where it cannot be found or written, a hung process is ended instead.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType, FrameType

BEAT_SECONDS = 0.25
MIN_PATIENCE = 2.0
PROGRAM = Path(__file__).with_name("watchdog_process.py")

INTERRUPTIBLE: set[CodeType] = set()
"""The functions that call a user's code. Nothing is interrupted but what runs under one."""
_pipes: list[int] = []


class Interrupted(BaseException):
    """Raised in code that has run past its deadline. An `except Exception` does not stop it."""


def watch_this_thread() -> None:
    """Tell the watchdog that the calling thread may run a user's code."""
    for pipe in _pipes:
        with suppress(OSError):
            os.write(pipe, b"\nthread %d\n" % threading.get_ident())


def _forget() -> None:
    """Stop watching in a forked child, whose signals and threads are not its parent's."""
    if _pipes:
        _pipes.clear()
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_forget)


def interrupt(thread: threading.Thread) -> None:
    """Raise `Interrupted` in a thread that lets go of the GIL, when it next runs Python."""
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Interrupted))


def main_thread_record() -> ctypes.c_ulong | None:
    """Where CPython keeps the main thread's id."""
    try:
        words = (ctypes.c_ulong * 128).in_dll(ctypes.pythonapi, "_PyRuntime")
    except ValueError:
        return None
    places = [i for i, word in enumerate(words) if word == threading.main_thread().ident]
    if len(places) != 1:
        return None
    return ctypes.c_ulong.from_buffer(words, places[0] * ctypes.sizeof(ctypes.c_ulong))


@contextmanager
def watching(patience: float) -> Iterator[None]:
    """Watch for a thread that holds the GIL for `patience` seconds, or through a stop signal."""
    if threading.current_thread() is not threading.main_thread():  # only it can set a handler
        yield
        return
    main, record, stop = threading.get_ident(), main_thread_record(), threading.Event()

    def restore() -> None:
        if record is not None:
            record.value = main

    def handle(number: int, frame: FrameType | None) -> None:
        if threading.get_ident() != main:
            restore()
            while frame and frame.f_code not in INTERRUPTIBLE:
                frame = frame.f_back
            if frame:
                raise Interrupted

    def beat() -> None:
        while not stop.wait(BEAT_SECONDS):
            restore()
            with suppress(OSError):
                os.write(pipe, b"\nbeat\n")

    with ExitStack() as stack:
        memory = -1
        if record is not None:
            with suppress(OSError):
                memory = os.open("/proc/self/mem", os.O_RDWR)
                stack.callback(os.close, memory)
        address = 0 if record is None else ctypes.addressof(record)
        settings = os.getpid(), max(patience, MIN_PATIENCE), memory, address, main
        previous = signal.signal(signal.SIGURG, handle)
        stack.callback(signal.signal, signal.SIGURG, previous or signal.SIG_DFL)
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", PROGRAM, *map(str, settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[memory] if memory >= 0 else [],
            start_new_session=True,
        )
        stack.enter_context(process)
        assert process.stdin
        pipe = process.stdin.fileno()
        os.set_blocking(pipe, False)
        # Python's own C handler writes each signal's number here, with no need of the GIL.
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(pipe, warn_on_full_buffer=False))
        _pipes.append(pipe)
        stack.callback(_pipes.remove, pipe)
        beating = threading.Thread(target=beat, name="etude-heartbeat", daemon=True)
        beating.start()
        stack.callback(beating.join)
        stack.callback(stop.set)
        stack.callback(restore)  # the callbacks above need the true main thread
        stack.callback(process.wait)
        stack.callback(process.kill)
        yield
