"""TensorBoard and W&B. Each follows the logs from its own process, so it cannot stop a run."""

import logging
import time
from importlib.util import find_spec
from typing import Self

from etude.runs.config import LoggingConfig
from etude.runs.folder import RunFolder
from etude.system.process import Child, python_module

log = logging.getLogger(__name__)

CLOSING_SECONDS = 30.0


class Loggers:
    """Starts a process for each logger that is configured, and warns of one that stops."""

    def __init__(self, config: LoggingConfig, folder: RunFolder) -> None:
        self._wanted = {name: str(setting) for name, setting in config if setting}
        self._folder = folder
        self._workers: dict[str, Child] = {}

    def __enter__(self) -> Self:
        for name, setting in self._wanted.items():
            if find_spec(name) is None:
                self._give_up(name, f"it is not installed. Run: pip install 'etude[{name}]'")
                continue
            command = python_module(
                "etude.runs.logger_worker", name, str(self._folder.path), setting
            )
            try:
                self._workers[name] = Child(
                    command, connected=True, orphan_seconds=CLOSING_SECONDS + 1
                )
            except OSError as error:
                self._give_up(name, str(error))
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        for worker in self._workers.values():
            worker.request_stop()
        for name, worker in list(self._workers.items()):
            worker.wait(max(deadline - time.monotonic(), 0))
            self._end(name)

    def check(self) -> None:
        """Warn of each logger whose process has ended."""
        for name, worker in list(self._workers.items()):
            if worker.status is not None:
                self._end(name)

    def _end(self, name: str) -> None:
        with self._workers.pop(name) as worker:
            if worker.status is None:
                self._give_up(name, f"it did not finish within {CLOSING_SECONDS:g} s")
            elif worker.status:
                lines = worker.log_tail()
                self._give_up(name, lines[-1] if lines else "its process was ended")

    def _give_up(self, name: str, cause: str) -> None:
        log.warning(
            "logging.%s has stopped: %s. The run's own logs are whole.", name, cause.rstrip(".")
        )
