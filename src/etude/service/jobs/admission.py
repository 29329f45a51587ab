"""Accepting a job or its upload, or refusing it at once."""

import secrets
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Lock

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from etude.core.errors import InputError
from etude.model.source import Source
from etude.runs.folder import RunFolder
from etude.service.accounts import Accounts
from etude.service.catalogue import JOB, Catalogue
from etude.service.config import ServiceConfig
from etude.service.data_dir import DataDir
from etude.service.errors import Refusal
from etude.service.jobs import bundle
from etude.service.jobs.control import ControlRecipeValidator
from etude.service.jobs.validation import RecipeValidator
from etude.service.machine import Machine
from etude.service.planner import Size
from etude.service.scheduler import quota_of
from etude.service.schemas import STEPPED, JobSpec
from etude.service.store.database import Database, owned
from etude.service.store.tables import JobRow, Upload
from etude.system import files

UNUSED_SECONDS = 3600
UNFINISHED = ("queued", "running", "paused")


@dataclass
class Admission:
    config: ServiceConfig
    database: Database
    home: DataDir
    accounts: Accounts
    machine: Machine
    catalogue: Catalogue
    _lock: Lock = field(default_factory=Lock)

    def submit(self, user: str, spec: JobSpec, key: str | None) -> str:
        id = secrets.token_hex(5)
        try:
            return self._accept(id, user, spec, key)
        except InputError:
            files.delete(self.home.job(id))
            raise

    def _accept(self, id: str, user: str, spec: JobSpec, key: str | None) -> str:
        with self._lock, self.database.session() as session:
            if key and (same := session.scalar(select(JobRow).filter_by(user=user, key=key))):
                if JobSpec(**same.spec) != spec:
                    raise Refusal(
                        409, f"That idempotency key is the job {same.id}'s, which differs."
                    )
                return same.id
            if spec.priority > (most := self.accounts.rights[user].max_priority):
                raise Refusal(403, f"Your priority may be at most {most}.")
            upload = spec.upload and f"{user}/{spec.upload}"
            sent = owned(session, Upload, upload, user).size if upload else 0
            vetting = self.vetting(user, spec, id)
            self.check_size(user, size := self._size(user, spec, vetting.engines))
            recipe = vetting.recipe(size)
            self.check_count(session, user)
            self.accounts.check_storage(user, but=sent)
            session.add(
                JobRow(
                    id=id,
                    user=user,
                    key=key,
                    spec=spec.model_dump(),
                    upload=upload,
                    on_client=bool(spec.client),
                    priority=spec.priority,
                    cpus=size.cpus,
                    memory_gb=size.memory_gb,
                    gpus=int(size.gpus),
                    steps=min(recipe.steps, 1 << 62) if spec.kind in STEPPED else None,
                )
            )
        return id

    def vetting(
        self, user: str, spec: JobSpec, id: str
    ) -> RecipeValidator | ControlRecipeValidator:
        if spec.runs_code and not self.accounts.rights[user].runs_code:
            raise Refusal(
                403,
                "You may not run your own code on the service. Leave out --upload to play the "
                "episodes on your machine, or ask an admin for the right.",
            )
        names = bundle.names_in(self.home.upload(f"{user}/{spec.upload}")) if spec.upload else ()
        find, folder = partial(self._find_model, user, id), self.home.job(id) / bundle.FOLDER
        if spec.kind == "control":
            return ControlRecipeValidator(spec, self.config, names, folder)
        return RecipeValidator(spec, self.config, names, folder, find)

    def check_size(self, user: str, size: Size) -> None:
        quota = quota_of(self.accounts.rights[user])
        for whose, most in (("the service has", self.machine.capacity), ("your quota is", quota)):
            if not size.fits(most):
                raise InputError(f"The job could never run: it needs {size}, and {whose} {most}.")

    def check_count(self, session: Session, user: str) -> None:
        unfinished = select(func.count()).where(JobRow.user == user, JobRow.state.in_(UNFINISHED))
        if (session.scalar(unfinished) or 0) >= (most := self.accounts.rights[user].max_jobs):
            raise Refusal(403, f"You have {most} unfinished jobs, which is your limit.")

    def check_room(self, user: str) -> None:
        try:
            self.accounts.check_storage(user)
        except Refusal:
            self.sweep(seconds=60)
            self.accounts.check_storage(user)

    def keep_upload(self, user: str, digest: str, received: Path) -> None:
        bundle.check(received, self.config.upload_mb * 1e6)
        id, size = f"{user}/{digest}", received.stat().st_size
        with self._lock, self.database.session() as session:
            with files.atomic_write(self.home.upload(id)) as partial_path:
                received.replace(partial_path)
            session.merge(Upload(id=id, user=user, size=size))

    def sweep(self, seconds: float = UNUSED_SECONDS) -> None:
        """Uploads that no job has."""
        used = select(JobRow.id).where(JobRow.upload == Upload.id).exists()
        old = select(Upload).where(~used, Upload.created < time.time() - seconds)
        with self._lock, self.database.session() as session:
            for upload in session.scalars(old).all():
                session.delete(upload)
                self.home.upload(upload.id).unlink(missing_ok=True)

    def _find_model(self, user: str, id: str, name: str, policy: str) -> str:
        """Another job's checkpoint is kept with this job, since that one may prune it."""
        if not name.startswith(JOB):
            return self.catalogue.find(name, user)
        origin = RunFolder(self.home.job(id) / "origin")  # as a run, the job's own adopts it
        if not (kept := origin.checkpoint_path(0) / policy).exists():
            origin.note()
            Source(self.catalogue.find(name, user, policy)).keep(kept)
        return str(kept)

    def _size(self, user: str, spec: JobSpec, engines: int) -> Size:
        usual, capacity = self.machine.usual, self.machine.capacity
        most = Size(*map(min, capacity, quota_of(self.accounts.rights[user])))
        gpus = engines * bool(most.gpus) if spec.gpus is None else spec.gpus
        if 0 < gpus < engines:
            raise InputError(f"The recipe needs {engines} GPUs, and the job asks for {gpus}.")
        times = max(engines, 1)
        return Size(
            spec.cpus or min(usual.cpus * times, most.cpus),
            spec.memory_gb or min(usual.memory_gb * times, most.memory_gb),
            gpus,
        )
