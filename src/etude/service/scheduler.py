"""The thread that carries out the planner's decisions, for jobs and loaded models alike."""

import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol

from sqlalchemy import select, update

from etude.service import processes
from etude.service.accounts import Accounts
from etude.service.config import ServiceConfig
from etude.service.machine import Machine
from etude.service.planner import Claim, Planner, Size, Standing
from etude.service.processes import Supervised, Work
from etude.service.schemas import Rights
from etude.service.store.database import Database
from etude.service.store.tables import User

log = logging.getLogger(__name__)

TICK_SECONDS = 0.5


class WorkSource(Protocol):
    """What wants processes. Only the scheduler's thread calls these."""

    def recover(self, deadline: float) -> None:
        """Settle what an earlier service left running."""

    def waiting(self) -> list[Claim]: ...

    def begin(self, claim: Claim) -> tuple[Path, Work] | None:
        """Its folder and its work, unless it is no longer wanted."""

    def goes_on(self, claim: Claim, process: Supervised) -> bool: ...

    def ended(self, claim: Claim, outcome: dict[str, Any]) -> None: ...


@dataclass
class _Running:
    line: WorkSource
    claim: Claim
    process: Supervised
    gpus: list[str]
    outcome: dict[str, Any] | None = None


class ServiceScheduler:
    def __init__(
        self, config: ServiceConfig, database: Database, accounts: Accounts, machine: Machine
    ) -> None:
        self._config, self._database, self._accounts = config, database, accounts
        self._machine = machine
        self._planner = Planner(machine.capacity, 60 * config.turn_minutes)
        self._running: list[_Running] = []
        self._woken, self._waking = os.pipe()
        os.set_blocking(self._waking, False)
        with database.session() as session:
            self._usage = {user.name: user.usage for user in session.scalars(select(User))}
        self._charged = self._stored = time.monotonic()
        self._closing = self.failing = False
        self.reasons: dict[str, str] = {}
        self.thread = threading.Thread()

    @property
    def held(self) -> Size:
        return Size().plus([own.claim.size for own in self._running])

    def start(self, lines: Sequence[WorkSource]) -> None:
        self.thread = threading.Thread(target=self._run, args=(lines,), daemon=True)
        self.thread.start()

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waking, b".")

    def close(self) -> None:
        """Waits for everything to save and stop."""
        self._closing = True
        self.wake()
        self.thread.join()

    def _run(self, lines: Sequence[WorkSource]) -> None:
        processes.warm_up()
        deadline = time.monotonic() + processes.ORPHAN_SECONDS + 2
        unsettled = list(lines)
        while self._running or not self._closing:
            began = time.thread_time()
            try:
                while unsettled:
                    unsettled[0].recover(deadline)
                    del unsettled[0]
                self._tick(lines)
                self.failing = False
            except Exception:  # a full disk, say, which must not end the queue for good
                self.failing = True
                log.exception("The scheduler failed, and tries again.")
                time.sleep(1)
            # A flood of requests, each of which wakes it, must leave time for answering them.
            time.sleep(min(9 * (time.thread_time() - began), TICK_SECONDS / 2))
            sentinels = [own.process.sentinel for own in self._running if own.outcome is None]
            if self._woken in wait([self._woken, *sentinels], TICK_SECONDS):
                os.read(self._woken, 1 << 16)

    def _tick(self, lines: Sequence[WorkSource]) -> None:
        self._charge()
        for own in list(self._running):
            if own.outcome is None and own.process.has_ended():
                own.outcome = processes.outcome_in(own.process.folder)
            if own.outcome is not None:
                own.line.ended(own.claim, own.outcome)
                self._running.remove(own)
                self._store_usage()
            elif (
                self._closing or not own.line.goes_on(own.claim, own.process) or own.claim.stopping
            ):
                self._stop(own)
        waiting = {claim.id: (claim, line) for line in lines for claim in line.waiting()}
        if self._closing or not waiting:
            self.reasons = {}
            return
        ours = {gpu for own in self._running for gpu in own.gpus}
        free = [gpu for gpu in self._machine.unused_gpus() if gpu not in ours]
        plan = self._planner.plan(
            [claim for claim, _ in waiting.values()],
            [own.claim for own in self._running],
            {name: self._standing(name, r) for name, r in self._accounts.rights.items()},
            time.time(),
            len(self._machine.gpus) - len(ours) - len(free),
        )
        self.reasons = plan.reasons
        for own in self._running:
            if own.claim in plan.stop:
                self._stop(own)
        for claim in plan.start:
            count = int(claim.size.gpus)
            self._start(waiting[claim.id][1], claim, free[:count])
            del free[:count]

    def _start(self, line: WorkSource, claim: Claim, gpus: list[str]) -> None:
        if self._closing or (order := line.begin(claim)) is None:
            return
        try:
            process = Supervised(*order, claim.size.cpus, gpus)
        except (OSError, EOFError):
            line.ended(claim, {})
            raise
        self._charge()  # the first start waits for imports, which is nobody's use
        claim.since = time.time()
        self._running.append(_Running(line, claim, process, gpus))

    def _stop(self, own: _Running) -> None:
        own.claim.stopping = True
        own.process.stop(self._config.stop_seconds)

    def _standing(self, name: str, rights: Rights) -> Standing:
        return Standing(self._usage.get(name, 0.0), rights.share, quota_of(rights))

    def _charge(self) -> None:
        seconds, self._charged = time.monotonic() - self._charged, time.monotonic()
        kept = 0.5 ** (seconds / 3600 / self._config.half_life_hours)
        self._usage = {name: kept * usage for name, usage in self._usage.items()}
        for claim in (own.claim for own in self._running if not own.claim.idle):
            used = seconds * claim.size.share_of(self._machine.capacity)
            self._usage[claim.user] = self._usage.get(claim.user, 0.0) + used
        if self._running and self._charged > self._stored + 10:
            self._store_usage()

    def _store_usage(self) -> None:
        self._stored = time.monotonic()
        rows = [{"name": name, "usage": usage} for name, usage in self._usage.items()]
        with self._database.session() as session:
            session.execute(update(User), rows)


def quota_of(rights: Rights) -> Size:
    limits = rights.cpus, rights.memory_gb, rights.gpus
    return Size(*(math.inf if limit is None else limit for limit in limits))
