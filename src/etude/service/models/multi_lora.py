"""Sampling for many users' LoRA adapters over one base model.

All adapters' requests share one batch, and one KV cache in which each adapter has its own prefixes.
Any thread may call `submit`. Only the model's main thread calls the other methods.
"""

import math
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from etude.core.engines import Request, Sample
from etude.core.formats import FormatFailed
from etude.model.lora_batch import AdapterFactors
from etude.sampler.engine import Engine
from etude.sampler.runners import TreeRunner
from etude.service.models.adapters import AdapterLoader
from etude.service.models.fair_batching import FairBatcher

MAX_ACTIVE_ADAPTERS = 16
"""How many adapters are loaded for sampling at one time."""
TIME_SLICE_SECONDS = 20.0
BRIEF_PREFILL_STEPS = 16
"""Prompts of this many smallest steps are soon over, so their user is not paused for them."""
ADMITTED_TOKENS = 8192
"""About how many tokens of prompts one user may bring in for an adapter at one step."""
REPEAT_DISCOUNT = 16
"""A prompt's later samples count this many times less, since they need no prefill."""


class StepInterrupted(Exception):
    """Raised between two of the model's layers, to give up a step. No request is the worse."""


@dataclass(eq=False)
class _QueuedRequest:
    user: str
    adapter: Path | None
    requests: Sequence[Request]
    samples: list[Sample]
    done: Future[None] = field(default_factory=Future)
    futures: list[Future[Sample]] = field(default_factory=list)
    """Of the requests that the engine has been given so far."""

    @property
    def is_complete(self) -> bool:
        all_given = len(self.futures) == len(self.requests)
        return all_given and all(future.done() for future in reversed(self.futures))

    def fail_with(self, future: Future[Sample]) -> None:
        if not future.cancelled() and (error := future.exception()):
            self.finish(error)

    def finish(self, error: BaseException | None = None) -> None:
        for future in self.futures:
            future.cancel()
        with suppress(InvalidStateError):  # Its caller has given up.
            if error:
                self.done.set_exception(error)
            else:
                self.done.set_result(None)


@dataclass(eq=False)
class _ServedAdapter:
    folder: Path | None
    """The adapter's, or None for the base model."""
    factors: AdapterFactors = field(default_factory=AdapterFactors)
    """Empty while it is not loaded. The KV cache knows the adapter by this object."""
    is_loaded: bool = False
    backlogs: dict[str, deque[_QueuedRequest]] = field(default_factory=dict)
    """What each user has waiting. The engine is given a batch's worth of it at a time."""
    started: list[_QueuedRequest] = field(default_factory=list)
    active_since: float = math.inf
    """When it was given a place among the active adapters. Infinite while it has none."""
    last_used: float = 0.0

    @property
    def users(self) -> set[str]:
        return {*self.backlogs, *(queued.user for queued in self.started)}

    def feed(self, engine: Engine, user: str, room: int) -> None:
        """Gives the engine up to `room` more of a user's requests."""
        backlog = self.backlogs.get(user, deque())
        tokens = 0
        while backlog and room > 0 and tokens < ADMITTED_TOKENS:
            queued = backlog[0]
            i = len(queued.futures)
            if not queued.done.done():
                request = queued.requests[i]
                try:
                    queued.futures += engine.submit([request], [queued.samples[i]], self.factors)
                    queued.futures[-1].add_done_callback(queued.fail_with)
                except (ValueError, FormatFailed) as error:
                    queued.finish(error)
                if not i:
                    self.started.append(queued)
                repeats = i and request.context is queued.requests[i - 1].context
                tokens += len(request.context) // (REPEAT_DISCOUNT if repeats else 1)
                room -= 1
            if queued.done.done() or len(queued.futures) == len(queued.requests):
                backlog.popleft()
        if not backlog:
            self.backlogs.pop(user, None)

    def retire(self) -> None:
        """Ends the requests that are complete, or that their callers have given up."""
        for queued in self.started:
            if queued.done.done() or queued.is_complete:
                queued.finish()
        self.started = [queued for queued in self.started if not queued.done.done()]

    def fail(self, error: Exception) -> None:
        for queue in (self.started, *self.backlogs.values()):
            for queued in queue:
                queued.finish(error)


class MultiLoraScheduler:
    def __init__(self, engine: Engine, step_tokens: int, small_tokens: int, mixes: bool) -> None:
        """Takes over the engine. `small_tokens` and `mixes` are as `FairBatcher` takes them."""
        self._engine = engine
        self._step_tokens = step_tokens
        self._batcher = FairBatcher(engine.runner, engine.config.max_batch, small_tokens, mixes)
        engine.scheduler = self._batcher
        self._loader = AdapterLoader(engine.inference_model)
        self._adapters: dict[Path | None, _ServedAdapter] = {}
        self._active: list[_ServedAdapter] = []
        self._inbox: deque[_QueuedRequest] = deque()

    @property
    def is_interruptible(self) -> bool:
        """Whether a step may end in `StepInterrupted`."""
        return isinstance(self._engine.runner, TreeRunner)

    def submit(
        self, user: str, adapter: Path | None, requests: Sequence[Request]
    ) -> tuple[list[Sample], Future[None]]:
        """Returns the requests' samples, which grow until the future is done."""
        queued = _QueuedRequest(user, adapter, requests, [Sample() for _ in requests])
        self._inbox.append(queued)
        return queued.samples, queued.done

    def demands(self) -> Counter[str]:
        """Chooses the active adapters. Returns each user's tokens for a step."""
        while self._inbox:
            queued = self._inbox.popleft()
            entry = self._adapters.setdefault(queued.adapter, _ServedAdapter(queued.adapter))
            entry.backlogs.setdefault(queued.user, deque()).append(queued)
        self._active = self._schedule()
        self._batcher.adapters = {entry.factors for entry in self._active}
        replies, prompts = Counter[str](), Counter[str]()
        for user, requests in self._batcher.unfinished().items():
            replies[user] = len(requests)
            new = {id(r.request.context): len(r.tokens) for r in requests if not r.sample.tokens}
            prompts[user] = sum(new.values())
        for entry in self._active:
            for user, backlog in entry.backlogs.items():
                waiting = backlog[0].requests[len(backlog[0].futures) :]
                replies[user] += len(waiting)
                prompts[user] += len(waiting[0].context)
        demands = Counter[str]()
        for user in (user for entry in self._active for user in sorted(entry.users)):
            is_brief = prompts[user] <= BRIEF_PREFILL_STEPS * self._step_tokens
            tokens = replies[user] if is_brief else replies[user] + prompts[user]
            demands[user] = max(tokens, self._step_tokens)
        return demands

    def step(self, due: Sequence[str], max_tokens: int | None = None) -> Counter[str]:
        """Steps these users' requests, after `demands`. Returns the tokens of each user.

        `max_tokens` shortens the step, as far as the runner can.
        """
        engine, runner = self._engine, self._engine.runner
        max_batch = engine.config.max_batch
        self._batcher.max_batch = min(max_tokens or max_batch, max_batch)
        if isinstance(runner, TreeRunner):
            runner.prefill_tokens = max_tokens or type(runner).prefill_tokens
        entries = [entry for entry in self._active if not entry.users.isdisjoint(due)]
        served = Counter[str]()
        try:
            self._feed(entries, due)
            served = self._step_engine(due)
        except StepInterrupted:
            pass
        except Exception as error:  # The batch's own: an adapter's faults fail only its requests.
            batched = {running.adapter for running in self._batcher.running}
            engine.drop_cache()
            for entry in [entry for entry in entries if entry.factors in batched] or entries:
                self._drop(entry, error)
        for entry in self._active:
            entry.retire()
        for entry in entries:
            entry.last_used = time.monotonic()
        return served

    def drop_idle(self, unused_since: float) -> None:
        for entry in list(self._adapters.values()):
            if not entry.users and entry.last_used <= unused_since:
                del self._adapters[entry.folder]
                if not self._adapters:
                    self._engine.drop_cache()

    def _schedule(self) -> list[_ServedAdapter]:
        """Chooses the active adapters. While others wait, the oldest is preempted in its turn.

        A user who has none active does not wait for that, and takes the place of the youngest.
        """
        busy = [entry for entry in self._adapters.values() if entry.users]
        busy.sort(key=lambda entry: entry.active_since)
        now = time.monotonic()
        active, waiting = busy[:MAX_ACTIVE_ADAPTERS], busy[MAX_ACTIVE_ADAPTERS:]
        if waiting:
            served = set[str]().union(*(entry.users for entry in active))
            new = [entry for entry in waiting if not entry.last_used and entry.users - served]
            if new or active[0].active_since < now - TIME_SLICE_SECONDS:
                self._preempt(active.pop(-1 if new else 0))
                active.append((new or waiting)[0])
        for entry in active:
            entry.active_since = min(entry.active_since, now)
        idle = [entry for entry in self._adapters.values() if not entry.users]
        idle.sort(key=lambda entry: -entry.last_used)
        for entry in idle[max(MAX_ACTIVE_ADAPTERS - len(busy), 0) :]:
            del self._adapters[entry.folder]
        return active

    def _preempt(self, entry: _ServedAdapter) -> None:
        entry.factors.pairs, entry.is_loaded = {}, False
        entry.active_since = math.inf
        self._adapters[entry.folder] = self._adapters.pop(entry.folder)  # to the back

    def _drop(self, entry: _ServedAdapter, error: Exception) -> None:
        self._adapters.pop(entry.folder, None)
        entry.fail(error)

    def _feed(self, entries: Sequence[_ServedAdapter], due: Sequence[str]) -> None:
        """Loads the adapters, and gives the engine a batch's worth of each user's for each."""
        batcher = self._batcher
        for entry in entries:
            entry.retire()
        given = Counter(
            (user, r.adapter) for user, own in batcher.unfinished().items() for r in own
        )
        for entry in entries:
            if not entry.is_loaded:
                try:
                    loaded = self._loader.load(entry.folder)
                except Exception as error:
                    self._drop(entry, error)
                    continue
                entry.factors.pairs, entry.factors.scale = loaded.pairs, loaded.scale
                entry.is_loaded = True
            for user in [user for user in due if user in entry.backlogs]:
                entry.feed(self._engine, user, batcher.max_batch - given[user, entry.factors])
                batcher.assign(user)
        batcher.adapters = {entry.factors for entry in self._active if entry.is_loaded}

    def _step_engine(self, due: Sequence[str]) -> Counter[str]:
        engine, batcher = self._engine, self._batcher
        batcher.due = due
        lengths = {running: len(running.sample.tokens) for running in batcher.owners}
        computed = engine.tokens_computed
        engine.step()

        served = Counter[str]()
        prefilling = []
        for running in batcher.running:
            sampled = len(running.sample.tokens) - lengths[running]
            served[batcher.owners[running]] += sampled
            if not sampled or not lengths[running]:
                prefilling.append(running)
        prefilled = max(engine.tokens_computed - computed - served.total(), 0)
        for running in prefilling:  # The runner takes them in this order.
            tokens = min(prefilled, len(running.tokens))
            served[batcher.owners[running]] += tokens
            prefilled -= tokens
        return served
