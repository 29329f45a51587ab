"""Tinker's sessions, adapters, checkpoints and samplers in the database."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import Select, delete, func, or_, select, update

from etude.core.errors import InputError
from etude.model.source import Source
from etude.service.catalogue import Catalogue
from etude.service.data_dir import DataDir, size_of
from etude.service.errors import HttpError, not_found
from etude.service.store.database import Database, get_owned
from etude.service.store.tables import AdapterRow, CheckpointRow, SamplerRow, SessionRow
from etude.service.tinker.bodies import NewModel, SaveWeights, WeightsRef
from etude.service.tinker.exports import ENCRYPTED_SUFFIX
from etude.system import files

SCHEME = "tinker://"
INFLIGHT = "~inflight-"
"""How the name of inflight weights begins. No name that a user gives can begin so."""
SESSION_TIMEOUT_SECONDS = 24 * 3600
"""A session ends after this long with no heartbeat."""
UNNAMED_TTL_SECONDS = 3600
"""Unnamed weights are kept for this long after their last use, and while they are the newest."""
MAX_OPEN_ADAPTERS = 256
"""For each user."""


@dataclass(frozen=True)
class TinkerStore:
    database: Database
    data_dir: DataDir
    catalogue: Catalogue

    def add_session(self, user: str, labels: dict[str, Any]) -> str:
        id = secrets.token_hex(12)
        with self.database.session() as db:
            db.add(SessionRow(id=id, user=user, labels=labels))
        return id

    def touch_session(self, user: str, id: str) -> None:
        with self.database.session() as db:
            session = get_owned(db, SessionRow, id, user)
            if session.finished:
                raise HttpError(409, f"The session {id} has ended.")
            session.seen = time.time()

    def finish_session(self, user: str, id: str) -> list[AdapterRow]:
        """Ends a session, and returns its adapters, whose state is no longer needed."""
        with self.database.session() as db:
            get_owned(db, SessionRow, id, user).finished = True
            adapters = list(db.scalars(select(AdapterRow).filter_by(session=id)))
            for adapter in adapters:
                adapter.closed = adapter.closed or "Its session has ended."
        return adapters

    def silent_sessions(self) -> list[SessionRow]:
        with self.database.session() as db:
            return list(db.scalars(select(SessionRow).where(_is_silent(), ~SessionRow.finished)))

    def add_adapter(self, user: str, body: NewModel, base: str, lora: dict[str, Any]) -> AdapterRow:
        session = body.session_id
        self.touch_session(user, session)
        id = f"{session}:train:{body.model_seq_id}"
        labels = body.user_metadata or {}
        open_adapters = select(func.count()).where(AdapterRow.user == user, AdapterRow.closed == "")
        with self.database.session() as db:
            if existing := db.get(AdapterRow, id):
                return existing
            if (db.scalar(open_adapters) or 0) >= MAX_OPEN_ADAPTERS:
                message = f"You have {MAX_OPEN_ADAPTERS} adapters open. Close a session."
                raise HttpError(403, message)
            row = AdapterRow(id=id, user=user, session=session, base=base, lora=lora, labels=labels)
            db.add(row)
        return row

    def adapter(self, user: str, id: str) -> AdapterRow:
        return self.database.get(AdapterRow, id, user)

    def checkpoint(self, user: str, path: str) -> CheckpointRow:
        """Returns a checkpoint that has not expired, and notes that it is in use."""
        with self.database.session() as db:
            checkpoint = get_owned(db, CheckpointRow, path, user)
            if checkpoint.expires and checkpoint.expires < time.time():
                raise not_found(f"checkpoint {path}: it has expired")
            if checkpoint.used < time.time() - 60:
                checkpoint.used = time.time()
            return checkpoint

    def has_checkpoint(self, path: str) -> bool:
        with self.database.session() as db:
            return db.get(CheckpointRow, path) is not None

    def add_checkpoint(
        self, adapter: AdapterRow, path: str, folder: str, save: SaveWeights
    ) -> None:
        checkpoint = CheckpointRow(
            id=path,
            user=adapter.user,
            adapter=adapter.id,
            folder=folder,
            size=size_of(self.data_dir.checkpoint(folder)),
            labels=save.user_metadata or {},
            listed=save.path is not None,
            expires=save.ttl_seconds and time.time() + save.ttl_seconds,
        )
        with self.database.session() as db:
            replaced = db.scalar(select(CheckpointRow.folder).filter_by(id=path))
            db.merge(checkpoint)
        if replaced:
            files.delete(self.data_dir.checkpoint(replaced))

    def delete_checkpoints(self, *conditions: Any) -> None:
        statement = delete(CheckpointRow).where(*conditions).returning(CheckpointRow.folder)
        with self.database.session() as db:
            folders = db.scalars(statement).all()
        for folder in folders:
            files.delete(self.data_dir.checkpoint(folder))

    def drop_unnamed(self, adapter: AdapterRow) -> None:
        """Deletes old unnamed weights, which count towards a quota but which no user can list."""
        self.delete_checkpoints(
            CheckpointRow.adapter == adapter.id,
            ~CheckpointRow.listed,
            CheckpointRow.used < time.time() - UNNAMED_TTL_SECONDS,
            ~CheckpointRow.id.in_(select(SamplerRow.path).where(_is_inflight(adapter))),
        )

    def add_sampler(self, user: str, session: str, seq_id: int, weights: WeightsRef) -> str:
        self.touch_session(user, session)
        id = f"{session}:sample:{seq_id}"
        base = self.base_of(user, weights)
        row = SamplerRow(id=id, user=user, session=session, base=base, path=weights.model_path)
        with self.database.session() as db:
            db.merge(row)
        return id

    def sampler(self, user: str, id: str) -> WeightsRef:
        row = self.database.get(SamplerRow, id, user)
        return WeightsRef(base_model=row.base, model_path=row.path)

    def publish_inflight(self, adapter: AdapterRow, path: str) -> None:
        """Points all of an adapter's inflight samplers at newer weights."""
        with self.database.session() as db:
            db.execute(update(SamplerRow).where(_is_inflight(adapter)).values(path=path))

    def drop_samplers(self) -> None:
        """Deletes the samplers of silent sessions, of which a loop makes one at each step.

        They outlive a finished session, since a copy of their client may go on sampling.
        """
        silent = select(SessionRow.id).where(_is_silent())
        with self.database.session() as db:
            db.execute(delete(SamplerRow).where(SamplerRow.session.in_(silent)))

    def base_of(self, user: str, weights: WeightsRef) -> str:
        """Checks that the user may load some weights, and returns the name of their base model."""
        if weights.model_path is None:
            self.catalogue.base(weights.base_model or "")
            return str(weights.base_model)
        checkpoint = self.checkpoint(user, weights.model_path)
        if any(self.data_dir.checkpoint(checkpoint.folder).glob(f"*{ENCRYPTED_SUFFIX}")):
            raise InputError(f"{weights.model_path} is encrypted, so it can only be downloaded.")
        base = self.adapter(user, checkpoint.adapter).base
        if weights.base_model not in (None, base):
            raise InputError(f"{weights.model_path} is an adapter of {base}.")
        return base

    def locate(self, user: str, weights: WeightsRef) -> tuple[Source, Path | None]:
        """Returns the base model of some weights, and their adapter's folder if they have one."""
        base = self.source(self.base_of(user, weights))
        if not weights.model_path:
            return base, None
        return base, self.data_dir.checkpoint(self.checkpoint(user, weights.model_path).folder)

    def source(self, name: str) -> Source:
        return Source.find(self.catalogue.base(name))


def named_checkpoints(user: str) -> Select[Any]:
    """A query for a user's named checkpoints that have not expired, newest first."""
    alive = or_(CheckpointRow.expires.is_(None), CheckpointRow.expires > time.time())
    query = select(CheckpointRow).filter_by(user=user, listed=True).where(alive)
    return query.order_by(CheckpointRow.created.desc())


def _is_silent() -> Any:
    return SessionRow.seen < time.time() - SESSION_TIMEOUT_SECONDS


def _is_inflight(adapter: AdapterRow) -> Any:
    prefix = f"{SCHEME}{adapter.id}/sampler_weights/{INFLIGHT}"
    return SamplerRow.path.startswith(prefix, autoescape=True)
