"""Text to SQL on SQLite: look around, then answer with one query."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from etude.core.env import Action, Env, Step
from etude.core.task import Task
from etude.data.cells import find
from etude.envs import sql_tasks
from etude.envs.databases import QueryError, SqliteDatabase, Table
from etude.graders.code import fenced, unfenced
from etude.graders.sql import QUOTED, breaking_ties, orders_rows, same_rows

log = logging.getLogger(__name__)

SHOWN_ROWS = 20


class SQL(Env):
    """Questions about a SQLite database, answered by a query. It can make easy tasks of its own."""

    requires = ("prompt", "answer")
    column_names = {"prompt": ("question",), "answer": ("query", "sql", "gold_sql")}
    reads = ("evidence", "database_sql", "query", "sql", "query_toks", "question_toks")

    def __init__(
        self,
        databases: Path | None = None,
        database: Path | None = None,
        tool: bool = True,
        compare: Literal["multiset", "set"] = "multiset",
        query_seconds: PositiveFloat = 5.0,
        max_rows: PositiveInt = 100_000,
    ) -> None:
        if databases and database:
            raise ValueError("set env.databases or env.database, not both")
        self.databases, self.database, self.tool = databases, database, tool
        self.as_sets = compare == "set"
        self.seconds, self.max_rows = query_seconds, max_rows
        self.last_query = ""

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        if self.databases or self.database:
            raise ValueError("a database needs its questions: set env.data")
        return sql_tasks.generate(split)

    def validate(self, tasks: Sequence[Task]) -> None:
        for source in {self._source(task) for task in tasks}:
            try:
                SqliteDatabase(source, self.seconds).schema()
            except QueryError as error:
                raise ValueError(f"{source!s:.200} is not a SQLite database ({error})") from error

    def reset(self, task: Task) -> Step:
        self.db = SqliteDatabase(self._source(task), self.seconds)
        gold = _gold_query(task)
        try:
            self.gold = self._run(gold, self.max_rows)
            self.ordered = orders_rows(gold)
            self.gold_orders = self._both_orders(gold) if self.ordered else (self.gold.rows, None)
        except QueryError as error:
            raise ValueError(f"the gold query fails: {error}") from None
        if self.gold.cut:
            raise ValueError("the gold query returns over env.max_rows rows")
        if not self.gold.rows:
            _note_empty_gold()
            return Step(reward=None, done=True)
        if not isinstance(task.prompt, str):
            return Step(task.messages, metrics={"runs": 0})
        with self.waiting():
            parts = [self.db.schema(), find(task.row, ["evidence"]), task.prompt]
        parts.append("Answer with one SQLite query, in a ```sql block.")
        messages = task.asking("\n\n".join(str(part) for part in parts if part))
        return Step(messages, metrics={"runs": 0})

    def tools(self) -> list[Callable[..., Any]]:
        return [self.query] if self.tool else []

    def query(self, sql: str) -> str:
        """Run a read-only SQLite query, and see its first rows."""
        self.last_query = sql
        return self._run(sql, SHOWN_ROWS).text()

    def step(self, action: Action) -> Step:
        return self._score(action.text)

    def on_limit(self, limit: str) -> Step:
        """Score the model's last query as its answer."""
        return self._score(self.last_query)

    def solution(self, task: Task) -> str:
        return f"```sql\n{_gold_query(task)}\n```"

    def _score(self, reply: str) -> Step:
        gold, also = self.gold_orders
        try:
            found = self._run(_final_query(reply), self.max_rows if self.as_sets else len(gold))
        except QueryError as error:
            return Step(done=True, info={"error": str(error)})
        same = same_rows(
            gold,
            found.rows,
            ordered=self.ordered,
            as_sets=self.as_sets,
            also=also,
            any_column_order=not self.as_sets,  # Spider takes any order, and BIRD only the gold's
        )
        return Step(reward=float(same and not found.cut), done=True, metrics={"runs": 1})

    def _both_orders(self, gold: str) -> tuple[list[Any], list[Any] | None]:
        """The gold rows with ties broken each way. A LIMIT that cuts a tie leaves one order."""
        queries = (breaking_ties(gold, len(self.gold.columns), way) for way in ("ASC", "DESC"))
        up, down = (self._run(query, self.max_rows).rows for query in queries)
        whole = same_rows(self.gold.rows, up) and same_rows(up, down)
        return (up, down) if whole else (self.gold.rows, None)

    def _run(self, query: str, max_rows: int) -> Table:
        with self.waiting():
            return self.db.run(query, max_rows)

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
        path = self.databases / name / f"{name}.sqlite"
        if not path.is_file():
            raise ValueError(f"task {task.id} needs {path}, which is not there")
        return path


@cache
def _note_empty_gold() -> None:
    log.warning(
        "Some gold queries return no rows, so they cannot tell right from wrong. Their tasks are "
        "left unscored."
    )


def _gold_query(task: Task) -> str:
    # A table may call its question `query`.
    return str(find(task.row, ["sql"]) if task.answer == task.prompt else task.answer)


def _final_query(reply: str) -> str:
    """The last query that is fenced, or else tagged, bare or in backticks."""
    for texts in (
        [block.text for block in fenced(reply)],
        [text for _, text in re.findall(r"<(sql|solution)>(.*?)</\1>", reply, re.S)],
        [unfenced(reply)],
        re.findall(r"`([^`]+)`", reply),
    ):
        for text in reversed(texts):
            if re.match(r"\s*(select|with|values)\b", QUOTED.sub(" ", text), re.I):
                return str(text)
    raise QueryError("the reply has no query")
