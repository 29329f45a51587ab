"""Dealing episodes to rollout workers, and playing them again when a worker dies.

`run` is called on the episodes' event loop. An episode's seed comes with it, so the worker that
plays it makes no difference to the result.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Protocol

from etude.core.episode import Episode, Group
from etude.core.errors import WorkerDied
from etude.core.policy import ChatPolicy
from etude.core.task import Task
from etude.rollout.context import RolloutContext
from etude.rollout.lockstep import GatedSampler
from etude.rollout.policies.model import ModelPolicy
from etude.rollout.remote import PolicyServer
from etude.system.rpc import Handlers
from etude.workers.worker import WorkerSpec

log = logging.getLogger(__name__)

TRIES = 3
"""An episode may be what kills its worker. Last tries go one at a time, to spare its neighbours."""


class WorkerClient(Protocol):
    """The trainer's end of one worker: a local process or a Ray actor."""

    name: str

    @property
    def gone(self) -> str | None:
        """Why the worker is dead, if it is."""

    def is_ready(self) -> bool: ...

    async def call(self, name: str, *arguments: Any) -> Any:
        """Raises `WorkerDied` if the worker dies first."""


class WorkerPool:
    def __init__(
        self, spec: WorkerSpec, count: int, spawn: Callable[[str, Handlers], WorkerClient]
    ) -> None:
        """`spawn` starts a worker with this name, which may call these handlers."""
        self._spec = spec
        self._spawn = spawn
        self._server = PolicyServer()
        self._handlers: Handlers = {
            **self._server.handlers,
            "sample": self._server.sample,
            "template_adapted": self._template_adapted,
        }
        self._loads: Counter[WorkerClient] = Counter()
        self._last_try = asyncio.Lock()
        self.workers = [spawn(f"rollout worker {i}", self._handlers) for i in range(count)]

    async def run(
        self, ctx: RolloutContext, task: Task, seed: int, group: Group | None = None
    ) -> list[Episode]:
        """Play an episode or score `group`, on the least busy worker."""
        for tries_left in reversed(range(TRIES)):
            if not tries_left:
                ctx = _without_lockstep(ctx)
            async with nullcontext() if tries_left else self._last_try:
                worker = await self._choose()
                self._loads[worker] += 1
                try:
                    return await self._server.send(worker.call, ctx, task, seed, group)
                except WorkerDied as error:
                    cause = f"it was lost {TRIES} times with its worker ({error})"
                finally:
                    self._loads[worker] -= 1
        episodes = group or [Episode(task.id, dict.fromkeys(ctx.env_class.roles), part=ctx.part)]
        for episode in episodes:
            episode.unscore(cause)  # no outage, since it kills each worker that plays it
        return episodes

    async def _choose(self) -> WorkerClient:
        while True:
            for i, worker in enumerate(self.workers):
                if worker.gone:
                    cause = worker.gone[0].upper() + worker.gone[1:]
                    log.warning("%s. It is replaced, and its episodes begin again.", cause)
                    self.workers[i] = self._spawn(worker.name, self._handlers)
            ready = [worker for worker in self.workers if worker.is_ready()]
            if ready:
                return min(ready, key=self._loads.__getitem__)
            await asyncio.sleep(0.5)

    async def _template_adapted(self, policy: str) -> None:
        template, _ = self._spec.templates[policy]
        template.adapted = True


def _without_lockstep(ctx: RolloutContext) -> RolloutContext:
    """An episode that plays alone cannot wait for a wave, since the others are waiting for it."""

    def policy_for_role(role: str) -> tuple[str, ChatPolicy]:
        name, policy = ctx.policy_for_role(role)
        if isinstance(policy, ModelPolicy) and isinstance(policy.sampler, GatedSampler):
            policy = replace(policy, sampler=policy.sampler.sampler)
        return name, policy

    return replace(ctx, policy_for_role=policy_for_role)
