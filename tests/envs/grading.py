"""Grading rows as `etude env grade` does."""

import json

from etude.training.recipe import load_recipe
from etude.training.replay import grade_file


def graded(folder, name, rows, recipe=None, **settings):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    env = {"name": name, "data": folder / "rows.jsonl", **settings}
    return grade_file(load_recipe(None, {"env": env, **(recipe or {})}))


def rewards(*arguments, **settings):
    return [episode.reward for episode in graded(*arguments, **settings)]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
