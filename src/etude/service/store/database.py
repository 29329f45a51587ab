"""The SQLite database, which is migrated when it is opened. Any thread may use it."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, create_engine, event, update
from sqlalchemy.exc import DatabaseError
from sqlalchemy.orm import Session

from etude.core.errors import DiskFull, InputError
from etude.service.errors import not_found
from etude.service.store.tables import Owned

T = TypeVar("T", bound=Owned)

FILE = "service.db"


class Database:
    def __init__(self, folder: Path) -> None:
        url = URL.create("sqlite", database=str(folder / FILE))
        self.engine = create_engine(url, connect_args={"timeout": 30}, max_overflow=-1)
        event.listen(self.engine, "connect", _configure)
        try:
            with self.engine.begin() as connection:
                connection.exec_driver_sql("BEGIN")  # sqlite3 begins none for a table's creation
                command.upgrade(migrations(connection), "head")
        except CommandError as error:
            raise InputError(
                f"{folder / FILE} is from a newer Etude. Upgrade to open it."
            ) from error
        except DatabaseError as error:
            raise InputError(f"{folder / FILE} could not be opened: {error.orig}.") from error

    @contextmanager
    def session(self) -> Iterator[Session]:
        """A transaction, committed at the end of the block. Rows can still be read afterwards."""
        try:
            with Session(self.engine, expire_on_commit=False) as session, session.begin():
                yield session
        except DatabaseError as error:
            if getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise DiskFull("The service's disk is full. Ask again when it has room.") from error
            raise

    def get(self, table: type[T], id: str, user: str | None) -> T:
        """`get_owned`, in a transaction of its own."""
        with self.session() as db:
            return get_owned(db, table, id, user)

    def update(self, row: Owned, **columns: Any) -> None:
        """Writes only these columns of a row, so that changes to its others are not undone."""
        with self.session() as db:
            db.execute(update(type(row)).filter_by(id=row.id).values(columns))


def get_owned(db: Session, table: type[T], id: str, user: str | None) -> T:
    """Returns the row that a request names, if it is the user's. With no user, it is anyone's."""
    row = db.get(table, id) if id.isascii() else None
    if row is None or user not in (None, row.user):
        raise not_found(f"{table.__name__.removesuffix('Row').lower()} {id!a}")
    return row


def migrations(connection: Any) -> Config:
    config = Config(attributes={"connection": connection})
    folder = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", folder.replace("%", "%%"))
    return config


def _configure(connection: Any, _: Any) -> None:
    for setting in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {setting}")
