"""The jobs' states, which are all in the database. It is the scheduler's line for jobs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any

from sqlalchemy import select

from etude.control.config import ControlRecipe
from etude.core.errors import locate
from etude.runs.folder import RunFolder
from etude.service import processes
from etude.service.data_dir import size_of
from etude.service.errors import Refusal
from etude.service.jobs.admission import Admission
from etude.service.jobs.control import ControlWork
from etude.service.jobs.runner import JobWork
from etude.service.planner import Claim, Size
from etude.service.processes import Supervised, Work
from etude.service.schemas import DETACHED, ENDED, STEPPED, JobSpec
from etude.service.store.database import owned
from etude.service.store.tables import JobRow
from etude.system import files
from etude.system.text import printable

CRASHES = 5
"""In a row, with no checkpoint between them."""
LOG_BYTES = 4096
"""What a start adds to a job's folder, though it gets nowhere."""
STOPPED = "It was stopped, and will carry on."


@dataclass
class Queue:
    intake: Admission
    wake: Callable[[], None]
    clients: dict[str, object] = field(default_factory=dict)
    """By job, a token of the connection that holds its lease."""
    _seen: dict[str, float] = field(default_factory=dict)
    _measured: dict[str, float] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def __post_init__(self) -> None:
        self._session, self._home = self.intake.database.session, self.intake.home

    def halt(self, id: str, scope: str | None, state: str, reason: str = "") -> None:
        """Pause, cancel or fail it. One that runs does so when it has saved."""
        with self._lock, self._session() as session:
            job = owned(session, JobRow, id, scope)
            now = job.after if job.state == "running" else job.state
            if now in ENDED and now != state:
                raise Refusal(409, f"The job {id} has {'been ' * (now == 'cancelled')}{now}.")
            job.after, job.reason = state, reason
            if job.state not in ("running", state):
                self._settle(job, state)
        self.wake()

    def resume(
        self, id: str, scope: str | None, memory_gb: float | None = None, detached: bool = False
    ) -> None:
        """With `detached`, only if it paused for want of a client."""
        with self._lock, self._session() as session:
            job = owned(session, JobRow, id, scope)
            if detached and job.reason != DETACHED:
                return
            if job.state == "finished" or (memory_gb and job.state == "running"):
                raise Refusal(409, f"The job {id} is {job.state}.")
            job.memory_gb = memory_gb or job.memory_gb
            self.intake.check_size(job.user, Size(job.cpus, job.memory_gb, job.gpus))
            if job.state in ENDED:
                self.intake.check_count(session, job.user)
            job.after, job.reason, job.crashes = "queued", "", 0
            self._seen.pop(id, None)
            if job.state not in ("running", "queued"):
                self._settle(job, "queued")
        self.wake()

    def delete(self, id: str, scope: str | None) -> None:
        with self._lock, self._session() as session:
            if (job := owned(session, JobRow, id, scope)).state not in ENDED:
                raise Refusal(409, f"The job {id} is {job.state}. Cancel it first.")
            session.delete(job)
        files.delete(self._home.job(id))

    def recover(self, deadline: float) -> None:
        with self._session() as session:
            left = session.scalars(select(JobRow).filter_by(state="running")).all()
        for job in left:
            processes.outlast(self._home.job(job.id), deadline)
            outcome = processes.outcome_in(self._home.job(job.id)) or {"state": "stopped"}
            self.ended(Claim(job.id, job.user, Size()), outcome)

    def waiting(self) -> list[Claim]:
        columns = (
            JobRow.id,
            JobRow.user,
            JobRow.cpus,
            JobRow.memory_gb,
            JobRow.gpus,
            JobRow.priority,
            JobRow.queued,
        )
        with self._session() as session:
            rows = session.execute(
                select(*columns, JobRow.on_client).filter_by(state="queued")
            ).all()
        return [
            Claim(id, user, Size(*size), priority, queued)
            for id, user, *size, priority, queued, on_client in rows
            if not on_client or self._has_client(id)
        ]

    def begin(self, claim: Claim) -> tuple[Path, Work] | None:
        folder = self._home.job(claim.id)
        with self._lock, self._session() as session:
            if (job := session.get(JobRow, claim.id)) is None or job.state != "queued":
                return None
            try:  # again, since the admin's lists and the user's rights may have changed
                spec = JobSpec(**job.spec)
                recipe = self.intake.vetting(job.user, spec, job.id).recipe(claim.size)
                folder.mkdir(parents=True, exist_ok=True)
                (folder / processes.OUTCOME).unlink(missing_ok=True)
            except Exception as error:  # whatever it is, it must not hold up the others
                job.reason = printable(locate(error))
                self._settle(job, "failed")
                return None
            job.state, job.after, job.reason = "running", "queued", ""
            job.started, job.starts = time.time(), job.starts + 1
        upload = self._home.upload(job.upload) if job.upload else None
        run, socket = self._home.run(job.id), self._home.socket(job.id)
        if isinstance(recipe, ControlRecipe):
            return folder, ControlWork(recipe, upload, run)
        return folder, JobWork(spec, recipe, upload, run, socket)

    def goes_on(self, claim: Claim, process: Supervised) -> bool:
        with self._session() as session:
            job = session.get_one(JobRow, claim.id)
        if job.on_client and job.after == "queued":
            self._has_client(job.id)
        if time.monotonic() > self._measured.setdefault(job.id, time.monotonic()) + 1:
            self._measured[job.id] = time.monotonic()
            if (used := process.memory_gb()) > job.memory_gb and job.after == "queued":
                mend = f"`etude resume {job.id} --memory-gb GB` carries on with more"
                reason = f"It took {used:.2f} GB, over the {job.memory_gb:g} that it has. {mend}."
                self.halt(job.id, None, "failed", reason)
                process.kill()
        return job.after == "queued"

    def ended(self, claim: Claim, outcome: dict[str, Any]) -> None:
        self._measured.pop(claim.id, None)
        self._home.socket(claim.id).unlink(missing_ok=True)
        step = max(RunFolder(self._home.run(claim.id)).checkpoints(), default=0)
        size, state = size_of(self._home.job(claim.id)), outcome.get("state")
        with self._lock, self._session() as session:
            job = session.get_one(JobRow, claim.id)
            crashed = not (state or claim.stopping)
            wrote = job.spec["kind"] not in STEPPED and size > job.size + LOG_BYTES
            job.crashes = job.crashes * (step == job.step and not wrote) + crashed
            job.step, job.size = step, size
            if state == "finished":
                job.result, job.reason = outcome["result"], ""
            elif job.after != "queued":
                state = job.after
            elif state == "failed" or job.crashes >= CRASHES:
                killed = f"Its process was killed {CRASHES} times, perhaps for want of memory."
                state, job.reason = "failed", outcome.get("error", killed)
                job.reason = printable(job.reason[:4000])
            else:
                state, job.reason = "queued", STOPPED * claim.stopping
            self._settle(job, str(state), keeps_place=True)

    def _settle(self, job: JobRow, state: str, keeps_place: bool = False) -> None:
        job.state, job.ended = state, time.time() if state in ENDED else None
        job.queued = job.queued if keeps_place else time.time()
        if state != "queued":
            self._seen.pop(job.id, None)

    def _has_client(self, id: str) -> bool:
        """Pauses the job, if it has had none for too long."""
        now = time.monotonic()
        if id in self.clients:
            self._seen[id] = now
        elif now > self._seen.setdefault(id, now) + self.intake.config.lease_seconds:
            self.halt(id, None, "paused", DETACHED)
        return id in self.clients
