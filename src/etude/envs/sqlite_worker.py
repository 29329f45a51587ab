"""The process that runs one query at a time on SQLite, read-only."""

import sqlite3
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from etude.graders.workers import serve

MAX_RESULT_BYTES = 1 << 26
HARMLESS_PRAGMAS = {
    *("table_info", "table_xinfo", "table_list", "foreign_key_list"),
    *("index_list", "index_info", "data_version", "page_size"),
}


def run(path: str | None, script: str, query: str, max_rows: int) -> Any:
    """The columns and rows, or an error's text. Each query has a new connection."""
    try:
        address = f"{Path(path).as_uri()}?mode=ro" if path else ":memory:"
        with closing(sqlite3.connect(address, uri=True)) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            connection.executescript(script)
            connection.execute("PRAGMA query_only = ON")
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_RESULT_BYTES)
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.set_authorizer(_only_reading)
            return _fetch(connection.execute(query), max_rows)
    except (sqlite3.Error, sqlite3.Warning, ValueError, OverflowError, MemoryError) as error:
        return str(error) or "out of memory"


def _fetch(cursor: sqlite3.Cursor, max_rows: int) -> Any:
    if cursor.description is None:
        return "that is not a query"
    rows, size = [], 0
    for row in islice(cursor, max_rows):
        size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
        if size > MAX_RESULT_BYTES:
            return f"the result is over {MAX_RESULT_BYTES >> 20} MiB"
        rows.append([[value.hex()] if isinstance(value, bytes) else value for value in row])
    return [column[0] for column in cursor.description], rows


def _only_reading(action: int, name: str | None, *_: str | None) -> int:
    """`query_only` stops every write, so long as no pragma turns it off."""
    refused = action == sqlite3.SQLITE_PRAGMA and str(name).lower() not in HARMLESS_PRAGMAS
    return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


if __name__ == "__main__":
    serve(run)
