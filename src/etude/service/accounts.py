"""Users, their rights and their keys. A key is shown once, and only its hash is kept."""

import hashlib
import secrets
import threading
from dataclasses import dataclass
from typing import Any

from sqlalchemy import func, select

from etude.service.errors import Refusal
from etude.service.schemas import Rights
from etude.service.store.database import Database, owned
from etude.service.store.tables import Checkpoint, JobRow, Key, Upload, User

ADMIN = "admin"
PREFIX = "tml-etude-"
"""Tinker's client insists on its first four characters."""
MOST_KEYS = 100


@dataclass(frozen=True)
class Caller:
    name: str
    rights: Rights

    @property
    def scope(self) -> str | None:
        """Whose jobs and keys it may reach. None is everyone's."""
        return None if self.rights.role == "admin" else self.name

    def require_admin(self) -> None:
        if self.scope:
            raise Refusal(403, "Only an admin may do that.")


class Accounts:
    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._read()

    def caller(self, key: str) -> Caller | None:
        name = self._holders.get(_digest(key))
        return None if name is None else Caller(name, self.rights[name])

    def admin_key(self) -> str:
        self.change(ADMIN, {"role": "admin", "runs_code": True, "max_priority": 100})
        return self.new_key(ADMIN)["key"]

    def change(self, name: str, changes: dict[str, Any]) -> Rights:
        """Makes the user, if there is none."""
        with self._lock:
            rights = self.rights.get(name, Rights()).model_copy(update=changes)
            if name == ADMIN and rights.role != "admin":
                raise Refusal(409, f"The user {ADMIN} stays an admin.")
            with self._database.session() as session:
                user = session.get(User, name) or User(name=name, rights={})
                user.rights = rights.model_dump()
                session.add(user)
            self._read()
        return rights

    def new_key(self, user: str) -> dict[str, str]:
        key, id = PREFIX + secrets.token_urlsafe(32), secrets.token_hex(4)
        with self._lock:
            if user not in self.rights:
                raise Refusal(404, f"There is no user {user!a}.")
            if list(self._holders.values()).count(user) >= MOST_KEYS:
                raise Refusal(429, f"{user} has {MOST_KEYS} keys, which is the limit. Revoke one.")
            with self._database.session() as session:
                session.add(Key(id=id, user=user, digest=_digest(key)))
            self._read()
        return {"id": id, "user": user, "key": key}

    def keys(self, scope: str | None) -> list[dict[str, Any]]:
        with self._database.session() as session:
            rows = session.scalars(select(Key).filter_by(**{"user": scope} if scope else {}))
            return [{n: getattr(k, n) for n in ("id", "user", "created", "revoked")} for k in rows]

    def revoke(self, id: str, scope: str | None) -> None:
        with self._lock:
            with self._database.session() as session:
                owned(session, Key, id, scope).revoked = True
            self._read()

    def check_storage(self, name: str, but: int = 0) -> None:
        with self._database.session() as session:
            sums = (
                select(func.sum(t.size)).where(t.user == name) for t in (JobRow, Upload, Checkpoint)
            )
            held = (sum(session.scalar(query) or 0 for query in sums) - but) / 1e9
        if held > (most := self.rights[name].storage_gb):
            raise Refusal(
                403,
                f"You have {held:.3g} GB stored, over your quota of {most:g}. Delete jobs or "
                "checkpoints, or ask an admin for more.",
            )

    def _read(self) -> None:
        with self._database.session() as session:
            self.rights = {u.name: Rights(**u.rights) for u in session.scalars(select(User))}
            keys = session.scalars(select(Key).filter_by(revoked=False))
            self._holders = {key.digest: key.user for key in keys}


def _digest(key: str) -> str:
    """A key has 256 random bits, so a fast hash will do."""
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
