"""Curators that are scripts: two baselines, and two warm starts that teach only how to call."""

import json
import random
import re

from etude.core.seeds import derive_seed
from etude.core.task import Message
from etude.skills.curator import ATTEMPT, RESULT

MOST_LINES = 2


def keep_nothing(messages: list[Message]) -> str:
    return "No edit."


def store_successes(messages: list[Message]) -> str:
    """Each solved attempt becomes a skill, word for word."""
    _, attempt, result = _read(messages)
    if not result.startswith("solved"):
        return keep_nothing(messages)
    return _insert(f"success-{derive_seed(attempt):x}", attempt)


def note_a_line(messages: list[Message], rng: random.Random) -> str:
    """A line of the attempt, chosen at random, becomes a skill."""
    shown, attempt, _ = _read(messages)
    return _insert(_next_note(shown), rng.choice(_lines(attempt)))


def edit_at_random(messages: list[Message], rng: random.Random) -> str:
    """Some lines of the attempt, chosen at random, join the skills, replace one, or are dropped.

    RL can only strengthen a call that the curator sometimes makes, so this shows it all three.
    """
    shown, attempt, _ = _read(messages)
    lines = _lines(attempt)
    kept = sorted(rng.sample(range(len(lines)), rng.randint(1, min(len(lines), MOST_LINES))))
    note = "\n".join(lines[i] for i in kept)
    # A name from the task, since a number may be taken by a skill that was not shown.
    title = "-".join(re.findall(r"[a-z0-9]{1,20}", lines[0].lower())[-2:])
    insert = _insert(title or _next_note(shown), note)
    if not (names := re.findall(r"^Skill (\S+):$", shown, re.M)):
        return insert
    name = rng.choice(names)
    update, delete = (
        _call("update_skill", name=name, content=note),
        _call("delete_skill", name=name),
    )
    return rng.choice([insert, update, delete + insert, keep_nothing(messages)])


def _lines(attempt: str) -> list[str]:
    lines = [re.sub(r"^(user|assistant|tool): ", "", line) for line in attempt.split("\n")]
    return [line for line in lines if line.strip()]


def _next_note(shown: str) -> str:
    numbers = re.findall(r"^Skill note-(\d{1,9}):$", shown, re.M)
    return f"note-{1 + max(map(int, numbers), default=0)}"


def _read(messages: list[Message]) -> tuple[str, str, str]:
    before, _, result = messages[-1]["content"].rpartition(RESULT)
    shown, _, attempt = before.rpartition(ATTEMPT + "user: ")
    return shown, "user: " + attempt, result


def _insert(name: str, content: str) -> str:
    return _call("insert_skill", name=name, content=content)


def _call(tool: str, **arguments: str) -> str:
    call = {"name": tool, "arguments": arguments}
    written = json.dumps(call).replace("<", "\\u003c")  # an attempt may hold calls of its own
    return f"<tool_call>{written}</tool_call>"
