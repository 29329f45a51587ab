"""Worker processes for work that may never end. A JSON line goes in, and one comes out.

A call in C can run for ever, where no Python timeout reaches. So the kernel's alarm ends a worker,
even if its parent has already gone.
"""

import atexit
import json
import queue
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

START_SECONDS = 120.0
MEMORY_BYTES = 2 << 30


class Workers:
    """Any thread may ask. Each starts when first needed, and waiting for one is not timed."""

    def __init__(self, module: str, count: int) -> None:
        self._all = [_GraderProcess(module) for _ in range(count)]
        self._free: queue.LifoQueue[_GraderProcess] = queue.LifoQueue()
        for worker in self._all:
            self._free.put(worker)
        atexit.register(self.close)

    def ask(self, seconds: float, *arguments: Any) -> Any:
        """None if it took too long, or ended its worker."""
        worker = self._free.get()
        try:
            return worker.ask(seconds, arguments)
        finally:
            self._free.put(worker)

    def close(self) -> None:
        for worker in self._all:
            worker.stop()


def serve(function: Callable[..., Any]) -> None:
    """A worker's own loop."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print("true", flush=True)
    for line in sys.stdin:
        seconds, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_REAL, seconds)
        result = json.dumps(function(*arguments))
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(result, flush=True)


class _GraderProcess:
    def __init__(self, module: str) -> None:
        self._module = module
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, seconds: float, arguments: tuple[Any, ...]) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        return self._exchange(json.dumps([seconds, arguments]) + "\n", seconds + 1)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(BrokenPipeError), process:
                process.kill()

    def _start(self) -> None:
        self.stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", self._module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is for the parent. The worker ends when its input does.
        )
        if not self._exchange("", START_SECONDS):
            raise RuntimeError(f"a grader did not start; `python -m {self._module}` shows why")

    def _exchange(self, line: str, seconds: float) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        process.stdin.write(line.encode())
        process.stdin.flush()
        waiting = select.poll()
        waiting.register(process.stdout, select.POLLIN)
        answer = process.stdout.readline() if waiting.poll(seconds * 1000) else b""
        if answer.endswith(b"\n"):
            return json.loads(answer)
        self.stop()
        return None
