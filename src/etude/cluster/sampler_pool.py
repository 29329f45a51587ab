"""Many samplers, as the one Sampler that the loop sees."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from etude.cluster.group import WorkerGroup
from etude.cluster.handle import WorkerHandle, gather_results
from etude.cluster.learner_group import LearnerGroup
from etude.cluster.router import Router
from etude.cluster.weight_transport import WeightTransport
from etude.cluster.worker import RayWorker
from etude.core.engines import Request, Sample
from etude.core.errors import InputError, RunError, WorkerDied, describe
from etude.engines.weight_sync import Shelf

TRIES = 3


class SamplerPool:
    version = -1

    def __init__(
        self,
        workers: WorkerGroup,
        policy: str,
        learner: LearnerGroup | Shelf,
        transfer: WeightTransport,
        slack: int,
        starts_empty: bool,
    ) -> None:
        """Unless it `starts_empty`, a new sampler has the weights that the learner began with."""
        self._workers, self._policy, self._learner, self._transfer = (
            workers,
            policy,
            learner,
            transfer,
        )
        self._holds: dict[WorkerHandle, int] = defaultdict(lambda: -1 if starts_empty else 0)
        self._serving: list[WorkerHandle] = []
        self._router: Router[WorkerHandle] = Router(slack)
        self._turns = itertools.count()
        self._counted: dict[WorkerHandle, dict[str, float]] = {}
        self._moved = {"transfer_seconds": 0.0, "transfer_bytes": 0.0}
        workers.health_checks.append(self._check_health)

    def counters(self) -> dict[str, float]:
        totals: Counter[str] = Counter({"tokens_sampler": 0, **self._moved})
        for own in list(self._counted.values()):
            totals.update(own)
        return dict(totals)

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        if len(requests) == 1:
            return await self._on(await self._choose(requests[0]), requests)
        shares: dict[WorkerHandle, list[int]] = defaultdict(list)
        for i, request in enumerate(requests):
            shares[await self._choose(request)].append(i)
        done = await asyncio.gather(
            *(self._on(m, [requests[i] for i in own]) for m, own in shares.items())
        )
        placed = (
            zip(own, samples, strict=True)
            for own, samples in zip(shares.values(), done, strict=True)
        )
        return [
            sample
            for _, sample in sorted(
                (pair for pairs in placed for pair in pairs), key=lambda p: p[0]
            )
        ]

    def update_weights(self, version: int) -> None:
        started, self._workers.deaths = (
            time.perf_counter(),
            self._workers.deaths * (version == self.version),
        )
        self.version = version
        self._router.forget()
        self._bring_up(self._workers.serving())
        self._moved["transfer_seconds"] += time.perf_counter() - started

    def sleep(self) -> None:
        if self._workers.config.colocated:
            self._workers.call(
                {handle: handle.run(_sleep, self._policy) for handle in self._serving}
            )

    async def _choose(self, request: Request) -> WorkerHandle:
        while not (living := [handle for handle in self._serving if not handle.gone]):
            await asyncio.sleep(0.5)  # the main thread replaces one, or ends the run
        if request.priority:  # probes, which must meet every sampler
            living = [living[next(self._turns) % len(living)]]
        return self._router.take(request.prefix_key, living)

    async def _on(self, handle: WorkerHandle, requests: Sequence[Request]) -> list[Sample]:
        samples: list[Sample] | None = None
        try:
            samples, self._counted[handle] = await handle.call("sample", self._policy, requests)
        except WorkerDied:
            pass
        finally:
            for _ in requests:
                self._router.release(handle)
        return await self.sample(requests) if samples is None else samples

    def _check_health(self) -> None:
        if self.version >= 0 and (
            new := [m for m in self._workers.serving() if m not in self._serving]
        ):
            self._bring_up(new)

    def _bring_up(self, handles: list[WorkerHandle]) -> None:
        """A sampler whose weights have not changed is only told their version."""
        changes = self._learner.changes
        told = {
            m: m.run(_relabel, self._policy, self.version)
            for m in handles
            if self._holds[m] == changes
        }
        stale, results = [m for m in handles if m not in told], gather_results(told)
        for _ in range(TRIES):
            if stale:
                results |= self._transfer.publish(stale, self.version)
            self._moved["transfer_bytes"] += sum(
                r for m in stale if isinstance(r := results[m], int)
            )
            failed = [m for m in stale if isinstance(results[m], Exception)]
            self._holds |= dict.fromkeys(stale, changes) | dict.fromkeys(failed, -1)
            for error in (results[handle] for handle in handles):
                if isinstance(error, InputError | RunError) and not isinstance(error, WorkerDied):
                    raise error
            stale = [handle for handle in failed if not handle.gone]
        for handle in handles:
            if isinstance(error := results[handle], Exception):
                handle.lose(f"could not take new weights ({describe(error).splitlines()[0]:.300})")
        self._serving = [m for m in dict.fromkeys([*self._serving, *handles]) if not m.gone]


def _relabel(worker: RayWorker, policy: str, version: int) -> None:
    worker.engines[policy].update_weights(version)


def _sleep(worker: RayWorker, policy: str) -> None:
    worker.engines[policy].sleep()
