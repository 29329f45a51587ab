"""Text to SQL on SQLite: look around, then answer with one query."""

import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from etude.core.env import Action, Env, Step
from etude.core.task import Message, Task
from etude.data.names import find
from etude.envs import sql_tasks
from etude.envs.databases import Database, QueryError
from etude.graders.fences import fenced
from etude.graders.sql import orders_rows, same_rows

SHOWN_ROWS = 20


class SQL(Env):
    """Questions about a SQLite database, answered by a query. It can make easy tasks of its own."""

    requires = ("prompt", "answer")
    column_names = {"prompt": ("question",), "answer": ("query", "sql", "gold_sql")}

    def __init__(
        self,
        databases: Path | None = None,
        database: Path | None = None,
        explore: bool = True,
        compare: Literal["multiset", "set"] = "multiset",
        seconds: PositiveFloat = 5.0,
        max_rows: PositiveInt = 100_000,
    ) -> None:
        if databases and database:
            raise ValueError("set env.databases or env.database, not both")
        self.databases, self.database, self.explore = databases, database, explore
        self.as_sets, self.seconds, self.max_rows = compare == "set", seconds, max_rows
        self.db: Database | None = None

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        if self.databases or self.database:
            raise ValueError("a database needs its questions: set env.data")
        return sql_tasks.generate(split)

    def validate(self, tasks: Sequence[Task]) -> None:
        for source in {self._source(task) for task in tasks}:
            try:
                with closing(Database(source, self.seconds)) as db:
                    db.schema()
            except (QueryError, sqlite3.Error) as error:
                raise ValueError(f"{source!s:.200} is not a SQLite database ({error})") from error

    def reset(self, task: Task) -> list[Message]:
        self.db = Database(self._source(task), self.seconds)
        self.ordered = orders_rows(gold := str(task.answer))
        try:
            self.gold = self.db.run(gold, self.max_rows)
        except QueryError as error:
            raise ValueError(f"the gold query fails: {error}") from None
        if self.gold.cut or not self.gold.rows:
            count = "over env.max_rows" if self.gold.cut else "no"
            raise ValueError(
                f"the gold query returns {count} rows, so it cannot tell right from wrong"
            )
        if not isinstance(task.prompt, str):
            return task.messages
        parts = [self.db.schema(), find(task.row, ["evidence"]), task.prompt]
        parts.append("Answer with one SQLite query, in a ```sql block.")
        return task.asking("\n\n".join(str(part) for part in parts if part))

    def tools(self) -> list[Callable[..., Any]]:
        return [self.query] if self.explore else []

    def query(self, sql: str) -> str:
        """Run a read-only SQLite query, and see its first rows."""
        assert self.db
        return self.db.run(sql, SHOWN_ROWS).text()

    def step(self, action: Action) -> Step:
        assert self.db
        tagged = re.findall(r"<(sql|solution)>(.*?)</\1>", action.text, re.S)
        queries = (
            fenced(action.text, ("sql", "sqlite")) or [sql for _, sql in tagged] or [action.text]
        )
        try:
            found = self.db.run(queries[-1], self.max_rows if self.as_sets else len(self.gold.rows))
        except QueryError as error:
            return Step(done=True, metrics={"runs": 0}, info={"error": str(error)})
        same = same_rows(self.gold.rows, found.rows, ordered=self.ordered, as_sets=self.as_sets)
        return Step(reward=float(same and not found.cut), done=True, metrics={"runs": 1})

    def close(self) -> None:
        if self.db:
            self.db.close()

    def _source(self, task: Task) -> Path | str:
        if path := self.database:
            if not path.is_file():
                raise ValueError(f"there is no file at {path} (env.database)")
            return path
        if script := find(task.row, ["database_sql"]):
            return str(script)
        if not self.databases:
            raise ValueError(
                "set env.databases to a folder of ID/ID.sqlite, or env.database to a file"
            )
        name = str(find(task.row, ["db_id"]) or "")
        if not name or Path(name).name != name:
            raise ValueError(
                f"task {task.id} needs a `db_id`: the name of a folder in env.databases"
            )
        if not (path := self.databases / name / f"{name}.sqlite").is_file():
            raise ValueError(f"task {task.id} needs {path}, which is not there")
        return path
