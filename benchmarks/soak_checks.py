"""What the soaks share: a disk that can be filled, and checks of records, litter and resources.

A soak is process 1 of a namespace of its own. So it sees its own processes and no others, and
becomes the parent of any orphan.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import transformers
from common import HERE
from safetensors.torch import load_file

sys.path.append(str(HERE.parent))

UNSHARE = ["unshare", "--pid", "--kill-child", "--mount-proc"]
TIMES = ("seconds", "_wait")
"""The ends of the keys that may differ."""
INEXACT = ("step", "group", "unscored", "error")
"""The keys that must agree where samples cannot."""


def enter_namespace():
    if os.getpid() != 1:
        os.execvp("unshare", [*UNSHARE, sys.executable, *sys.argv])
    os.environ["OMP_NUM_THREADS"] = "1"
    transformers.logging.disable_progress_bar()


@contextmanager
def workplace(keep):
    folder = Path(tempfile.mkdtemp(prefix="soak-"))
    yield folder
    if not keep:
        shutil.rmtree(folder)


class Disk:
    """A tmpfs that holds all that is written: results, temporary files and the cache."""

    def __init__(self, folder, name):
        self.path, self.log = folder / name, folder / f"{name}.log"
        self.environment = {"TMPDIR": f"{self.path}/tmp", "XDG_CACHE_HOME": f"{self.path}/cache"}

    def __enter__(self):
        self.path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "none", self.path], check=True)
        (self.path / "tmp").mkdir()
        self._mounts = len(psutil.disk_partitions(all=True))
        return self

    def __exit__(self, *_):
        for results in {self.path / "run", self.path / "data"} & set(self.path.iterdir()):
            shutil.copytree(results, self.log.with_suffix(".results"))
        subprocess.run(["umount", "--lazy", self.path], check=True)

    @contextmanager
    def full(self, room):
        """Within the block, only so many more bytes fit."""
        usage = shutil.disk_usage(self.path)
        while not self._resize(shutil.disk_usage(self.path).used + room + 4096):
            pass  # more has been written meanwhile
        yield
        self._resize(usage.total)

    def litter(self):
        """Half-written and temporary files, and mounts."""
        found = [*self.path.rglob("*.partial"), *self.path.rglob("etude-sandbox-*/*")]
        mounts = psutil.disk_partitions(all=True)[self._mounts :]
        return [str(p.relative_to(self.path)) for p in found] + [m.mountpoint for m in mounts]

    def _resize(self, size):
        command = ["mount", "-o", f"remount,size={size}", self.path]
        return not subprocess.run(command, stderr=subprocess.DEVNULL).returncode


def processes():
    """All that run here, but for this one."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.NoSuchProcess, ChildProcessError):
            if process.pid != 1 and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
            elif process.ppid() == 1:
                os.waitpid(process.pid, os.WNOHANG)
    return found


def command_of(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def left_running(is_watched, seconds=15):
    """The commands of the watched processes that do not end."""
    deadline = time.monotonic() + seconds
    while (left := [*filter(is_watched, processes())]) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(map(command_of, left))


@contextmanager
def measured(used):
    """Appends all processes' seconds of CPU and their peak of private MB."""

    def seconds():
        running = sum(sum(process.cpu_times()[:4]) for process in processes())
        return running + sum(os.times()[2:4])

    def watch():
        while not ended.wait(0.1):
            with suppress(psutil.Error):
                sizes.append(sum(p.memory_full_info().uss for p in set(processes()) - before))

    sizes, ended, before, began = [], threading.Event(), set(processes()), seconds()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    yield
    left_running(lambda process: process not in before)
    ended.set()
    watcher.join()
    used.append((seconds() - began, max(sizes) / 1e6))


def growth_row(used):
    seconds, memory = zip(*used, strict=True)
    return {
        "processor's seconds": "{:.1f} to {:.1f}".format(*seconds),
        "MB": "{:.0f} to {:.0f}".format(*memory),
    }


def records(run, exact=True):
    """All that a run keeps of its steps, evaluations, episodes and videos, and its last weights."""
    found = {path.relative_to(run): True for path in run.glob("videos/*")}
    is_evaluation = not (run / "checkpoints").exists() and (run / "eval_tasks.jsonl").exists()
    for pattern in ("metrics.jsonl", "evals.jsonl", "*episodes/step-*.jsonl"):
        for path in run.rglob(pattern):
            rows = map(json.loads, path.read_bytes().splitlines())
            kept = [{k: v for k, v in row.items() if not k.endswith(TIMES)} for row in rows]
            if is_evaluation:  # It carries on with an empty KV cache, which rounds otherwise.
                for turn in (t for row in kept if "branches" in row for t in row["turns"]):
                    del turn["logprobs"]
            found[path.relative_to(run)] = kept if exact else [[*map(r.get, INEXACT)] for r in kept]
    for checkpoints in run.rglob("checkpoints"):
        for path in max(checkpoints.glob("step-*")).rglob("*.safetensors"):
            weights = {name: x.float().tolist() for name, x in load_file(path).items()}
            found[path.relative_to(run)] = weights if exact else list(weights)
    return found


def differences(found, expected):
    return sorted(str(key) for key in {*found, *expected} if found.get(key) != expected.get(key))


def says_full(message):
    return "disk is full" in message or "no space left" in message.lower()


def listed(names):
    return "; ".join(list(dict.fromkeys(names))[:4]) or "none"
