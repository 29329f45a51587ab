"""Running a grid's points, here or elsewhere, so that one that fails costs only itself.

Each point runs on a thread of a pool. The main thread waits, and stops them on an interrupt.
"""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from threading import Lock
from typing import BinaryIO, Protocol

from pydantic import BaseModel

from etude.core.errors import EtudeError, InputError, RunError
from etude.runs.folder import is_run, lock_folder
from etude.runs.lifecycle import Interrupts, Say
from etude.runs.masking import masked
from etude.runs.sweep_grid import Point
from etude.system import files
from etude.system.process import Child

POLL_SECONDS = 0.2


class SweepRunner(Protocol):
    """Where points run: in processes here, or as jobs on a service."""

    def run(self, point: Point, folder: Path, say: Say) -> None:
        """Leave the point's finished run in `folder`, or raise an EtudeError."""

    def stop(self) -> None:
        """Called from another thread, when the sweep is interrupted."""


@contextmanager
def naming(point: Point) -> Iterator[None]:
    """Add the point's settings to the message of a refusal."""
    try:
        yield
    except InputError as error:
        settings = " ".join(f"{key}={value}" for key, value in point.settings.items())
        raise InputError(f"With {settings or 'these settings'}: {error}") from error


def check_distinct(points: Sequence[Point], recipes: Sequence[BaseModel]) -> None:
    """Refuse two points with one recipe. A run that is counted twice would narrow its interval."""
    seen: dict[str, Point] = {}
    for point, recipe in zip(points, recipes, strict=True):
        text = repr(recipe)
        if earlier := seen.get(text):
            raise InputError(f"{earlier.name} and {point.name} are the same recipe. Leave one out.")
        seen[text] = point


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Become the only writer of a sweep's folder."""
    if is_run(out):
        raise InputError(
            f"{out} holds a run, and a sweep needs its own folder. Choose another --out."
        )
    with lock_folder(out, f"Another sweep is writing to {out}. Stop it first."):
        yield


def run_points(
    points: Sequence[Point], out: Path, runner: SweepRunner, parallel: int, say: Say
) -> dict[str, str]:
    """Run every point. Returns the error of each point that failed, by its name."""
    errors = {}

    def run(point: Point) -> None:
        def tell(text: str) -> None:
            say(f"[{point.name}] {text}")

        try:
            runner.run(point, out / point.name, tell)
        except EtudeError as error:
            errors[point.name] = masked(str(error))
            tell("Failed.")

    # Its threads are daemons, so an interrupt does not wait for a job on a service.
    with Interrupts(), ThreadPool(min(parallel, len(points))) as pool:
        try:
            pool.map(run, points, chunksize=1)
        except KeyboardInterrupt:
            pool.terminate()
            runner.stop()
            say("Stopped. The same command carries on.")
            raise
    return errors


@dataclass
class Processes:
    """Runs each point as a command of its own, so that a crash or a kill ends only that point."""

    command: Sequence[str]
    """What follows `etude`, up to the overrides."""
    _started: list[Child] = field(default_factory=list)
    _stopped: bool = False
    _lock: Lock = field(default_factory=Lock)

    def run(self, point: Point, folder: Path, say: Say) -> None:
        words = [*self.command, *point.overrides, "--out", os.fspath(folder)]
        path = folder.with_name(f"{folder.name}.log")
        error, last = [], ""
        with ExitStack() as stack:
            # A file and not a pipe, which a program that the environment left running would hold.
            with files.writing(path):
                output = stack.enter_context(path.open("ab"))
            log = stack.enter_context(path.open("rb"))
            log.seek(0, os.SEEK_END)
            process = stack.enter_context(self._start(words, output))
            for line in filter(str.strip, _follow(log, process)):
                say(line)
                last = line
                if line.startswith("Error: "):
                    error = [line.removeprefix("Error: ")]
                elif error:
                    error.append(line)
            status = process.status or 0
        if status < 0:
            raise RunError(f"Its process was ended by a signal: {signal.strsignal(-status)}.")
        if status:
            raise RunError("\n".join(error) or f"It exited with status {status}. {last}")

    def stop(self) -> None:
        """Stop every process, and wait for each to save."""
        with self._lock:
            self._stopped = True
        for process in self._started:
            process.request_stop()
        for process in self._started:
            process.wait()

    def _start(self, words: Sequence[str], output: BinaryIO) -> Child:
        # It may import from the working directory only if this process may.
        flags = [] if os.getcwd() in sys.path else ["-P"]
        with self._lock:
            if self._stopped:
                raise RunError("The sweep was stopped.")
            command = [sys.executable, *flags, "-m", "etude", *words]
            process = Child(command, output=output, orphan_seconds=0)
            self._started.append(process)
        return process


def _follow(log: BinaryIO, process: Child) -> Iterator[str]:
    """The lines that are added to `log` until the process ends."""
    unfinished, running = b"", True
    while running:
        time.sleep(POLL_SECONDS)
        running = process.status is None
        *lines, unfinished = (unfinished + log.read()).split(b"\n")
        yield from (line.decode(errors="replace") for line in lines)
    yield unfinished.decode(errors="replace")
