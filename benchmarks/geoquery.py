"""GeoQuery for `curation.py`: questions on US geography, each answered by one SQL query.

The questions are Zelle and Mooney's (1996). Their SQL, its templates and the database are from
github.com/jkkummerfeld/text2sql-data (Finegan-Dollak and others, 2018).
"""

import json
import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from etude.envs.sql import SQL

QUESTIONS, DATABASE = "geography.json", "geography-db.added-in-2020.sqlite"
RIGHT = "A right query: "
EXAMPLES = [
    ("user", "which lakes are in michigan"),
    ("assistant", "SELECT lake_name FROM lake WHERE state_name = 'michigan';"),
    (
        "user",
        f"Skill is-whitney:\nhow tall is whitney\n{RIGHT}SELECT mountain_altitude FROM mountain "
        "WHERE mountain_name = 'whitney';\n\nwhat is the height of shasta",
    ),
    ("assistant", "SELECT mountain_altitude FROM mountain WHERE mountain_name = 'shasta';"),
]
"""Every prompt opens with these, with or without a library. No task is about lakes or mountains."""


class GeoQuery(SQL):
    """`sql`'s grading, with a short prompt. After its one reply, the agent is told a right query.

    Tasks of one template differ in their state, city or river. Templates alternate between the
    two splits, largest first, and no two tasks of a template have the same result.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(database=folder / DATABASE, tool=False)
        self.folder = folder

    def tasks(self, split):
        templates = json.loads((self.folder / QUESTIONS).read_text())
        groups = [self._rows(number, template) for number, template in enumerate(templates)]
        groups = sorted((rows for rows in groups if len(rows) >= 3), key=len, reverse=True)
        for rows in groups[split == "train" :: 2]:
            yield from rows[: len(rows) // 3 * 3]

    def reset(self, task):
        step, self.right = super().reset(task), task.answer
        tables = self._read("SELECT name FROM sqlite_master WHERE type = 'table'")
        schema = [
            f"{table}({', '.join(row[1] for row in self._read(f'PRAGMA table_info({table})'))})"
            for (table,) in tables
        ]
        system = "\n".join(["Answer with one SQLite query. The tables are:", *schema])
        opening = [
            {"role": role, "content": text} for role, text in [("system", system), *EXAMPLES]
        ]
        return replace(step, observation=opening + task.messages)

    def step(self, action):
        step = super().step(replace(action, text=action.text.partition(";")[0]))
        return replace(step, observation=f"{'Yes' if step.reward else 'No'}.\n{RIGHT}{self.right}")

    def solution(self, task):
        return task.answer

    def _rows(self, number, template):
        by_result = {}
        for i, sentence in enumerate(template["sentences"] if template["variables"] else ()):
            question, query = sentence["text"], plain(template["sql"][0])
            for name, value in sentence["variables"].items():
                question, query = question.replace(name, value), query.replace(name, value)
            try:
                result = frozenset(self._read(query))
            except sqlite3.Error:  # it needs its aliases
                continue
            row = {"id": f"{number}-{i}", "prompt": question, "answer": query, "template": number}
            if result:
                by_result.setdefault(result, row)
        return list(by_result.values())

    def _read(self, query):
        with closing(
            sqlite3.connect(f"{self.database.resolve().as_uri()}?mode=ro", uri=True)
        ) as db:
            return db.execute(query).fetchall()


def plain(query):
    """A query as a person writes it, without the aliases that the data set gives every table."""
    query = re.sub(r" AS \w+alias\d|\w+alias\d\.", "", query).lower().replace('"', "'")
    words = r"\b(select|distinct|from|where|and|in|not|order by|desc|limit|count|max|min|sum)\b"
    query = re.sub(words, lambda found: found[0].upper(), query)
    return query.replace("( ", "(").replace(" )", ")").replace(" ;", ";")


def hoard(messages):
    """A curator that knows what helps, and only inserts: each question, with its right query."""
    return call("insert_skill", **note(messages))


def rewrite(messages):
    """The same, but it first deletes the skills that it is shown."""
    return "".join(call("delete_skill", name=name) for name in shown(messages)) + hoard(messages)


def any_call(messages, rng):
    """The same note. Where a skill is shown, it is added or replaces that one, at random."""
    if not (names := shown(messages)):
        return hoard(messages)
    name, insert = rng.choice(names), hoard(messages)
    update = call("update_skill", name=name, content=note(messages)["content"])
    return rng.choice([insert, insert, update, call("delete_skill", name=name) + insert])


def note(messages):
    lines = messages[-1]["content"].rpartition("Attempt:\nuser: ")[2].splitlines()
    right = [line for line in lines if line.startswith(RIGHT)][-1]
    name = "-".join(re.findall(r"[a-z0-9]+", lines[0])[-2:])
    return {"name": name, "content": f"{lines[0]}\n{right}"}


def shown(messages):
    return re.findall(r"^Skill (\S+):$", messages[-1]["content"], re.M)


def call(tool, **arguments):
    return f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"
