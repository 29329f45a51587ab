"""Answering the host's requests, one at a time, and holding the code to its limits.

As process 1 of its namespace, it cannot be signalled from inside, and when it ends all the rest do.
It ends when its channel closes, so a sandbox dies with its parent.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import errno
import marshal
import os
import resource
import select
import sys
import time

from . import files, programs, usage, wire
from .confine import CHANGES, confine, filter_calls, hide

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .container import Baseline
    from .tunnel import Tunnel

CHANNEL = 0
CHECK_SECONDS = 0.02


class ForkedProcess:
    """A process, and the supervisor's ends of its pipes."""

    def __init__(self, program: Callable[[], int], limits: dict[str, int], lasting: bool) -> None:
        (child_input, self.input), (self.done, child_done) = os.pipe(), os.pipe()
        (self.out, child_out), (self.err, child_err) = os.pipe(), os.pipe()
        self.status: int | None = None
        self.pid = os.fork()
        if self.pid == 0:
            ends = {0: child_input, 1: child_out, 2: child_err}
            if lasting:
                ends[0] = os.open(os.devnull, os.O_RDONLY)
                ends.update({programs.WORK: child_input, programs.DONE: child_done})
            _become(program, ends, limits)
        for descriptor in (child_input, child_done, child_out, child_err):
            os.close(descriptor)
        for descriptor in (self.input, self.out, self.err):
            os.set_blocking(descriptor, False)

    def close_input(self) -> None:
        if self.input >= 0:
            os.close(self.input)
            self.input = -1

    def close(self) -> None:
        self.close_input()
        for descriptor in (self.done, self.out, self.err):
            os.close(descriptor)


def _become(program: Callable[[], int], ends: dict[int, int], limits: dict[str, int]) -> None:
    """In a forked child: take these descriptors and limits, run the program, and exit."""
    status = 1
    try:
        os.setsid()  # or kill(0) would reach the process that holds the sandbox
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGPIPE):
            signal.signal(number, signal.SIG_DFL)
        for target, descriptor in ends.items():
            os.dup2(descriptor, target)
        os.closerange(3, programs.WORK)
        for name, most in limits.items():
            try:
                resource.setrlimit(getattr(resource, name), (most, most))
            except (ValueError, OSError):  # the host's own limit is lower
                continue
        status = program()
        programs.flush()
    finally:
        os._exit(status)


class Supervisor:
    """The sandbox's first process. Each request names one of its public methods."""

    def __init__(self, settings: dict[str, Any], listener: int, oom: usage.OomKills | None) -> None:
        self.settings, self.oom = settings, oom
        self.isolated = os.getpid() == 1 and settings["isolated"]
        self.limits = {
            "RLIMIT_CORE": 0,
            "RLIMIT_NOFILE": 1024,
            "RLIMIT_DATA": settings["memory"],
            "RLIMIT_FSIZE": settings["disk"],
        }
        if self.isolated and not settings["container"]:  # whose users are other containers' too
            self.limits["RLIMIT_NPROC"] = settings["processes"] + 2 + settings["tunnelled"]
        self.children: dict[int, ForkedProcess] = {}
        self.shared = usage.SharedMappings(listener, settings["memory"], self.children)
        self.sessions: dict[str, ForkedProcess] = {}
        self.groups: set[int] = set()
        self.baseline: Baseline | None = None
        self.tunnel: Tunnel | None = None
        if settings["tunnelled"]:
            from .tunnel import begin

            self.tunnel = begin(settings["secret"])
        self.woken, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a handler would let the code signal it
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        wire.send(CHANNEL, [b"ok"])
        while request := wire.read_frame(CHANNEL):
            name, *arguments = marshal.loads(request)
            try:
                reply = [b"ok", *getattr(self, name)(*arguments)]
            except OSError as error:
                reply = [b"%d" % (error.errno or 0), str(error.strerror or error).encode()]
            except (RecursionError, MemoryError):
                reply = [b"0", b"the files are too deep or too large"]
            wire.send(CHANNEL, reply)

    def ping(self) -> list[bytes]:
        """Once this is answered, the last request and its reply have been freed."""
        return []

    def read(self, path: str) -> list[bytes]:
        return [files.read(path, self.settings["disk"])]

    def write(self, path: str, data: bytes) -> list[bytes]:
        if len(data) > self._files_room():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        files.write(path, data)
        return []

    def unpack(self, fields: list[bytes], is_layer: bool) -> list[bytes]:
        files.unpack("/" if self.settings["in_image"] else ".", fields, is_layer)
        return []

    def take_baseline(self) -> list[bytes]:
        from .container import Baseline

        self.baseline = Baseline()
        return []

    def pack(self) -> list[bytes]:
        if self.baseline and self.settings["in_image"]:
            return self.baseline.pack(min(self.settings["disk"], self.settings["memory"]))
        if self.settings["layers"]:
            return files.pack(f"/proc/self/fd/{CHANGES}", self.settings["disk"], is_layer=True)
        return files.pack(".", self.settings["disk"])

    def listen(self, port: int) -> list[bytes]:
        """Send the host a listening socket."""
        import _socket

        if self.tunnel:
            self.tunnel.listen(port)
            return []
        listener, descriptors = _socket.socket(), []
        try:
            listener.bind(("127.0.0.1", port))
            listener.listen(128)
            descriptors.append(listener.detach())
        finally:
            _hand_over(descriptors)
            listener.close()
        return []

    def run(self, arguments: list[str], stdin: bytes, seconds: float) -> list[bytes]:
        return self._watch(self._start(lambda: programs.command(arguments)), stdin, seconds)

    def python(self, code: str, stdin: bytes, seconds: float) -> list[bytes]:
        if boot := self.settings["image_boot"]:
            return self._watch(self._start(lambda: programs.in_image(boot, code)), stdin, seconds)
        return self._watch(self._start(lambda: programs.script(code, stdin)), stdin, seconds)

    def shell(self, text: bytes, seconds: float) -> list[bytes]:
        arguments = ["bash", "--norc", "-c", programs.SHELL, "bash"]
        child = self._session("shell", lambda: programs.command(arguments))
        return self._watch(child, text.replace(b"\0", b"") + b"\0", seconds)

    def interpret(self, code: bytes, seconds: float) -> list[bytes]:
        boot = self.settings["image_boot"]
        program = (lambda: programs.in_image(boot, None)) if boot else programs.interpreter
        return self._watch(self._session("python", program), wire.frame(code), seconds)

    def signal_all(self, number: int) -> None:
        targets = [-1] if self.isolated else [-group for group in self.groups]
        for target in targets:
            try:
                os.kill(target, number)
            except OSError:
                if -target not in self.children:  # or it has yet to begin its group
                    self.groups.discard(-target)

    def _files_room(self) -> int:
        """How much more memory files may take."""
        held = usage.files(self.settings["in_memory"])[0] if self.isolated else 0
        return int(self.settings["memory"] - held)

    def _is_disk_over(self) -> bool:
        """In a container, no mount has a size that would hold the files."""
        return self.baseline is not None and self.baseline.is_over(self.settings["disk"])

    def _start(self, program: Callable[[], int], lasting: bool = False) -> ForkedProcess:
        if self.oom:
            self.oom.spare_supervisor(False)
        try:
            child = ForkedProcess(program, self.limits, lasting)
        finally:
            if self.oom:
                self.oom.spare_supervisor(True)
        self.children[child.pid] = child
        self.groups.add(child.pid)
        return child

    def _session(self, name: str, program: Callable[[], int]) -> ForkedProcess:
        self._reap()
        if name in self.sessions and self.sessions[name].status is not None:
            self.sessions.pop(name).close()
        if name not in self.sessions:
            self.sessions[name] = self._start(program, lasting=True)
        return self.sessions[name]

    def _reap(self, block: bool = False) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, 0 if block else os.WNOHANG)
            except ChildProcessError:
                return
            if not pid:
                return
            if child := self.children.pop(pid, None):
                killed = os.WIFSIGNALED(status)
                child.status = 128 + os.WTERMSIG(status) if killed else os.WEXITSTATUS(status)

    def _watch(self, child: ForkedProcess, stdin_data: bytes, seconds: float) -> list[bytes]:
        """Run one call. Between calls all is stopped, so what is left running costs nothing."""
        started = time.monotonic()
        lasting = child in self.sessions.values()
        outputs = {child.out: bytearray(), child.err: bytearray()}
        self.signal_all(signal.SIGCONT)
        status, limit = self._follow(child, stdin_data, outputs, lasting, started, seconds)
        if self.oom and self.oom.has_new():
            limit = "memory"
        if limit:
            for running in self.children:  # one that is not yet in a group of its own
                os.kill(running, signal.SIGKILL)
            self.signal_all(signal.SIGKILL)
            self._reap(block=True)
            if self.oom:
                self.oom.has_new()  # any more were this call's too
        self.signal_all(signal.SIGSTOP)
        if self.shared.is_used:
            self.shared.held(usage.processes()[0])  # which forgets those that have gone
        if not limit and self._files_room() < 0:
            limit = "memory"
        if not limit and self._is_disk_over():
            limit = "disk"
        if self.baseline:
            self.baseline.settle(self.settings["disk"])
        most = self.settings["output"]
        for descriptor, output in outputs.items():
            while len(output) <= most and _drain(descriptor, output):
                pass
        limit = limit or ("output" if sum(map(len, outputs.values())) > most else "")
        if not lasting:
            child.close()
        outcome = f"{137 if status is None else status} {time.monotonic() - started} {limit}"
        return [outcome.encode(), *(bytes(output[:most]) for output in outputs.values())]

    def _follow(
        self,
        child: ForkedProcess,
        stdin_data: bytes,
        outputs: dict[int, bytearray],
        lasting: bool,
        started: float,
        seconds: float,
    ) -> tuple[int | None, str]:
        """The child's status, or the limit that was passed."""
        reading = [CHANNEL, self.woken, *outputs]
        if lasting:
            reading.append(child.done)
        if self.shared.listener >= 0:
            reading.append(self.shared.listener)
        unsent = memoryview(stdin_data)
        check_at = started + CHECK_SECONDS
        cpu_at_start = None
        while child.status is None:
            if not unsent and not lasting:
                child.close_input()
            wait = max(min(check_at, started + seconds) - time.monotonic(), 0)
            writing = [child.input] if unsent else []
            readable, writable, _ = select.select(reading, writing, [], wait)
            if CHANNEL in readable:
                raise SystemExit
            if writable:
                try:
                    unsent = unsent[os.write(child.input, unsent) :]
                except BrokenPipeError:
                    unsent = unsent[:0]
                except BlockingIOError:
                    pass
            for descriptor in readable:
                if descriptor == self.woken:
                    os.read(descriptor, 4096)
                    self._reap()
                elif descriptor == self.shared.listener:
                    self.shared.answer()
                elif descriptor != child.done:
                    if not _drain(descriptor, outputs[descriptor]):
                        reading.remove(descriptor)
                elif report := os.read(descriptor, 64):
                    return int(report) if report.strip().isdigit() else 1, ""
                else:
                    reading.remove(descriptor)
            now = time.monotonic()
            if sum(map(len, outputs.values())) > self.settings["output"]:
                return None, "output"
            if child.status is None and now >= started + seconds:
                return None, "time"
            if self.isolated and now >= check_at:
                folders, threads, cpu = usage.processes()
                memory, too_many_files = usage.files(self.settings["in_memory"])
                memory += usage.private_bytes(folders) + self.shared.held(folders)
                memory += usage.pipe_bytes(folders) + usage.socket_bytes()
                if cpu_at_start is None:
                    cpu_at_start = cpu
                if threads > self.settings["processes"]:
                    return None, "processes"
                if too_many_files or self._is_disk_over():
                    return None, "disk"
                if memory > self.settings["memory"] or (self.oom and self.oom.has_new()):
                    return None, "memory"
                if cpu - cpu_at_start > seconds:
                    return None, "time"
            if now >= check_at:
                check_at = now + CHECK_SECONDS
        return child.status, ""


def _drain(descriptor: int, output: bytearray) -> bool:
    try:
        data = os.read(descriptor, 1 << 16)
    except BlockingIOError:
        return False
    output += data
    return bool(data)


def _hand_over(descriptors: list[int]) -> None:
    """Send the host these, on one byte that comes before the next reply, and close them here."""
    import _socket

    channel = _socket.socket(fileno=CHANNEL)
    numbers = b"".join(number.to_bytes(4, sys.byteorder) for number in descriptors)
    channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)])
    channel.detach()
    for descriptor in descriptors:
        os.close(descriptor)


def main(settings: dict[str, Any]) -> None:
    copies = settings["snapshot"]
    oom = usage.OomKills() if settings["in_cgroup"] else None
    if settings["container"]:
        from .container import enter

        oom = enter(settings)
    if settings["confine"]:
        is_mounted, folders = confine(bool(copies), settings["layers"], settings["shared_bytes"])
        copies = None if is_mounted else copies
        if len(folders) == 1:
            settings["in_memory"] = ["/dev/shm"]
        _hand_over(folders)
    listener = filter_calls(*settings["filter"]) if settings["filter"][0] else -1
    if settings["isolated"]:
        hide()
    if settings["layers"]:
        os.environ.clear()
        os.environ.update(settings["environment"])
        os.makedirs(settings["workspace"], exist_ok=True)
    os.chdir(settings["workspace"])
    if copies:
        import shutil

        for entry in os.scandir(copies):  # not the top folder's own rights, which may not be ours
            if entry.is_dir(follow_symlinks=False):
                shutil.copytree(entry.path, entry.name, symlinks=True)
            else:
                shutil.copy2(entry.path, entry.name, follow_symlinks=False)
    supervisor = Supervisor(settings, listener, oom)
    try:
        supervisor.serve()
    finally:
        supervisor.signal_all(signal.SIGKILL)
        os._exit(0)
