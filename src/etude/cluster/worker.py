"""The one kind of Ray actor. What it holds is given to it: a rank, samplers or environments.

All of its torch work is on one thread, which samples whenever it has nothing else to do. Its event
loop stays free to pass messages and to show that it is alive.
"""

import asyncio
import logging
import os
import pickle
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude._version import __version__
from etude.cluster.file_sync import FileSync
from etude.core.engines import Loss, Request, Sample
from etude.optim.allocator import retained_memory
from etude.sampler.loop import EngineLoop
from etude.system.rpc import RpcChannel

if TYPE_CHECKING:
    from etude.engines.spec import Engines


class RayWorker:
    def __init__(
        self, environment: Mapping[str, str], file_server: Any, retains_memory: bool
    ) -> None:
        os.environ.update(environment)
        self.files = FileSync(file_server)
        self.engines: dict[str, Engines] = {}
        self.handlers: dict[str, Callable[..., Awaitable[Any]]] = {"sample": self._sample}
        self.channel = RpcChannel(self.handlers)
        self.closers: list[Callable[[], Any]] = [self.files.close]
        self.losses: dict[str, Loss] = {}
        self.process_groups: dict[str, Any] = {}
        """Each policy's group for broadcasting weights."""
        self.weight_folders: dict[str, Path] = {}
        """The driver's folder that each policy's sampler was last loaded from."""
        self._loop = EngineLoop()
        self._fault: BaseException | None = None
        self._notices = _LogBuffer()
        logging.getLogger("etude").addHandler(self._notices)
        if retains_memory:
            self._retained_memory = retained_memory()
            self._retained_memory.__enter__()
        threading.Thread(target=self._work, name="etude-engines", daemon=True).start()

    def add_engines(self, policy: str, engines: "Engines") -> None:
        """Hold a policy's engines, and step its sampler from now on."""
        self.engines = self.engines | {policy: engines}  # the event loop reads it meanwhile
        self._loop.set_engines(e.sampler for e in self.engines.values() if e.sampler)

    async def hello(self) -> dict[str, Any]:
        import ray

        node, host = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return {"node": node, "host": host, "pid": os.getpid(), "version": __version__}

    async def ping(self) -> tuple[list[str], BaseException | None, float]:
        notices, self._notices.messages = self._notices.messages, []
        return notices, self._fault, time.monotonic() - self._loop.heartbeat

    async def run(self, call: bytes) -> Any:
        """A pickled `function(worker, *arguments)`, between two steps of sampling.

        It is unpickled there too, since that may import torch, and the loop must go on answering.
        """

        def job() -> Any:
            function, arguments = pickle.loads(call)
            return function(self, *arguments)

        return await self._loop.call(job)

    async def post(self, messages: list[Sequence[Any]]) -> None:
        self.channel.receive(messages)

    async def poll(self) -> list[Sequence[Any]]:
        return await self.channel.outgoing()

    async def close(self) -> None:
        self.channel.close("the run has ended")
        for close in reversed(self.closers):
            with suppress(Exception):
                if asyncio.iscoroutine(closing := close()):
                    await closing

    async def _sample(
        self, policy: str, requests: Sequence[Request]
    ) -> tuple[list[Sample], dict[str, float]]:
        sampler = self.engines[policy].sampler
        assert sampler
        return await sampler.sample(requests), sampler.counters()

    def _work(self) -> None:
        """After a sampler fails, `ping` reports the error, and only jobs go on."""
        while True:
            try:
                self._loop.run_forever()
            except Exception as error:
                self._fault = error
                self._loop.set_engines([])


class _LogBuffer(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
