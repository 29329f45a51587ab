"""An adapter's requests, run one at a time in the order of their numbers, however they arrive."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sqlalchemy import update

from etude.core.errors import InputError, RunError
from etude.core.seeds import derive_seed
from etude.optim.config import OptimizerConfig
from etude.service.accounts import Accounts
from etude.service.models.manager import ModelManager
from etude.service.models.requests import Trained
from etude.service.store.tables import AdapterRow, Checkpoint
from etude.service.tinker import bodies, exports
from etude.service.tinker.futures import Answer, Futures
from etude.service.tinker.library import INFLIGHT, SCHEME, TinkerStore
from etude.system import files

GAP_SECONDS = 120.0
"""How long a request waits for an earlier one that has not come."""

Request = Callable[[AdapterRow], Awaitable[Answer]]


@dataclass
class _Turns:
    here: set[int] = field(default_factory=set)
    changed: asyncio.Condition = field(default_factory=asyncio.Condition)
    served: int = -1


@dataclass
class Training:
    library: TinkerStore
    fleet: ModelManager
    futures: Futures
    accounts: Accounts
    max_rank: int
    _turns: dict[str, _Turns] = field(default_factory=lambda: defaultdict(_Turns))

    def create(self, user: str, body: bodies.CreateModel) -> dict[str, Any]:
        if body.lora_config.rank > self.max_rank:
            raise InputError(f"The rank may be at most {self.max_rank}.")
        self.library.source(body.base_model)
        seed = secrets.randbits(62) if (asked := body.lora_config.seed) is None else asked
        lora = body.lora_config.model_dump() | {"seed": derive_seed(seed) >> 1}
        adapter = self.library.add_adapter(user, body, body.base_model, lora)
        return self.in_turn(user, adapter.id, 0, partial(self._begin, None, False))

    def load(self, user: str, body: bodies.LoadWeights) -> dict[str, Any]:
        origin = self.library.checkpoint(user, body.path)
        base = self.library.base_of(
            user, bodies.Weights(base_model=body.base_model, model_path=body.path)
        )
        if body.optimizer and "/weights/" not in origin.id:
            raise InputError(f"{body.path} was saved for sampling, and has no optimiser.")
        adapter = self.library.add_adapter(
            user, body, base, self.library.adapter(user, origin.adapter).lora
        )
        return self.in_turn(user, adapter.id, 0, partial(self._begin, origin, body.optimizer))

    def in_turn(self, user: str, id: str, number: int, request: Request) -> dict[str, Any]:
        base = self.library.source(self.library.adapter(user, id).base)
        work = partial(self._take_turn, user, id, number, request)
        return self.futures.start(user, f"{id}:{number}", base, work) | {"model_id": id}

    async def forward(self, request: bytes, changes: bool, adapter: AdapterRow) -> Answer:
        return bytes(await self._ask(adapter, changes, "forward", request))

    async def step(self, given: dict[str, Any], adapter: AdapterRow) -> Answer:
        adam = bodies.OptimStep.model_validate(given).adam_params
        same = adam.model_dump(include={"beta1", "beta2", "eps", "weight_decay"})
        config = OptimizerConfig(**same, max_grad_norm=adam.grad_clip_norm)
        norm = await self._ask(adapter, True, "step", adam.learning_rate, config)
        return {"metrics": {"unclipped_grad_l2:mean": norm}}

    async def save(self, given: dict[str, Any], kind: str, adapter: AdapterRow) -> Answer:
        """`kind` is the middle part of the checkpoint's path."""
        save, folder = bodies.Save.model_validate(given), secrets.token_hex(12)
        recipients = exports.recipients_of(save.age_encryption_recipients or ())
        inflight = save.kind == "inflight"
        if inflight and (save.path or kind != "sampler_weights"):
            raise InputError("Only unnamed weights for a sampler can be inflight.")
        name = INFLIGHT + folder if inflight else save.path or folder
        path = f"{SCHEME}{adapter.id}/{kind}/{name}"
        if not path.isascii() or (not save.overwrite and self.library.has(path)):
            raise InputError(f"{path} is taken, or is not ASCII. Choose another name.")
        if save.path is None:
            self.library.drop_unnamed(adapter)
        await asyncio.to_thread(self.accounts.check_storage, adapter.user)
        place = self.library.home.checkpoint(folder)
        await self._ask(adapter, False, "save", place, kind == "weights")
        if recipients:
            await asyncio.to_thread(exports.encrypt, place, recipients)
        self.library.add_checkpoint(adapter, path, folder, save)
        if inflight:
            self.library.publish(adapter, path)
        if (number := save.sampling_session_seq_id) is None:
            return {"path": path}
        weights = bodies.Weights(model_path=path)
        return {
            "sampling_session_id": self.library.add_sampler(
                adapter.user, adapter.session, number, weights
            )
        }

    async def finish(self, user: str, session: str) -> None:
        for adapter in self.library.finish(user, session):
            await self.drop(adapter)
            self.library.remove(Checkpoint.adapter == adapter.id, ~Checkpoint.listed)

    async def unload(self, user: str, id: str) -> Answer:
        self._note(adapter := self.library.adapter(user, id), closed="It was unloaded.")
        await self.drop(adapter)
        return {"model_id": id}

    async def drop(self, adapter: AdapterRow) -> None:
        folder = self.library.home.adapter(adapter.id)
        if adapter.base in self.library.catalogue.sources:
            await self.fleet.tell(self.library.source(adapter.base), "train", "forget", folder)
        files.delete(folder)

    async def sweep(self) -> None:
        for session in self.library.silent():
            await self.finish(session.user, session.id)
        self.library.drop_samplers()
        self.library.remove(Checkpoint.expires < time.time())

    async def _begin(
        self, origin: Checkpoint | None, optimizer: bool, adapter: AdapterRow
    ) -> Answer:
        folder = origin and self.library.home.checkpoint(origin.folder)
        await self._ask(adapter, True, "create", adapter.lora, folder, optimizer)
        return {"model_id": adapter.id}

    async def _take_turn(self, user: str, id: str, number: int, request: Request) -> Answer:
        turns, adapter = self._turns[id], self.library.adapter(user, id)
        turns.served = max(turns.served, adapter.served if adapter.changes else -1)
        if number <= turns.served:
            raise InputError(f"Request {number} has already been served, and its result is gone.")
        turns.here.add(number)
        try:
            missed = await self._await_turn(turns, number)
            if (adapter := self.library.adapter(user, id)).closed:
                raise InputError(f"The adapter takes no more requests. {adapter.closed}")
            if missed:
                await self._ask(adapter, False, "spoil")
                raise RunError(
                    f"An earlier request never came, so this one was not run ({missed})."
                )
            return await request(adapter)
        finally:
            turns.here.remove(number)
            if number == turns.served + 1:
                turns.served = number
                self._note(adapter, served=number, changes=adapter.changes, used=time.time())
            async with turns.changed:
                turns.changed.notify_all()
            if not turns.here:
                self._turns.pop(id, None)

    async def _await_turn(self, turns: _Turns, number: int) -> str | None:
        """The numbers that were given up, if any."""
        async with turns.changed:
            while turns.served + 1 < number:
                try:
                    await asyncio.wait_for(turns.changed.wait(), GAP_SECONDS)
                except TimeoutError:
                    if number == min(turns.here):
                        first, turns.served = turns.served + 1, number - 1
                        return f"from {first} to {turns.served}"
        return None

    async def _ask(self, adapter: AdapterRow, changes: bool, verb: str, *arguments: Any) -> Any:
        which = Trained(self.library.home.adapter(adapter.id), adapter.changes)
        base = self.library.source(adapter.base)
        result = await self.fleet.call(base, adapter.user, "train", verb, which, *arguments)
        adapter.changes += changes
        return result

    def _note(self, adapter: AdapterRow, **changes: Any) -> None:
        with self.library.database.session() as db:
            db.execute(update(AdapterRow).filter_by(id=adapter.id).values(changes))
