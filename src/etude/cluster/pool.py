"""Many samplers, as the one Sampler that the loop sees."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from etude.cluster.crew import Crew
from etude.cluster.learners import LearnerGroup
from etude.cluster.member import Member, settle
from etude.cluster.router import Router
from etude.cluster.shelf import Shelf
from etude.cluster.transfer import Transfer
from etude.cluster.worker import Worker
from etude.core.engines import Request, Sample
from etude.core.errors import InputError, Lost, RunError, describe

TRIES = 3


class SamplerPool:
    version = -1

    def __init__(
        self,
        crew: Crew,
        policy: str,
        learner: LearnerGroup | Shelf,
        transfer: Transfer,
        slack: int,
        starts_empty: bool,
    ) -> None:
        """Unless it `starts_empty`, a new sampler has the weights that the learner began with."""
        self._crew, self._policy, self._learner, self._transfer = crew, policy, learner, transfer
        self._holds: dict[Member, int] = defaultdict(lambda: -1 if starts_empty else 0)
        self._serving: list[Member] = []
        self._router: Router[Member] = Router(slack)
        self._turns = itertools.count()
        self._counted: dict[Member, dict[str, float]] = {}
        self._moved = {"transfer_seconds": 0.0, "transfer_bytes": 0.0}
        crew.on_tend.append(self._tend)

    def counters(self) -> dict[str, float]:
        totals: Counter[str] = Counter({"tokens_sampler": 0, **self._moved})
        for own in list(self._counted.values()):
            totals.update(own)
        return dict(totals)

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        if len(requests) == 1:
            return await self._on(await self._choose(requests[0]), requests)
        shares: dict[Member, list[int]] = defaultdict(list)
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

    def update(self, version: int) -> None:
        started, self._crew.deaths = (
            time.perf_counter(),
            self._crew.deaths * (version == self.version),
        )
        self.version = version
        self._router.forget()
        self._bring_up(self._crew.serving())
        self._moved["transfer_seconds"] += time.perf_counter() - started

    def rest(self) -> None:
        if self._crew.config.colocated:
            self._crew.call({member: member.run(_rest, self._policy) for member in self._serving})

    async def _choose(self, request: Request) -> Member:
        while not (living := [member for member in self._serving if not member.gone]):
            await asyncio.sleep(0.5)  # the main thread replaces one, or ends the run
        if request.urgent:  # probes, which must meet every sampler
            living = [living[next(self._turns) % len(living)]]
        return self._router.take(request.family, living)

    async def _on(self, member: Member, requests: Sequence[Request]) -> list[Sample]:
        samples: list[Sample] | None = None
        try:
            samples, self._counted[member] = await member.call("sample", self._policy, requests)
        except Lost:
            pass
        finally:
            for _ in requests:
                self._router.release(member)
        return await self.sample(requests) if samples is None else samples

    def _tend(self) -> None:
        if self.version >= 0 and (
            new := [m for m in self._crew.serving() if m not in self._serving]
        ):
            self._bring_up(new)

    def _bring_up(self, members: list[Member]) -> None:
        """A sampler whose weights have not changed is only told their version."""
        changes = self._learner.changes
        told = {
            m: m.run(_relabel, self._policy, self.version)
            for m in members
            if self._holds[m] == changes
        }
        stale, results = [m for m in members if m not in told], settle(told)
        for _ in range(TRIES):
            if stale:
                results |= self._transfer.publish(stale, self.version)
            self._moved["transfer_bytes"] += sum(
                r for m in stale if isinstance(r := results[m], int)
            )
            failed = [m for m in stale if isinstance(results[m], Exception)]
            self._holds |= dict.fromkeys(stale, changes) | dict.fromkeys(failed, -1)
            for error in (results[member] for member in members):
                if isinstance(error, InputError | RunError) and not isinstance(error, Lost):
                    raise error
            stale = [member for member in failed if not member.gone]
        for member in members:
            if isinstance(error := results[member], Exception):
                member.lose(f"could not take new weights ({describe(error).splitlines()[0]:.300})")
        self._serving = [m for m in dict.fromkeys([*self._serving, *members]) if not m.gone]


def _relabel(worker: Worker, policy: str, version: int) -> None:
    worker.engines[policy].update(version)


def _rest(worker: Worker, policy: str) -> None:
    worker.engines[policy].rest()
