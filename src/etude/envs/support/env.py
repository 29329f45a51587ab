"""Customer support: a policy, tools over a database, and a simulated customer.

The tools allow what the policy forbids. An episode earns 1 if the database ends as the task's gold
actions leave it, and the customer was told the right things. Only Etude's public API is used.
"""

import hashlib
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from etude import Action, Env, Message, Step, Task
from etude.envs.support import box_office
from etude.envs.support.case import SupportCase
from etude.envs.support.customer import ModelCustomer, ScriptedCustomer
from etude.envs.support.reward import (
    Database,
    Row,
    canonical,
    fields,
    mentions,
    same_state,
    was_told,
)

Cell = str | int | float | bool
SHOWN_ROWS = 10


class Support(Env):
    """Serve a simulated customer by a written policy, with tools over a database."""

    requires = ("request",)
    reads = tuple(SupportCase.model_fields)

    def __init__(
        self, policy: Path | None = None, database: Path | None = None, ask_customer: bool = False
    ) -> None:
        self.policy = policy.read_text("utf-8-sig") if policy else box_office.POLICY
        self.start = database.read_text("utf-8-sig") if database else box_office.database()
        self.has_custom_files, self.ask_customer = bool(policy or database), ask_customer

    @property
    def asks(self) -> Sequence[str]:  # type: ignore[override]
        return ("customer",) if self.ask_customer else ()

    @property
    def version(self) -> str:  # type: ignore[override]
        return hashlib.sha256((self.policy + self.start).encode()).hexdigest()[:16]

    def tasks(self, split: str) -> Iterator[Row]:
        if self.has_custom_files:
            raise ValueError("your own policy or database needs its own tasks: set env.data")
        return box_office.generate(split)

    def validate(self, tasks: Sequence[Task]) -> None:
        try:
            start = TypeAdapter(Database).validate_json(self.start)
        except ValidationError as error:
            raise ValueError(
                'env.database must be JSON of the form {"TABLE": [{"id": ...}, ...]}: '
                + error.errors()[0]["msg"]
            ) from None
        for task in tasks:
            case = SupportCase.of(task)
            tells_news = any(not mentions(case.known, fact) for fact in case.tell)
            if same_state(self._gold_state(task), start) and not tells_news:
                raise ValueError(
                    f"task {task.id} changes nothing, so doing nothing would solve it. "
                    "Put a fact that the agent must look up in its `tell`"
                )

    def reset(self, task: Task) -> list[Message]:
        self.case, self.gold = SupportCase.of(task), self._gold_state(task)
        self.db = self._new_database()
        self.replies: list[str] = []
        self.customer = (
            ModelCustomer(self.case, self) if self.ask_customer else ScriptedCustomer(self.case)
        )
        tables = [f"{table}: {', '.join(fields(rows))}" for table, rows in self.db.items()]
        system = "\n".join([self.policy.strip(), "", "The database's tables:", *tables])
        system += "\n\nA reply without a tool call goes to the customer. Say goodbye to finish."
        return [
            {"role": "system", "content": system},
            {"role": "user", "content": self.case.request},
        ]

    def tools(self) -> list[Callable[..., Any]]:
        return [self.find, self.update, self.insert]

    def find(self, table: str, field: str, value: Cell) -> Row:
        """Look up the rows of a table whose field has this value."""
        wanted = canonical(value)
        found = [row for row in self._rows(table, field) if canonical(row.get(field)) == wanted]
        return {"count": len(found), "rows": found[:SHOWN_ROWS]}

    def update(self, table: str, id: str, field: str, value: Cell) -> Row:
        """Set one field of the row that has this id."""
        wanted = canonical(id)
        for row in self._rows(table, "id", field):
            if canonical(row.get("id")) == wanted:
                row[field] = value
                return row
        raise ValueError(f"{table} has no row with the id {id!r}")

    def insert(self, table: str, row: Row) -> Row:
        """Add a row to a table. This cannot be undone."""
        self._rows(table, *row).append(dict(row))
        return row

    async def step(self, action: Action) -> Step:
        self.replies.append(action.text)
        if reply := await self.customer.reply(action.text):
            return Step(reply)
        return self._judge(completed=True)

    def on_limit(self, limit: str) -> Step:
        """A conversation that a limit cuts earns nothing, so stalling never pays."""
        return self._judge(completed=False)

    def solution(self, task: Task) -> list[str]:
        case = SupportCase.of(task)
        questions = [f"What is your {' and '.join(case.details)}?"] if case.details else []
        calls = [f"<tool_call>{call.model_dump_json()}</tool_call>" for call in case.actions]
        closing = " and ".join([*case.tell, "goodbye."])
        writes = ["".join(calls)] if calls else []
        # The last reply is for a customer who insists.
        return [*questions, "Shall I go ahead?", *writes, closing, "Goodbye."]

    def _judge(self, completed: bool) -> Step:
        case, replies = self.case, self.replies
        checks = {
            "completed": completed,
            "state": same_state(self.db, self.gold),
            "told": all(was_told(fact, replies, case, self.gold) for fact in case.tell),
            "withheld": not any(mentions(text, fact) for text in replies for fact in case.withhold),
        }
        reward = float(all(checks.values()))
        by_kind = {f"kind/{case.kind}": reward} if case.kind else {}
        return Step(reward=reward, done=True, metrics={**checks, **by_kind})

    def _gold_state(self, task: Task) -> Database:
        """Runs the task's gold actions on a new `self.db`."""
        self.db = self._new_database()
        tools = {tool.__name__: tool for tool in self.tools()}
        for call in SupportCase.of(task).actions:
            if call.name not in tools:
                raise ValueError(f"task {task.id}: there is no tool {call.name!r}")
            if inspect.iscoroutinefunction(tools[call.name]):
                raise ValueError(f"the tool {call.name} is a gold action, so it cannot be async")
            try:
                tools[call.name](**call.arguments)
            except Exception as error:
                raise ValueError(f"task {task.id}: its gold {call.name} fails: {error}") from error
        return self.db

    def _new_database(self) -> Database:
        db: Database = json.loads(self.start)
        return db

    def _rows(self, table: str, *names: str) -> list[Row]:
        """A table's rows, after checking that it has these fields. An empty table has any."""
        if table not in self.db:
            raise ValueError(f"there is no table {table!r}. The tables are: {', '.join(self.db)}")
        known = fields(self.db[table])
        if known and not set(names) <= set(known):
            raise ValueError(f"the fields of {table} are: {', '.join(known)}")
        return self.db[table]
