"""A supervised process. It holds its folder's lock while it works, so no two ever share one.

It stops when the service ends, however that happens, and leaves how it ended in the folder.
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

import psutil

from etude.core.errors import EtudeError, describe
from etude.system import files

LOG, OUTCOME, LOCK = "log.txt", "outcome.json", "lock"
ORPHAN_SECONDS = 8.0
"""How long one may take to save, once the service has died."""
PRELOADED = ["etude.service.preload"]
FORKS = sys.platform == "linux"

Work = Callable[[], dict[str, Any] | None]
"""Returns its result. A signal to stop reaches it as KeyboardInterrupt."""


def warm_up() -> None:
    """Importing torch and transformers takes seconds, so CPU processes fork from one that has."""
    if FORKS:
        multiprocessing.set_forkserver_preload(PRELOADED)
        multiprocessing.forkserver.ensure_running()


class Supervised:
    def __init__(self, folder: Path, work: Work, cpus: float, gpus: Sequence[str]) -> None:
        self.folder = folder
        self._deadline: float | None = None
        context: Any = multiprocessing.get_context("forkserver" if FORKS and not gpus else "spawn")
        arguments = folder, pickle.dumps(work), max(int(cpus), 1), gpus
        self._process = context.Process(target=_main, args=arguments)
        self._process.start()
        self.sentinel: int = self._process.sentinel

    def stop(self, seconds: float) -> None:
        """Call it again and again. A second signal would cut its save short, so it sends one."""
        if self._deadline is None:
            self._deadline = time.monotonic() + seconds
            self._process.terminate()
        elif time.monotonic() > self._deadline:
            self.kill()

    def kill(self) -> None:
        self._process.kill()

    def has_ended(self) -> bool:
        if self._process.is_alive():
            return False
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)  # whatever it left
        self._process.close()
        return True

    def memory_gb(self) -> float:
        """With its children's, and without the pages of files."""
        total = 0
        with suppress(psutil.Error):
            own = psutil.Process(self._process.pid)
            for process in (own, *own.children(recursive=True)):
                with suppress(psutil.Error):  # it may just have ended
                    size = process.memory_info()
                    total += size.rss - getattr(size, "shared", 0)
        return total / 1e9


def outcome_in(folder: Path) -> dict[str, Any]:
    """Empty if it was killed."""
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / OUTCOME).read_bytes()))
    return {}


def outlast(folder: Path, deadline: float) -> None:
    """Wait for a process of an earlier service to leave the folder, or else kill it."""
    with suppress(FileNotFoundError), (folder / LOCK).open() as lock:
        while True:
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() > deadline:
                with suppress(OSError, ValueError):
                    os.killpg(int((folder / LOCK).read_text()), signal.SIGKILL)
            time.sleep(0.02)


def _main(folder: Path, work: bytes, threads: int, gpus: Sequence[str]) -> None:
    os.setsid()
    lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX)
    service = multiprocessing.parent_process()
    if service is None or not service.is_alive():  # the next one may already have run this
        os._exit(0)
    os.ftruncate(lock, 0)
    os.write(lock, str(os.getpid()).encode())
    _settle_in(folder, threads, gpus)
    outcome: dict[str, Any] = {"state": "stopped"}
    try:
        try:
            stopping = _stop_once()
            threading.Thread(target=_follow, args=(service, stopping), daemon=True).start()
            outcome = {"state": "finished", "result": pickle.loads(work)()}
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except KeyboardInterrupt:
        pass
    except BaseException as error:
        known = isinstance(error, EtudeError)
        outcome = {"state": "failed", "error": str(error) if known else describe(error)}
        with suppress(OSError):
            print(f"Error: {error}" if known else traceback.format_exc(), file=sys.stderr)
    with suppress(EtudeError):
        files.write_text(folder / OUTCOME, files.to_json(outcome))
    os._exit(0)


def _settle_in(folder: Path, threads: int, gpus: Sequence[str]) -> None:
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # its own children start as they usually do
    log = os.open(LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
    notices, logger = logging.StreamHandler(), logging.getLogger("etude")
    notices.setFormatter(logging.Formatter("Note: %(message)s"))
    logger.handlers, logger.propagate = [notices], False
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.pop("ETUDE_API_KEY", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def _stop_once() -> threading.Event:
    """The event is set by any SIGTERM, even while the training loop has its own handler."""
    stopping, (heard, told) = threading.Event(), os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    def listen() -> None:
        while os.read(heard, 1)[0] != signal.SIGTERM:
            pass
        stopping.set()

    threading.Thread(target=listen, daemon=True).start()
    return stopping


def _follow(service: Any, stopping: threading.Event) -> None:
    service.join()
    if not stopping.is_set():
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(ORPHAN_SECONDS)
    os.killpg(0, signal.SIGKILL)
