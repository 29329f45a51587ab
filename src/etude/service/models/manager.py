"""The service's side of the loaded models: calls their processes, and asks for new ones.

The server's event loop makes the calls and sweeps. The scheduler's thread calls the methods of
`WorkSource`, and learns that a model needs a process from its count of calls in flight.
"""

import asyncio
import hashlib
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

from etude.core.errors import InputError, RunError, WorkerDied
from etude.model.source import Source
from etude.service import processes
from etude.service.config import ServiceConfig
from etude.service.data_dir import DataDir
from etude.service.errors import HttpError
from etude.service.models.requests import HostWork
from etude.service.planner import Claim, Resources
from etude.service.processes import Outcome, SupervisedProcess, Work
from etude.service.scheduler import ServiceScheduler
from etude.system import files
from etude.system.rpc import RpcChannel, Stream, carry

PREEMPTIBLE_AFTER_SECONDS = 60
"""A model that has been unused for this long gives way to anything that waits."""
MAX_CRASHES = 2
"""How often a model's process may be killed during one call."""


def model_id(base: Source) -> str:
    return "model-" + hashlib.sha256(f"{base.name}@{base.revision}".encode()).hexdigest()[:10]


@dataclass
class _ManagedModel:
    base: Source
    user: str
    """Who last used the model, and so is charged for it."""
    wanted_since: float = 0.0
    calls_in_flight: int = 0
    last_used: float = 0.0
    is_running: bool = False
    channel: RpcChannel | None = None
    failures: list[str] = field(default_factory=list)
    refusal: str = ""
    """Why it cannot be served at all."""
    connecting: asyncio.Lock = field(default_factory=asyncio.Lock)


class ModelManager:
    def __init__(
        self,
        config: ServiceConfig,
        data_dir: DataDir,
        scheduler: ServiceScheduler,
        per_model: Resources,
    ) -> None:
        self._config = config
        self._data_dir = data_dir
        self._scheduler = scheduler
        self._per_model = per_model
        self._shared = {*config.sources.values(), *map(os.path.realpath, config.sources.values())}
        """The admin's models. Any other is one user's checkpoint."""
        self._models: dict[str, _ManagedModel] = {}
        self._streams: dict[int, Callable[[Any], None]] = {}
        self._stream_ids = itertools.count()
        self._pending_by_user = Counter[str]()
        self._connections: set[asyncio.Task[None]] = set()

    @property
    def loaded_count(self) -> int:
        return sum(1 for model in list(self._models.values()) if model.is_running)

    def why_waiting(self, base: Source) -> str | None:
        reason = self._scheduler.reasons.get(model_id(base))
        return reason and f"The model waits for resources. {reason}"

    async def call(
        self, base: Source, user: str, name: str, *arguments: Any, retry: bool = True
    ) -> Any:
        """Calls a model's process, starting one if need be, and again if it stops meanwhile."""
        id = model_id(base)
        model = self._models.setdefault(id, _ManagedModel(base, user))
        model.user = user
        if not model.calls_in_flight:
            model.wanted_since = time.time()
        model.calls_in_flight += 1
        max_failures = len(model.failures) + MAX_CRASHES
        try:
            while len(model.failures) < max_failures:
                if model.refusal:
                    raise InputError(model.refusal)
                if channel := await self._connect(id, model):
                    with suppress(WorkerDied):
                        return await channel.call(name, user, *arguments)
                    if not retry:
                        raise RunError("The model was stopped. Ask again.")
                await asyncio.sleep(0.05)
            raise RunError(f"The model could not be kept loaded: {model.failures[-1]}")
        finally:
            model.last_used = time.monotonic()
            model.calls_in_flight -= 1

    async def call_if_loaded(self, base: Source, user: str, name: str, *arguments: Any) -> None:
        model = self._models.get(model_id(base))
        if model and model.channel:
            with suppress(WorkerDied):
                await model.channel.call(name, user, *arguments)

    def reserve(self, user: str, count: int) -> Callable[[], None]:
        """Counts sequences against a user's limit, and returns the function that releases them."""
        limit = self._config.max_sequences
        if self._pending_by_user[user] + count > limit:
            status = 429 if count <= limit else 400
            raise HttpError(status, f"You may have {limit:,} samples and requests waiting at once.")
        self._pending_by_user[user] += count
        return lambda: self._pending_by_user.subtract({user: count})

    @contextmanager
    def open_stream(self, on_choices: Callable[[Any], None]) -> Iterator[int]:
        """Yields an id under which a model's process can send back choices as they grow."""
        stream_id = next(self._stream_ids)
        self._streams[stream_id] = on_choices
        try:
            yield stream_id
        finally:
            del self._streams[stream_id]

    def sweep(self) -> None:
        """Forgets the users' checkpoints that have been unloaded."""
        for id, model in list(self._models.items()):
            if model.calls_in_flight or model.is_running or model.base.name in self._shared:
                continue
            if time.monotonic() - model.last_used > 2 * self._config.idle_seconds:
                del self._models[id]
                files.delete(self._data_dir.model(id))

    async def _connect(self, id: str, model: _ManagedModel) -> RpcChannel | None:
        """Returns None until the model's process listens."""
        async with model.connecting:
            if not model.is_running:
                if id not in self._scheduler.reasons:
                    self._scheduler.wake()
            elif model.channel is None and (stream := await Stream.to(self._data_dir.socket(id))):
                model.channel = RpcChannel({"choices": self._receive_choices})
                task = asyncio.create_task(self._carry(model, model.channel, stream))
                self._connections.add(task)
                task.add_done_callback(self._connections.discard)
        return model.channel

    async def _carry(self, model: _ManagedModel, channel: RpcChannel, stream: Stream) -> None:
        with suppress(OSError):
            await carry(channel, stream, stream.send, pickle.dumps, pickle.loads)
        model.channel = None
        stream.close()

    async def _receive_choices(self, stream_id: int, choices: Any) -> None:
        if on_choices := self._streams.get(stream_id):
            on_choices(choices)

    def recover(self, deadline: float) -> None:
        for folder in self._data_dir.model("*").parent.glob("*"):
            processes.wait_for_orphan(folder, deadline)

    def waiting(self) -> list[Claim]:
        claims = []
        for id, model in list(self._models.items()):
            if model.calls_in_flight and not (model.is_running or model.refusal):
                since, shared = model.wanted_since, model.base.name in self._shared
                claims.append(Claim(id, model.user, self._per_model, since=since, shared=shared))
        return claims

    def prepare(self, claim: Claim) -> tuple[Path, Work]:
        model = self._models[claim.id]
        folder = self._data_dir.model(claim.id)
        processes.prepare_folder(folder)
        model.is_running = True
        return folder, HostWork(model.base, self._config, self._data_dir.socket(claim.id))

    def should_continue(self, claim: Claim, process: SupervisedProcess) -> bool:
        model = self._models[claim.id]
        unused_seconds = 0.0 if model.calls_in_flight else time.monotonic() - model.last_used
        claim.user = model.user
        claim.idle = unused_seconds > PREEMPTIBLE_AFTER_SECONDS
        return unused_seconds < self._config.idle_seconds

    def on_exit(self, claim: Claim, outcome: Outcome) -> None:
        model = self._models[claim.id]
        self._data_dir.socket(claim.id).unlink(missing_ok=True)
        model.refusal = outcome.get("result", {}).get("refusal", "")
        if "error" in outcome:  # It would only fail again, so every call gives up.
            model.failures += [outcome["error"]] * MAX_CRASHES
        elif not outcome and not claim.stopping:
            model.failures.append("its process was killed, perhaps for want of memory.")
        model.is_running = False
