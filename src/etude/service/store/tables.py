"""The database's tables. A change here needs a migration in `migrations/versions`."""

import time
from typing import Any

from sqlalchemy import JSON, ForeignKey, Index, UniqueConstraint
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column


class Base(MappedAsDataclass, DeclarativeBase, kw_only=True):
    type_annotation_map = {dict[str, Any]: JSON}


class UserRow(Base):
    __tablename__ = "users"

    name: Mapped[str] = mapped_column(primary_key=True)
    rights: Mapped[dict[str, Any]]
    usage: Mapped[float] = mapped_column(default=0.0)
    """The user's decayed usage, in seconds of the whole service."""


class Owned(MappedAsDataclass, kw_only=True):
    """The columns of every row that belongs to a user."""

    id: Mapped[str] = mapped_column(primary_key=True)
    user: Mapped[str] = mapped_column(ForeignKey("users.name"), index=True)
    created: Mapped[float] = mapped_column(default_factory=time.time)


class KeyRow(Owned, Base):
    __tablename__ = "keys"

    digest: Mapped[str] = mapped_column(unique=True)
    revoked: Mapped[bool] = mapped_column(default=False)


class UploadRow(Owned, Base):
    """A job's uploaded zip. The id is its user's name, then its content's hash."""

    __tablename__ = "uploads"

    size: Mapped[int]


class JobRow(Owned, Base):
    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("user", "key"),
        Index("ix_jobs_created", "created"),
        Index("ix_jobs_totals", "user", "state", "size"),
    )

    key: Mapped[str | None]
    """The idempotency key."""
    spec: Mapped[dict[str, Any]]
    upload: Mapped[str | None] = mapped_column(index=True)
    on_client: Mapped[bool]
    priority: Mapped[int]
    cpus: Mapped[float]
    memory_gb: Mapped[float]
    gpus: Mapped[int]
    steps: Mapped[int | None]
    state: Mapped[str] = mapped_column(default="queued", index=True)
    after: Mapped[str] = mapped_column(default="queued")
    """The state that a running job takes if it stops unfinished."""
    reason: Mapped[str] = mapped_column(default="")
    queued: Mapped[float] = mapped_column(default_factory=time.time)
    started: Mapped[float | None] = mapped_column(default=None)
    ended: Mapped[float | None] = mapped_column(default=None)
    starts: Mapped[int] = mapped_column(default=0)
    crashes: Mapped[int] = mapped_column(default=0)
    """How often its process has been killed since it last made progress."""
    step: Mapped[int] = mapped_column(default=0)
    """The step of its last checkpoint."""
    size: Mapped[int] = mapped_column(default=0)
    result: Mapped[dict[str, Any] | None] = mapped_column(default=None)


class SessionRow(Owned, Base):
    """A Tinker client's session."""

    __tablename__ = "sessions"

    labels: Mapped[dict[str, Any]]
    seen: Mapped[float] = mapped_column(default_factory=time.time)
    finished: Mapped[bool] = mapped_column(default=False)


class AdapterRow(Owned, Base):
    """An adapter in training, which Tinker calls a model or a training run."""

    __tablename__ = "adapters"

    session: Mapped[str] = mapped_column(ForeignKey("sessions.id"), index=True)
    base: Mapped[str]
    lora: Mapped[dict[str, Any]]
    labels: Mapped[dict[str, Any]]
    served: Mapped[int] = mapped_column(default=0)
    """The sequence number of the last request that was served."""
    changes: Mapped[int] = mapped_column(default=0)
    """How many changes its client has been told of. Its state must have had exactly as many."""
    closed: Mapped[str] = mapped_column(default="")
    """Why it takes no more requests."""
    used: Mapped[float] = mapped_column(default_factory=time.time)


class CheckpointRow(Owned, Base):
    """A saved adapter. The id is its `tinker://` path."""

    __tablename__ = "checkpoints"

    adapter: Mapped[str] = mapped_column(ForeignKey("adapters.id"), index=True)
    folder: Mapped[str]
    size: Mapped[int]
    labels: Mapped[dict[str, Any]]
    listed: Mapped[bool]
    expires: Mapped[float | None]
    used: Mapped[float] = mapped_column(default_factory=time.time)


class SamplerRow(Owned, Base):
    """A Tinker sampling session: a base model, and perhaps a checkpoint's path."""

    __tablename__ = "samplers"

    session: Mapped[str] = mapped_column(ForeignKey("sessions.id"), index=True)
    base: Mapped[str]
    path: Mapped[str | None]
