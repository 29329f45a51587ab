"""Running a model's queries on SQLite: read-only, and within limits."""

import os
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

MAX_CELL_BYTES = 1 << 18
"""One function call cannot be interrupted, so what it is given must be small."""
MAX_RESULT_BYTES = 1 << 26
READING = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
DESCRIBING = {
    "table_info",
    "table_xinfo",
    "table_list",
    "foreign_key_list",
    "index_list",
    "index_info",
}

_cores = threading.Semaphore(os.cpu_count() or 1)


class QueryError(Exception):
    """The message is for the model."""


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[tuple[Any, ...]]
    cut: bool
    """There were more rows."""

    def text(self) -> str:
        lines = [" | ".join(self.columns)]
        lines += [
            " | ".join("NULL" if v is None else str(v)[:200] for v in row) for row in self.rows
        ]
        return "\n".join(lines + ["[more rows]"] * self.cut + ["[no rows]"] * (not self.rows))


class Database:
    def __init__(self, source: Path | str, seconds: float) -> None:
        """From a file, or from the SQL that makes one in memory."""
        self._seconds = seconds
        if isinstance(source, Path):
            self._connection = sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)
        else:
            self._connection = sqlite3.connect(":memory:")
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
        if isinstance(source, str):
            self._connection.executescript(source)
        self._connection.text_factory = lambda data: data.decode(errors="replace")
        self._connection.execute("PRAGMA query_only = ON")
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CELL_BYTES)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH, 500)
        self._connection.setlimit(sqlite3.SQLITE_LIMIT_SQL_LENGTH, 100_000)
        self._connection.set_authorizer(_only_reading)

    def schema(self) -> str:
        listed = (
            "SELECT sql FROM sqlite_master "
            "WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
        )
        return "\n".join(" ".join(sql.split()) + ";" for (sql,) in self.run(listed, 10_000).rows)

    def run(self, query: str, most_rows: int) -> Table:
        """The wait for a core is not charged to the query."""
        with _cores:
            timer = threading.Timer(self._seconds, self._connection.interrupt)
            timer.start()
            try:
                return self._fetch(query, most_rows)
            except (
                sqlite3.Error,
                sqlite3.Warning,
                ValueError,
                OverflowError,
                MemoryError,
            ) as error:
                plain = {
                    "interrupted": f"the query took over {self._seconds:g} s",
                    "not authorized": "the database is read-only: use SELECT",
                }
                raise QueryError(plain.get(str(error), str(error))) from None
            finally:
                timer.cancel()
                timer.join()

    def close(self) -> None:
        self._connection.close()

    def _fetch(self, query: str, most_rows: int) -> Table:
        with closing(self._connection.execute(query)) as cursor:
            if cursor.description is None:
                raise QueryError("that is not a query")
            rows, size = [], 0
            for row in islice(cursor, most_rows + 1):
                rows.append(row)
                size += sum(len(v) if isinstance(v, str | bytes) else 8 for v in row)
                if size > MAX_RESULT_BYTES:
                    raise QueryError(f"the result is over {MAX_RESULT_BYTES >> 20} MiB")
            return Table(
                [c[0] for c in cursor.description], rows[:most_rows], len(rows) > most_rows
            )


def _only_reading(action: int, name: str | None, *_: str | None) -> int:
    describes = action == sqlite3.SQLITE_PRAGMA and str(name).lower() in DESCRIBING
    return sqlite3.SQLITE_OK if action in READING or describes else sqlite3.SQLITE_DENY
