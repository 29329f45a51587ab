"""The supervised processes that run jobs and loaded models.

A process holds its folder's lock while it works, so no two ever share a folder. It stops when the
service ends, however that happens, and writes how it ended into the folder. In the service, only
the scheduler's thread calls this module; `_main` and what follows it run in the child.
"""

import fcntl
import json
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.core.errors import EtudeError, describe
from etude.service import memory
from etude.system import files

LOG_FILE = "log.txt"
OUTCOME_FILE = "outcome.json"
LOCK_FILE = "lock"
ORPHAN_SECONDS = 8.0
"""How long a process may take to save, once the service has died."""
CANNOT_WRITE = os.EX_IOERR
"""The exit status of a process that could not write to its folder, even how it ended."""
PRELOADED = ["etude.service.preload"]
CAN_FORK = sys.platform == "linux"

Work = Callable[[], dict[str, Any] | None]
"""What a process does. It returns its result, and a signal to stop reaches it as Ctrl-C does."""
Outcome = dict[str, Any]
"""How a process ended: a `state`, and a `result` or an `error`. Empty if it was killed."""


def start_fork_server() -> None:
    """Importing torch and transformers takes seconds, so CPU processes fork from one that has."""
    if CAN_FORK:
        multiprocessing.set_forkserver_preload(PRELOADED)
        multiprocessing.forkserver.ensure_running()


class SupervisedProcess:
    def __init__(self, folder: Path, work: Work, cpus: float, gpus: Sequence[str]) -> None:
        self.folder = folder
        self._deadline: float | None = None
        method = "forkserver" if CAN_FORK and not gpus else "spawn"
        context: Any = multiprocessing.get_context(method)
        arguments = folder, pickle.dumps(work), max(int(cpus), 1), gpus
        self._process = context.Process(target=_main, args=arguments)
        self._process.start()
        self.sentinel: int = self._process.sentinel

    def stop(self, seconds: float) -> None:
        """Call repeatedly: the first call sends SIGTERM, and one after `seconds` kills.

        There is only one SIGTERM, since a second would cut the process's save short.
        """
        if self._deadline is None:
            self._deadline = time.monotonic() + seconds
            self._process.terminate()
        elif time.monotonic() > self._deadline:
            self.kill()

    def kill(self) -> None:
        self._process.kill()

    def poll(self) -> Outcome | None:
        """Returns None while the process runs. Once it has ended, kills whatever it left behind."""
        if self._process.is_alive():
            return None
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.exitcode
        self._process.close()
        if status == CANNOT_WRITE:
            error = "Its process could not write to its folder. The service's disk may be full."
            return {"state": "failed", "error": error}
        return read_outcome(self.folder)

    def memory_gb(self) -> float:
        return memory.held_bytes(self._process.pid) / 1e9


def prepare_folder(folder: Path) -> None:
    """Creates a process's folder, or clears the outcome of the last process in it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / OUTCOME_FILE).unlink(missing_ok=True)


def read_outcome(folder: Path) -> Outcome:
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / OUTCOME_FILE).read_bytes()))
    return {}


def wait_for_orphan(folder: Path, deadline: float) -> None:
    """Waits for a process of an earlier service to leave a folder, and kills it at the deadline."""
    with suppress(FileNotFoundError), (folder / LOCK_FILE).open() as lock:
        while True:
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > deadline:
                with suppress(OSError, ValueError):
                    os.killpg(int((folder / LOCK_FILE).read_text()), signal.SIGKILL)
            time.sleep(0.02)


def _main(folder: Path, work: bytes, threads: int, gpus: Sequence[str]) -> None:
    os.setsid()
    try:
        lock = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        service = multiprocessing.parent_process()
        if service is None or not service.is_alive():  # The next service may already have run this.
            os._exit(0)
        os.ftruncate(lock, 0)
        os.write(lock, str(os.getpid()).encode())
        _set_up(folder, threads, gpus)
    except OSError:
        os._exit(CANNOT_WRITE)
    outcome: Outcome = {"state": "stopped"}
    try:
        try:
            stopping = _handle_sigterm()
            threading.Thread(target=_watch_parent, args=(service, stopping), daemon=True).start()
            outcome = {"state": "finished", "result": pickle.loads(work)()}
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except KeyboardInterrupt:
        pass
    except BaseException as error:
        expected = isinstance(error, EtudeError)
        outcome = {"state": "failed", "error": str(error) if expected else describe(error)}
        with suppress(OSError):
            print(f"Error: {error}" if expected else traceback.format_exc(), file=sys.stderr)
    try:
        files.write_text(folder / OUTCOME_FILE, files.to_json(outcome))
    except EtudeError:
        os._exit(CANNOT_WRITE)
    os._exit(0)


def _set_up(folder: Path, threads: int, gpus: Sequence[str]) -> None:
    """Sends all output to the folder's log, and limits the process to its threads and GPUs."""
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # Its children start as they usually do.
    log = os.open(LOG_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    logger = logging.getLogger("etude")
    logger.handlers = [handler]
    logger.propagate = False
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.pop("ETUDE_API_KEY", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def _handle_sigterm() -> threading.Event:
    """Makes SIGTERM raise KeyboardInterrupt.

    The event is set by any SIGTERM, even while the training loop has its own handler.
    """
    stopping = threading.Event()
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def listen() -> None:
        while os.read(read_end, 1)[0] != signal.SIGTERM:
            pass
        stopping.set()

    threading.Thread(target=listen, daemon=True).start()
    return stopping


def _watch_parent(service: Any, stopping: threading.Event) -> None:
    service.join()
    if not stopping.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)
