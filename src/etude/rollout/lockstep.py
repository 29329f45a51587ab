"""For deterministic runs: sampling in waves, so that no batch depends on who was quickest."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from etude.core.engines import Request, Sample, Sampler, TokenGenerator


@dataclass(frozen=True)
class _WaitingRequest:
    sampler: Sampler
    request: Request
    result: asyncio.Future[Sample]


class Lockstep:
    """Holds requests until every player waits for one, then sends them in the order of seeds."""

    def __init__(self) -> None:
        self._players = 0
        self._held: list[_WaitingRequest] = []
        self._wave: asyncio.Task[None] | None = None

    def join(self, count: int) -> None:
        self._players += count

    def leave(self) -> None:
        self._players -= 1
        self._check()

    def gate(self, sampler: Sampler) -> TokenGenerator:
        return _Gated(self, sampler)

    async def hold(self, sampler: Sampler, request: Request) -> Sample:
        held = _WaitingRequest(sampler, request, asyncio.get_running_loop().create_future())
        self._held.append(held)
        self._check()
        return await held.result

    def _check(self) -> None:
        if self._held and len(self._held) >= self._players and self._wave is None:
            self._wave = asyncio.create_task(self._send())

    async def _send(self) -> None:
        wave, self._held = sorted(self._held, key=lambda held: held.request.seed), []
        results: list[tuple[_WaitingRequest, Sample | Exception]] = []
        for sampler in dict.fromkeys(held.sampler for held in wave):
            mine = [held for held in wave if held.sampler is sampler]
            try:
                results += zip(mine, await sampler.sample([h.request for h in mine]), strict=True)
            except Exception as error:
                results += [(held, error) for held in mine]
        self._wave = None
        for held, result in results:
            if held.result.done():
                continue
            if isinstance(result, Exception):
                held.result.set_exception(result)
            else:
                held.result.set_result(result)
        self._check()


@dataclass(frozen=True)
class _Gated:
    lockstep: Lockstep
    sampler: Sampler

    async def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return await asyncio.gather(*(self.lockstep.hold(self.sampler, r) for r in requests))
