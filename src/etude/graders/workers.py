"""Worker processes for work that may never end. A JSON line goes in, and one comes out.

A call in C can run for ever, where no Python timeout reaches. So the kernel's alarm ends a worker,
even if its parent has already gone.
"""

import atexit
import json
import queue
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from subprocess import DEVNULL
from typing import Any

from etude.system.process import Child, parent_socket, python_module

START_SECONDS = 120.0
MEMORY_BYTES = 2 << 30


class Workers:
    """A pool of workers that any thread may ask. Each starts when it is first needed."""

    def __init__(self, module: str, count: int) -> None:
        self._all = [_GraderProcess(module) for _ in range(count)]
        self._free: queue.LifoQueue[_GraderProcess] = queue.LifoQueue()
        for worker in self._all:
            self._free.put(worker)
        atexit.register(self.close)

    def ask(self, seconds: float, *arguments: Any) -> Any:
        """The result; None if it took too long or ended its worker. Queueing is not timed."""
        worker = self._free.get()
        try:
            return worker.ask(seconds, arguments)
        finally:
            self._free.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.stop()


def serve(function: Callable[..., Any]) -> None:
    """The main loop of a worker process, which answers each request with `function`."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    connection = parent_socket()
    connection.sendall(b"true\n")
    for line in connection.makefile("rb"):
        seconds, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        result = json.dumps(function(*arguments))
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.sendall(result.encode() + b"\n")


class _GraderProcess:
    """One worker, which is started again whenever it has ended."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._child: Child | None = None

    def ask(self, seconds: float, arguments: tuple[Any, ...]) -> Any:
        if self._child is None or self._child.status is not None:
            self._start()
        return self._exchange(json.dumps([seconds, arguments]) + "\n", seconds + 1)

    def stop(self) -> None:
        if self._child is not None:
            self._child.kill()

    def _start(self) -> None:
        self.stop()
        command = python_module(self._module)
        self._child = Child(command, connected=True, output=DEVNULL, orphan_seconds=None)
        if not self._exchange("", START_SECONDS):
            command_line = f"python -c 'import {self._module}'"
            raise RuntimeError(f"a grader did not start; `{command_line}` shows why")

    def _exchange(self, line: str, seconds: float) -> Any:
        assert self._child
        connection = self._child.socket
        with suppress(OSError), connection.makefile("rb") as answers:
            connection.settimeout(seconds)
            connection.sendall(line.encode())
            answer = answers.readline()
            if answer.endswith(b"\n"):
                return json.loads(answer)
        self.stop()
        return None
