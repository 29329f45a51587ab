"""The first tables."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, ForeignKey, Integer, String, UniqueConstraint

revision = "0001"
down_revision = None


def upgrade() -> None:
    name = Column("name", String, primary_key=True)
    op.create_table("users", name, *_needed(rights=JSON, usage=Double))
    _owned("keys", *_needed(digest=String, revoked=Boolean), UniqueConstraint("digest"))
    _owned("uploads", *_needed(size=Integer))
    _owned(
        "jobs",
        *_needed(spec=JSON, on_client=Boolean, priority=Integer, cpus=Double, memory_gb=Double),
        *_needed(gpus=Integer, after=String, reason=String, queued=Double, starts=Integer),
        *_needed(crashes=Integer, step=Integer, size=Integer),
        *_optional(key=String, steps=Integer, started=Double, ended=Double, result=JSON),
        Column("state", String, nullable=False, index=True),
        Column("upload", String, index=True),
        UniqueConstraint("user", "key"),
    )
    op.create_index("ix_jobs_created", "jobs", ["created"])
    op.create_index("ix_jobs_totals", "jobs", ["user", "state", "size"])
    _owned("sessions", *_needed(labels=JSON, seen=Double, finished=Boolean))
    _owned(
        "adapters",
        _link("session", "sessions.id"),
        *_needed(base=String, lora=JSON, labels=JSON, served=Integer, changes=Integer),
        *_needed(closed=String, used=Double),
    )
    _owned(
        "checkpoints",
        _link("adapter", "adapters.id"),
        *_needed(folder=String, size=Integer, labels=JSON, listed=Boolean, used=Double),
        *_optional(expires=Double),
    )
    _owned(
        "samplers", _link("session", "sessions.id"), *_needed(base=String), *_optional(path=String)
    )


def _owned(name: str, *more: Any) -> None:
    key = Column("id", String, primary_key=True)
    op.create_table(name, key, _link("user", "users.name"), *_needed(created=Double), *more)


def _link(name: str, target: str) -> Column[str]:
    return Column(name, String, ForeignKey(target), nullable=False, index=True)


def _needed(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name, kind in kinds.items()]


def _optional(**kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind) for name, kind in kinds.items()]
