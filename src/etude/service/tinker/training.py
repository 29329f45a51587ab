"""Tinker's training requests. Everything here runs on the server's event loop.

An adapter's requests run one at a time, in the order of their sequence numbers, however they
arrive.
"""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from etude.core.errors import DiskFull, InputError, RunError
from etude.core.seeds import derive_seed
from etude.optim.config import OptimizerConfig
from etude.service.models.manager import ModelManager
from etude.service.models.requests import AdapterRef
from etude.service.storage import StorageQuota, json_bytes
from etude.service.store.tables import AdapterRow, CheckpointRow
from etude.service.tinker import bodies, exports
from etude.service.tinker.futures import Futures, Result
from etude.service.tinker.store import INFLIGHT, SCHEME, TinkerStore
from etude.system import files

GAP_SECONDS = 120.0
"""How long a request waits for an earlier one that has not arrived."""

Operation = Callable[[AdapterRow], Awaitable[Result]]


@dataclass
class _Sequencer:
    """Orders one adapter's requests by their sequence numbers."""

    arrived: set[int] = field(default_factory=set)
    last_served: int = -1
    changes: int = 0
    """These two are ahead of the adapter's row, if the disk was full when it was to be written."""
    is_stored: bool = True
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)

    async def wait_for_turn(self, seq_id: int) -> str | None:
        """Returns the numbers of the earlier requests that were given up on, if any."""
        async with self.changed:
            while self.last_served + 1 < seq_id:
                try:
                    await asyncio.wait_for(self.changed.wait(), GAP_SECONDS)
                except TimeoutError:
                    if seq_id == min(self.arrived):
                        missing = f"from {self.last_served + 1} to {seq_id - 1}"
                        self.last_served = seq_id - 1
                        return missing
        return None


@dataclass
class TinkerTraining:
    store: TinkerStore
    models: ModelManager
    futures: Futures
    storage: StorageQuota
    max_rank: int
    _sequencers: dict[str, _Sequencer] = field(default_factory=lambda: defaultdict(_Sequencer))

    async def create(self, user: str, body: bodies.CreateModel) -> dict[str, Any]:
        config = body.lora_config
        if config.rank > self.max_rank:
            raise InputError(f"The rank may be at most {self.max_rank}.")
        self.store.source(body.base_model)
        seed = secrets.randbits(62) if config.seed is None else config.seed
        lora = config.model_dump() | {"seed": derive_seed(seed) >> 1}
        await self._check_storage(user, body.user_metadata)
        adapter = self.store.add_adapter(user, body, body.base_model, lora)
        return self.enqueue(user, adapter.id, 0, partial(self._initialize, None, False))

    async def load(self, user: str, body: bodies.LoadWeights) -> dict[str, Any]:
        origin = self.store.checkpoint(user, body.path)
        weights = bodies.WeightsRef(base_model=body.base_model, model_path=body.path)
        base = self.store.base_of(user, weights)
        if body.optimizer and "/weights/" not in origin.id:
            raise InputError(f"{body.path} was saved for sampling, and has no optimiser.")
        lora = self.store.adapter(user, origin.adapter).lora
        await self._check_storage(user, body.user_metadata)
        adapter = self.store.add_adapter(user, body, base, lora)
        return self.enqueue(user, adapter.id, 0, partial(self._initialize, origin, body.optimizer))

    def enqueue(self, user: str, id: str, seq_id: int, operation: Operation) -> dict[str, Any]:
        """Starts a future that runs an operation on an adapter when its turn comes."""
        base = self.store.source(self.store.adapter(user, id).base)
        work = partial(self._run_in_order, user, id, seq_id, operation)
        return self.futures.start(user, f"{id}:{seq_id}", base, work) | {"model_id": id}

    async def forward_backward(
        self, request: bytes, forward_only: bool, adapter: AdapterRow
    ) -> Result:
        output: bytes = await self._call(adapter, "forward_backward", request)
        if not forward_only:
            adapter.changes += 1
        return output

    async def step(self, body: dict[str, Any], adapter: AdapterRow) -> Result:
        adam = bodies.OptimStep.model_validate(body).adam_params
        settings = adam.model_dump(include={"beta1", "beta2", "eps", "weight_decay"})
        config = OptimizerConfig(**settings, max_grad_norm=adam.grad_clip_norm)
        norm = await self._call(adapter, "step", adam.learning_rate, config)
        adapter.changes += 1
        return {"metrics": {"unclipped_grad_l2:mean": norm}}

    async def save(self, body: dict[str, Any], kind: str, adapter: AdapterRow) -> Result:
        """Saves a checkpoint. `kind` is the middle part of its path."""
        save = bodies.SaveWeights.model_validate(body)
        recipients = exports.parse_recipients(save.age_encryption_recipients or ())
        inflight = save.kind == "inflight"
        if inflight and (save.path or kind != "sampler_weights"):
            raise InputError("Only unnamed weights for a sampler can be inflight.")
        folder_name = secrets.token_hex(12)
        name = INFLIGHT + folder_name if inflight else save.path or folder_name
        path = f"{SCHEME}{adapter.id}/{kind}/{name}"
        if not path.isascii() or (not save.overwrite and self.store.has_checkpoint(path)):
            raise InputError(f"{path} is taken, or is not ASCII. Choose another name.")
        if save.path is None:
            self.store.drop_unnamed(adapter)
        await self._check_storage(adapter.user, save.user_metadata)
        folder = self.store.data_dir.checkpoint(folder_name)
        await self._call(adapter, "save", folder, kind == "weights")
        try:
            if recipients:
                with files.writing(folder):
                    await asyncio.to_thread(exports.encrypt, folder, recipients)
            self.store.add_checkpoint(adapter, path, folder_name, save)
        except DiskFull:  # Nothing else would ever delete it.
            files.delete(folder)
            raise
        if inflight:
            self.store.publish_inflight(adapter, path)
        seq_id = save.sampling_session_seq_id
        if seq_id is None:
            return {"path": path}
        weights = bodies.WeightsRef(model_path=path)
        sampler_id = self.store.add_sampler(adapter.user, adapter.session, seq_id, weights)
        return {"sampling_session_id": sampler_id}

    async def finish_session(self, user: str, session: str) -> None:
        for adapter in self.store.finish_session(user, session):
            await self._discard_state(adapter)
            self.store.delete_checkpoints(
                CheckpointRow.adapter == adapter.id, ~CheckpointRow.listed
            )

    async def unload(self, user: str, id: str) -> Result:
        adapter = self.store.adapter(user, id)
        self.store.database.update(adapter, closed="It was unloaded.")
        await self._discard_state(adapter)
        return {"model_id": id}

    async def sweep(self) -> None:
        """Ends silent sessions, and deletes the samplers and checkpoints that have expired."""
        for session in self.store.silent_sessions():
            await self.finish_session(session.user, session.id)
        self.store.drop_samplers()
        self.store.delete_checkpoints(CheckpointRow.expires < time.time())

    async def _check_storage(self, user: str, labels: dict[str, Any] | None) -> None:
        await asyncio.to_thread(lambda: self.storage.check(user, json_bytes(labels)))

    async def _discard_state(self, adapter: AdapterRow) -> None:
        folder = self.store.data_dir.adapter(adapter.id)
        if adapter.base in self.store.catalogue.sources:
            base = self.store.source(adapter.base)
            await self.models.call_if_loaded(base, adapter.user, "train", "forget", folder)
        files.delete(folder)

    async def _initialize(
        self, origin: CheckpointRow | None, optimizer: bool, adapter: AdapterRow
    ) -> Result:
        folder = self.store.data_dir.checkpoint(origin.folder) if origin else None
        await self._call(adapter, "create", adapter.lora, folder, optimizer)
        adapter.changes += 1
        return {"model_id": adapter.id}

    async def _run_in_order(self, user: str, id: str, seq_id: int, operation: Operation) -> Result:
        sequencer = self._sequencers[id]
        adapter = self.store.adapter(user, id)
        if adapter.changes:  # It has been created, perhaps before a restart.
            sequencer.last_served = max(sequencer.last_served, adapter.served)
        if seq_id <= sequencer.last_served:
            raise InputError(f"Request {seq_id} has already been served, and its result is gone.")
        sequencer.arrived.add(seq_id)
        try:
            missing = await sequencer.wait_for_turn(seq_id)
            adapter = self.store.adapter(user, id)
            adapter.changes = max(adapter.changes, sequencer.changes)
            if adapter.closed:
                raise InputError(f"The adapter takes no more requests. {adapter.closed}")
            if missing:
                await self._call(adapter, "fail_batch")
                message = f"An earlier request never came, so this one was not run ({missing})."
                raise RunError(message)
            return await operation(adapter)
        finally:
            sequencer.arrived.remove(seq_id)
            if seq_id == sequencer.last_served + 1:
                sequencer.last_served = seq_id
                sequencer.changes = max(adapter.changes, sequencer.changes)
                self._store_counts(adapter, sequencer)
            async with sequencer.changed:
                sequencer.changed.notify_all()
            if sequencer.is_stored and not sequencer.arrived:
                self._sequencers.pop(id, None)

    def _store_counts(self, adapter: AdapterRow, sequencer: _Sequencer) -> None:
        """On a full disk they stay in memory, as the adapter does, and training goes on."""
        counts = {"served": sequencer.last_served, "changes": sequencer.changes}
        try:
            self.store.database.update(adapter, **counts, used=time.time())
            sequencer.is_stored = True
        except DiskFull:
            sequencer.is_stored = False

    async def _call(self, adapter: AdapterRow, method: str, *arguments: Any) -> Any:
        """Calls a method of the `TenantTrainer` in the process of the adapter's base model."""
        ref = AdapterRef(self.store.data_dir.adapter(adapter.id), adapter.changes)
        base = self.store.source(adapter.base)
        return await self.models.call(base, adapter.user, "train", method, ref, *arguments)
