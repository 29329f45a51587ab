"""Runs a model's queries on SQLite, in worker processes that are killed if a query is slow."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.graders.workers import Workers
from etude.system.threads import cores

_workers = Workers("etude.envs.sqlite_worker", min(cores(), 16))


class QueryError(Exception):
    """A query failed. The message is shown to the model."""


@dataclass(frozen=True)
class Table:
    """The result of a query."""

    columns: list[str]
    rows: list[tuple[Any, ...]]
    cut: bool
    """There were more rows."""

    def text(self) -> str:
        shown = (("NULL" if v is None else str(v)[:200] for v in row) for row in self.rows)
        lines = list(map(" | ".join, [self.columns, *shown]))
        if self.cut:
            lines.append("[more rows]")
        if not self.rows:
            lines.append("[no rows]")
        return "\n".join(lines)


@dataclass(frozen=True)
class SqliteDatabase:
    source: Path | str
    """A file, or the SQL that makes one in memory."""
    seconds: float

    def schema(self) -> str:
        kinds = "type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
        rows = self.run(f"SELECT sql FROM sqlite_master WHERE {kinds}", 10_000).rows
        # A comment runs to the end of its line, so only tables without one are put on one line.
        return "\n".join(
            (sql if "--" in sql else re.sub(r"\s+", " ", sql)) + ";" for (sql,) in rows
        )

    def run(self, query: str, max_rows: int) -> Table:
        source = self.source
        opening = (str(source.absolute()), "") if isinstance(source, Path) else (None, source)
        result = _workers.ask(self.seconds, *opening, query, max_rows + 1)
        if result is None or isinstance(result, str):
            raise QueryError(result or f"the query took over {self.seconds:g} s")
        columns, rows = result
        rows = [tuple(bytes.fromhex(v[0]) if isinstance(v, list) else v for v in r) for r in rows]
        return Table(columns, rows[:max_rows], len(rows) > max_rows)
