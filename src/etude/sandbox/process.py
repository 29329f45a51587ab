"""A running supervisor, and the host's side of its channel. Nothing that it says is trusted."""

import asyncio
import marshal
import os
import signal
import socket
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

from etude.core.errors import SandboxError
from etude.sandbox import backends
from etude.sandbox.config import SandboxConfig
from etude.sandbox.inside import wire
from etude.sandbox.inside.confine import SNAPSHOT, WORKSPACE
from etude.sandbox.snapshot import Snapshot
from etude.sandbox.system import System

START_SECONDS, CLOSE_SECONDS = 60.0, 5.0
MODULES = ("wire", "files", "programs", "usage", "confine", "supervisor")


@cache
def _modules(compiled: bool) -> list[tuple[str, Any]]:
    """Compiled, if the Python inside is this one: that is a quarter of a sandbox's start."""
    sources = {f"_etude.{n}": (Path(wire.__file__).parent / f"{n}.py").read_text() for n in MODULES}
    return [
        (name, compile(source, name, "exec", optimize=2) if compiled else source)
        for name, source in {"_etude": "", **sources}.items()
    ]


class Process:
    def __init__(self, config: SandboxConfig, system: System, snapshot: Snapshot | None) -> None:
        self.snapshot = snapshot  # its files must last as long as this does
        self._most = (config.disk_mb << 20) + (config.output_kb << 11) + (64 << 20)
        launch = backends.plan(config, system, snapshot)
        self._scratch = launch.scratch
        settings = {
            "memory": config.memory_mb << 20,
            "disk": config.disk_mb << 20,
            "output": config.output_kb << 10,
            "processes": config.processes,
            "workspace": WORKSPACE,
            "snapshot": snapshot and SNAPSHOT,
            "isolated": True,
            "confine": False,
        }
        self._opening = marshal.dumps(
            (_modules(system.is_own_python), settings | launch.settings), 4
        )
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._child = subprocess.Popen(
                    launch.command,
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=launch.environment,
                    cwd="/",
                    start_new_session=True,  # no terminal, and a group to end it by
                )
            except BaseException:
                self._socket.close()
                raise
        self._socket.setblocking(False)
        self.closed = False
        self.lost = False
        """It ended by itself, or stopped answering."""

    @classmethod
    async def start(cls, config: SandboxConfig, system: System, snapshot: Snapshot | None) -> Self:
        try:
            process = cls(config, system, snapshot)
        except OSError as error:
            raise SandboxError(f"a sandbox could not be started: {error}") from error
        said = process._child.stdout
        assert said
        with said:
            try:
                await process._exchange(
                    b"%16d" % len(process._opening) + process._opening, START_SECONDS
                )
            except SandboxError as error:
                os.set_blocking(said.fileno(), False)
                lines = (said.read(1 << 16) or b"").decode(errors="replace").strip().splitlines()
                raise SandboxError(
                    f"a sandbox could not be started: {lines[-1] if lines else error}"
                ) from None
        process._opening = b""
        return process

    async def ask(self, request: tuple[Any, ...], seconds: float) -> list[bytes]:
        state, *fields = await self._exchange(wire.frame(marshal.dumps(request, 4)), seconds)
        if state != b"ok":
            about = [request[1]] if request[0] in ("read", "write") else []
            raise OSError(int(state), fields[0].decode(errors="replace"), *about)
        return fields

    async def close(self) -> None:
        """When this returns, every process of the sandbox has ended."""
        if self.closed:
            return
        self.closed = True
        self._socket.close()
        try:
            async with asyncio.timeout(CLOSE_SECONDS):
                pause = 0.001
                while self._child.poll() is None:
                    await asyncio.sleep(pause)
                    pause = min(pause * 1.5, 0.05)
        except TimeoutError:
            pass
        finally:
            if self._child.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait()
            if self._scratch:
                self._scratch.close()
            self.snapshot = None

    async def _exchange(self, data: bytes, seconds: float) -> list[bytes]:
        if self.closed:
            raise SandboxError("the sandbox is closed")
        try:
            async with asyncio.timeout(seconds):
                await asyncio.get_running_loop().sock_sendall(self._socket, data)
                size = int.from_bytes(await self._read(8))
                if not 0 < size <= self._most:
                    raise ConnectionError
                return _fields(await self._read(size))
        except BaseException as error:
            await self.close()  # its reply would be taken for the next call's
            if isinstance(error, OSError):
                self.lost = True
                what = "did not answer" if isinstance(error, TimeoutError) else "ended by itself"
                raise SandboxError(f"the sandbox {what}") from None
            raise

    async def _read(self, size: int) -> memoryview:
        data, filled = memoryview(bytearray(size)), 0
        while filled < size:
            count = await asyncio.get_running_loop().sock_recv_into(self._socket, data[filled:])
            if not count:
                raise ConnectionError
            filled += count
        return data


def _fields(data: memoryview) -> list[bytes]:
    fields = []
    while data:
        end = 8 + int.from_bytes(data[:8])
        fields.append(bytes(data[8:end]))
        data = data[end:]
    return fields
