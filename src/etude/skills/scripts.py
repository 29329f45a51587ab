"""Curators that are scripts: two baselines, and a warm start that teaches only how to call."""

import json
import random
import re

from etude.core.seeds import derive_seed
from etude.core.task import Message
from etude.skills.curator import ATTEMPT, RESULT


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
    lines = [re.sub(r"^(user|assistant|tool): ", "", line) for line in attempt.split("\n")]
    number = 1 + max(map(int, re.findall(r"^Skill note-(\d{1,9}):$", shown, re.M)), default=0)
    return _insert(f"note-{number}", rng.choice([line for line in lines if line.strip()]))


def _read(messages: list[Message]) -> tuple[str, str, str]:
    before, _, result = messages[-1]["content"].rpartition(RESULT)
    shown, _, attempt = before.rpartition(ATTEMPT + "user: ")
    return shown, "user: " + attempt, result


def _insert(name: str, content: str) -> str:
    call = {"name": "insert_skill", "arguments": {"name": name, "content": content}}
    written = json.dumps(call).replace("<", "\\u003c")  # an attempt may hold calls of its own
    return f"<tool_call>{written}</tool_call>"
