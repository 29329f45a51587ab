"""TensorBoard and W&B. Each follows the logs from its own process, so it cannot stop a run."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from typing import IO, Self

from etude.runs.config import LoggingConfig
from etude.runs.folder import RunFolder

log = logging.getLogger(__name__)

CLOSING_SECONDS = 30.0


class Loggers:
    def __init__(self, config: LoggingConfig, folder: RunFolder) -> None:
        self._wanted = {name: str(setting) for name, setting in config if setting}
        self._folder = folder
        self._workers: dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}

    def __enter__(self) -> Self:
        for name, setting in self._wanted.items():
            if find_spec(name) is None:
                self._give_up(name, f"it is not installed. Run: pip install 'etude[{name}]'")
                continue
            try:
                said = tempfile.TemporaryFile()
                command = [
                    "-P",
                    "-m",
                    "etude.runs.logger_worker",
                    name,
                    str(self._folder.path),
                    setting,
                ]
                self._workers[name] = (
                    subprocess.Popen(
                        [sys.executable, *command],
                        stdin=subprocess.PIPE,
                        stdout=said,
                        stderr=said,
                        process_group=0,  # Ctrl-C is for the parent
                    ),
                    said,
                )
            except OSError as error:
                self._give_up(name, str(error))
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        for worker, _said in self._workers.values():
            assert worker.stdin
            worker.stdin.close()
        for name, (worker, _said) in list(self._workers.items()):
            with suppress(subprocess.TimeoutExpired):
                worker.wait(max(deadline - time.monotonic(), 0))
            self._end(name)

    def check(self) -> None:
        for name, (worker, _) in list(self._workers.items()):
            if worker.poll() is not None:
                self._end(name)

    def _end(self, name: str) -> None:
        worker, said = self._workers.pop(name)
        with worker, said:
            if worker.returncode is None:
                os.killpg(worker.pid, signal.SIGKILL)
                self._give_up(name, f"it did not finish within {CLOSING_SECONDS:g} s")
            elif worker.returncode:
                said.seek(0)
                lines = said.read().decode(errors="replace").strip().splitlines()
                self._give_up(name, lines[-1] if lines else "its process was ended")

    def _give_up(self, name: str, cause: str) -> None:
        log.warning(
            "logging.%s has stopped: %s. The run's own logs are whole.", name, cause.rstrip(".")
        )
