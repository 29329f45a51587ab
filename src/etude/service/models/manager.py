"""The loaded models, from the service's side. It is the scheduler's line for them."""

import asyncio
import itertools
import os
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etude.core.errors import RunError, WorkerDied
from etude.model.source import Source
from etude.service import processes
from etude.service.config import ServiceConfig
from etude.service.data_dir import DataDir
from etude.service.errors import Refusal
from etude.service.models.requests import HostWork, id_of
from etude.service.planner import Claim, Size
from etude.service.processes import Supervised, Work
from etude.service.scheduler import ServiceScheduler
from etude.system import files
from etude.system.rpc import RpcChannel, Stream, carry

YIELDS_SECONDS = 60
"""Unused for this long, a model gives way to anything that waits."""
CRASHES = 2


@dataclass
class _Model:
    base: Source
    user: str
    """Who last used it, and so is charged for it."""
    since: float = 0.0
    calls: int = 0
    used: float = 0.0
    runs: bool = False
    link: RpcChannel | None = None
    faults: list[str] = field(default_factory=list)
    connecting: asyncio.Lock = field(default_factory=asyncio.Lock)


class ModelManager:
    def __init__(
        self, config: ServiceConfig, home: DataDir, scheduler: ServiceScheduler, size: Size
    ) -> None:
        self._config, self._home, self._scheduler, self._size = config, home, scheduler, size
        self._offered = {*config.sources.values(), *map(os.path.realpath, config.sources.values())}
        self._models: dict[str, _Model] = {}
        self._listeners: dict[int, Callable[[Any], None]] = {}
        self._numbers, self._waiting = itertools.count(), Counter[str]()
        self._carriers: set[asyncio.Task[None]] = set()

    @property
    def loaded(self) -> int:
        return sum(model.runs for model in list(self._models.values()))

    def why_waiting(self, base: Source) -> str | None:
        reason = self._scheduler.reasons.get(id_of(base))
        return reason and f"The model waits for resources. {reason}"

    async def call(
        self, base: Source, user: str, name: str, *arguments: Any, once: bool = False
    ) -> Any:
        """It is loaded if need be, and again if it is stopped meanwhile, unless only `once`."""
        model = self._models.setdefault(id := id_of(base), _Model(base, user))
        model.user, model.since = user, model.since if model.calls else time.time()
        model.calls, known = model.calls + 1, len(model.faults)
        try:
            while len(model.faults) < known + CRASHES:
                if link := await self._link(id, model):
                    with suppress(WorkerDied):
                        return await link.call(name, *arguments)
                    if once:
                        raise RunError("The model was stopped. Ask again.")
                await asyncio.sleep(0.05)
            raise RunError(f"The model could not be kept loaded: {model.faults[-1]}")
        finally:
            model.used, model.calls = time.monotonic(), model.calls - 1

    async def tell(self, base: Source, name: str, *arguments: Any) -> None:
        """Only if it is loaded."""
        if (model := self._models.get(id_of(base))) and model.link:
            with suppress(WorkerDied):
                await model.link.call(name, *arguments)

    def hold(self, user: str, count: int) -> Callable[[], None]:
        """Counts sequences against the user's limit, until what it returns is called."""
        if self._waiting[user] + count > (most := self._config.max_sequences):
            status = 429 if count <= most else 400
            raise Refusal(status, f"You may have {most:,} samples and requests waiting at once.")
        self._waiting[user] += count
        return lambda: self._waiting.subtract({user: count})

    @contextmanager
    def listening(self, listener: Callable[[Any], None]) -> Iterator[int]:
        self._listeners[number := next(self._numbers)] = listener
        try:
            yield number
        finally:
            del self._listeners[number]

    def sweep(self) -> None:
        """Forget users' checkpoints that have been unloaded. It runs on the same loop as `call`."""
        for id, model in list(self._models.items()):
            unused = time.monotonic() - model.used > 2 * self._config.idle_seconds
            if unused and not (model.calls or model.runs or self._is_shared(model.base)):
                del self._models[id]
                files.delete(self._home.model(id))

    def _is_shared(self, base: Source) -> bool:
        """Any other is one user's checkpoint."""
        return base.name in self._offered

    async def _link(self, id: str, model: _Model) -> RpcChannel | None:
        async with model.connecting:
            if not model.runs:
                if id not in self._scheduler.reasons:
                    self._scheduler.wake()
            elif model.link is None and (stream := await Stream.to(self._home.socket(id))):
                model.link = RpcChannel({"pieces": self._pieces})
                self._carriers.add(
                    task := asyncio.create_task(self._carry(model, model.link, stream))
                )
                task.add_done_callback(self._carriers.discard)
        return model.link

    async def _carry(self, model: _Model, link: RpcChannel, stream: Stream) -> None:
        with suppress(OSError):
            await carry(link, stream, stream.send, pickle.dumps, pickle.loads)
        model.link = None
        stream.close()

    async def _pieces(self, number: int, pieces: Any) -> None:
        if listener := self._listeners.get(number):
            listener(pieces)

    def recover(self, deadline: float) -> None:
        for folder in self._home.model("*").parent.glob("*"):
            processes.outlast(folder, deadline)

    def waiting(self) -> list[Claim]:
        return [
            Claim(id, model.user, self._size, since=model.since, shared=self._is_shared(model.base))
            for id, model in list(self._models.items())
            if model.calls and not model.runs
        ]

    def begin(self, claim: Claim) -> tuple[Path, Work]:
        model, folder = self._models[claim.id], self._home.model(claim.id)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / processes.OUTCOME).unlink(missing_ok=True)
        model.runs = True
        return folder, HostWork(model.base, self._config, self._home.socket(claim.id))

    def goes_on(self, claim: Claim, process: Supervised) -> bool:
        model = self._models[claim.id]
        unused = 0.0 if model.calls else time.monotonic() - model.used
        claim.user, claim.idle = model.user, unused > YIELDS_SECONDS
        return unused < self._config.idle_seconds

    def ended(self, claim: Claim, outcome: dict[str, Any]) -> None:
        model = self._models[claim.id]
        self._home.socket(claim.id).unlink(missing_ok=True)
        if "error" in outcome:
            model.faults += [outcome["error"]] * CRASHES
        elif not outcome and not claim.stopping:
            model.faults.append("its process was killed, perhaps for want of memory.")
        model.runs = False
