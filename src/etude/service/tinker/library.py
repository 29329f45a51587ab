"""Tinker's stored things: sessions, checkpoints and the samplers that name them."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import delete, select, update

from etude.core.errors import InputError
from etude.model.source import Source
from etude.service.catalogue import Catalogue
from etude.service.data_dir import DataDir, size_of
from etude.service.errors import Refusal, missing
from etude.service.store.database import Database, owned
from etude.service.store.tables import AdapterRow, Checkpoint, SamplerRow, Session
from etude.service.tinker import bodies
from etude.service.tinker.exports import ENCRYPTED
from etude.system import files

SCHEME = "tinker://"
KINDS = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}
"""A checkpoint's type, by the middle part of its path."""
INFLIGHT = "~inflight-"
"""How the name of inflight weights begins, which no name that a user gives can."""
SILENT_SECONDS = 24 * 3600
"""After this long with no heartbeat, a session has ended."""
UNNAMED_SECONDS = 3600
"""Unnamed weights are kept for this long after their last use, and while they are the newest."""
MOST_ADAPTERS = 256
"""That one user may have open."""


@dataclass(frozen=True)
class TinkerStore:
    database: Database
    home: DataDir
    catalogue: Catalogue

    def open(self, user: str, labels: dict[str, Any]) -> str:
        with self.database.session() as db:
            db.add(Session(id=(id := secrets.token_hex(12)), user=user, labels=labels))
        return id

    def touch(self, user: str, id: str) -> None:
        with self.database.session() as db:
            if (session := owned(db, Session, id, user)).finished:
                raise Refusal(409, f"The session {id} has ended.")
            session.seen = time.time()

    def finish(self, user: str, id: str) -> list[AdapterRow]:
        """Returns its adapters, whose state is no longer needed."""
        with self.database.session() as db:
            owned(db, Session, id, user).finished = True
            adapters = list(db.scalars(select(AdapterRow).filter_by(session=id)))
            for adapter in adapters:
                adapter.closed = adapter.closed or "Its session has ended."
        return adapters

    def silent(self) -> list[Session]:
        with self.database.session() as db:
            stale = Session.seen < time.time() - SILENT_SECONDS
            return list(db.scalars(select(Session).where(stale, ~Session.finished)))

    def drop_samplers(self) -> None:
        """A loop makes one a step. A copy of its client may go on sampling after the session."""
        over = select(Session.id).where(Session.seen < time.time() - SILENT_SECONDS)
        with self.database.session() as db:
            db.execute(delete(SamplerRow).where(SamplerRow.session.in_(over)))

    def add_adapter(
        self, user: str, body: bodies.NewModel, base: str, lora: dict[str, Any]
    ) -> AdapterRow:
        self.touch(user, body.session_id)
        id, labels = f"{body.session_id}:train:{body.model_seq_id}", body.user_metadata or {}
        with self.database.session() as db:
            if same := db.get(AdapterRow, id):
                return same
            if (
                len(db.scalars(select(AdapterRow.id).filter_by(user=user, closed="")).all())
                >= MOST_ADAPTERS
            ):
                raise Refusal(403, f"You have {MOST_ADAPTERS} adapters open. Close a session.")
            db.add(
                new := AdapterRow(
                    id=id, user=user, session=body.session_id, base=base, lora=lora, labels=labels
                )
            )
        return new

    def adapter(self, user: str, id: str) -> AdapterRow:
        with self.database.session() as db:
            return owned(db, AdapterRow, id, user)

    def checkpoint(self, user: str, path: str) -> Checkpoint:
        with self.database.session() as db:
            found = owned(db, Checkpoint, path, user)
            if found.expires and found.expires < time.time():
                raise missing(f"checkpoint {path}: it has expired")
            if found.used < time.time() - 60:
                found.used = time.time()
            return found

    def add_checkpoint(
        self, adapter: AdapterRow, path: str, folder: str, save: bodies.Save
    ) -> None:
        new = Checkpoint(
            id=path,
            user=adapter.user,
            adapter=adapter.id,
            folder=folder,
            size=size_of(self.home.checkpoint(folder)),
            labels=save.user_metadata or {},
            listed=save.path is not None,
            expires=save.ttl_seconds and time.time() + save.ttl_seconds,
        )
        with self.database.session() as db:
            replaced = old.folder if (old := db.get(Checkpoint, path)) else None
            db.merge(new)
        if replaced:
            files.delete(self.home.checkpoint(replaced))

    def drop_unnamed(self, adapter: AdapterRow) -> None:
        """Their user cannot list them to delete them, so it is done before a quota is checked."""
        unused = Checkpoint.used < time.time() - UNNAMED_SECONDS
        followed = Checkpoint.id.in_(select(SamplerRow.path).where(_is_inflight(adapter)))
        self.remove(Checkpoint.adapter == adapter.id, ~Checkpoint.listed, unused, ~followed)

    def publish(self, adapter: AdapterRow, path: str) -> None:
        """Point all of an adapter's inflight samplers at newer weights."""
        with self.database.session() as db:
            db.execute(update(SamplerRow).where(_is_inflight(adapter)).values(path=path))

    def has(self, path: str) -> bool:
        with self.database.session() as db:
            return db.get(Checkpoint, path) is not None

    def remove(self, *which: Any) -> None:
        with self.database.session() as db:
            folders = db.scalars(
                delete(Checkpoint).where(*which).returning(Checkpoint.folder)
            ).all()
        for folder in folders:
            files.delete(self.home.checkpoint(folder))

    def add_sampler(self, user: str, session: str, number: int, weights: bodies.Weights) -> str:
        self.touch(user, session)
        id, path, base = (
            f"{session}:sample:{number}",
            weights.model_path,
            self.base_of(user, weights),
        )
        with self.database.session() as db:
            db.merge(SamplerRow(id=id, user=user, session=session, base=base, path=path))
        return id

    def sampler(self, user: str, id: str) -> bodies.Weights:
        with self.database.session() as db:
            found = owned(db, SamplerRow, id, user)
        return bodies.Weights(base_model=found.base, model_path=found.path)

    def base_of(self, user: str, weights: bodies.Weights) -> str:
        if weights.model_path is None:
            self.catalogue.base(weights.base_model or "")
            return str(weights.base_model)
        checkpoint = self.checkpoint(user, weights.model_path)
        if any(self.home.checkpoint(checkpoint.folder).glob(f"*{ENCRYPTED}")):
            raise InputError(f"{weights.model_path} is encrypted, so it can only be downloaded.")
        base = self.adapter(user, checkpoint.adapter).base
        if weights.base_model not in (None, base):
            raise InputError(f"{weights.model_path} is an adapter of {base}.")
        return base

    def locate(self, user: str, weights: bodies.Weights) -> tuple[Source, Path | None]:
        base, path = self.source(self.base_of(user, weights)), weights.model_path
        return base, self.home.checkpoint(self.checkpoint(user, path).folder) if path else None

    def source(self, name: str) -> Source:
        return Source.find(self.catalogue.base(name))


def _is_inflight(adapter: AdapterRow) -> Any:
    return SamplerRow.path.startswith(
        f"{SCHEME}{adapter.id}/sampler_weights/{INFLIGHT}", autoescape=True
    )
