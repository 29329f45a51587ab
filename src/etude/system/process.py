"""Child processes that end, with all that they start, when this process does.

Any thread may start, poll or stop a `Child`. Its socket is for one thread or event loop at a time.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Self

REAPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
ORPHAN_SECONDS = 3.0
STDERR = 2
"""The `output` that sends what a child prints to this process's stderr."""
LOG_TAIL_BYTES = 1 << 16


class Child:
    """A program in its own session and process group, so that Ctrl-C does not reach it.

    With `connected`, its stdin is a two-way socket, whose other end is `self.socket`.
    `output` takes its stdout and stderr: by default a temporary file, which `log_tail` reads.
    Its group is killed when it ends, or `orphan_seconds` after this process has died. None starts
    no reaper, which saves 10 ms, for a program that ends by itself when its socket closes.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        connected: bool = False,
        output: IO[bytes] | int | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        orphan_seconds: float | None = ORPHAN_SECONDS,
    ) -> None:
        if orphan_seconds is not None:
            command = with_reaper(command, orphan_seconds)
        self._socket: socket.socket | None = None
        self._log: IO[bytes] | None = None
        self._final_log = b""
        with ExitStack() as on_failure, ExitStack() as once_started:
            stdin = subprocess.DEVNULL
            if connected:
                self._socket, child_end = socket.socketpair()
                on_failure.enter_context(self._socket)
                stdin = once_started.enter_context(child_end).fileno()
            if output is None:
                output = self._log = on_failure.enter_context(tempfile.TemporaryFile())
            self._process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
            on_failure.pop_all()
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def socket(self) -> socket.socket:
        assert self._socket, "the child was not started with connected=True"
        return self._socket

    async def open_streams(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """asyncio's streams over the socket, for lines of any length. Close the writer after."""
        return await asyncio.open_connection(sock=self.socket.dup(), limit=sys.maxsize)

    @property
    def status(self) -> int | None:
        """The exit status: minus the number of a signal that ended it, and None while it runs."""
        return self._process.poll()

    def wait(self, seconds: float | None = None) -> int | None:
        """The exit status, or None if the program still runs after `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def log_tail(self) -> list[str]:
        """The last lines that the program printed. They can still be read after `kill`."""
        return self._read_log().decode(errors="replace").strip().splitlines()

    def request_stop(self) -> None:
        """Close a connected program's input, or send any other program SIGTERM."""
        if self._socket is None:
            self._process.terminate()
        else:
            with suppress(OSError):  # it is already closed
                self._socket.shutdown(socket.SHUT_RDWR)

    def stop(self, seconds: float) -> None:
        """Ask the program to stop, and kill it if it has not within `seconds`."""
        try:
            self.request_stop()
            self.wait(seconds)
        finally:
            self.kill()

    async def stop_async(self, seconds: float) -> None:
        """`stop` for an event loop. Cancelling it kills the program at once."""
        deadline = time.monotonic() + seconds
        pause = 0.001
        try:
            self.request_stop()
            while self.status is None and time.monotonic() < deadline:
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 0.05)
        finally:
            self.kill()

    def kill(self) -> None:
        """Kill the process group now, and close the socket and the log. It may be called again."""
        # Once the program has been waited for, its id may be another process's.
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a zombie
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        if self._socket:
            self._socket.close()
        if self._log:
            self._final_log = self._read_log()
            self._log.close()

    def _read_log(self) -> bytes:
        return self._final_log if self._log is None or self._log.closed else tail_of(self._log)


def tail_of(log: IO[bytes]) -> bytes:
    size = os.fstat(log.fileno()).st_size
    return os.pread(log.fileno(), LOG_TAIL_BYTES, max(size - LOG_TAIL_BYTES, 0))


def parent_socket() -> socket.socket:
    """In a connected child: take the socket off stdin, where other code might read from it."""
    connection = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    return connection


def python_module(module: str, *arguments: str) -> list[str]:
    """The command that runs a module, without the working directory on its import path."""
    return [sys.executable, "-P", "-m", module, *arguments]


def with_reaper(command: Sequence[str], orphan_seconds: float = ORPHAN_SECONDS) -> list[str]:
    """Wrap a command that a library will start, so that it ends as a `Child` does."""
    return [*REAPER, "exec", str(os.getpid()), str(orphan_seconds), *command]


@contextmanager
def killed_on_exit(pids: Iterable[int]) -> Iterator[None]:
    """On Linux, end processes that a library has started when the block or this process ends."""
    reaper = Child([*REAPER, "hold", *map(str, pids)], connected=True, orphan_seconds=None)
    try:
        yield
    finally:
        reaper.stop(ORPHAN_SECONDS)
