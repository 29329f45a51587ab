"""Recorded conversations as attempts: a run's episodes, or plain OpenAI chat logs."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etude.core.episode import thread_name
from etude.core.errors import InputError
from etude.data.cells import Row, find, nested
from etude.data.messages import as_messages, parsed
from etude.data.sources import open_splits
from etude.rollout.recorder import as_reward
from etude.runs.folder import RunFolder
from etude.skills.config import EXECUTOR
from etude.skills.curator import Attempt

log = logging.getLogger(__name__)

CHATS = ("messages", "conversation", "conversations", "request.messages", "body.messages")
ANSWERS = ("choices", "response.choices", "response.body.choices")
REWARDS = ("reward", "score", "success")


def attempts_in(path: Path) -> list[Attempt]:
    """Read a log file, a folder of them, or a run. Rows with no conversation are counted."""
    attempts: list[Attempt] = []
    errors = []
    source = path / "episodes" if RunFolder(path).exists() else path
    for where, row in open_splits(source, {*CHATS, *REWARDS})[0]:
        row = {"messages": row} if isinstance(row, list) else row
        try:
            if not isinstance(row, Mapping):
                raise ValueError("it is not an object with `messages`")
            attempts += map(attempt_of, _chats_of(row) if "branches" in row else [row])
        except (ValueError, LookupError, TypeError) as error:
            errors.append(f"{where} is not a conversation: {error}")
    if not attempts:
        raise InputError(f"{errors[0]}." if errors else f"{path} holds no conversation.")
    if errors:
        log.warning("%d rows are left out. %s.", len(errors), errors[0])
    return attempts


def _chats_of(episode: Row) -> Iterator[Row]:
    """A stored episode's chats: the first role's, or in a stream each of the executor's."""
    if episode.get("error"):
        raise ValueError(f"its episode failed ({episode['error']})")
    conversations = episode.get("conversations") or {}
    role = EXECUTOR if EXECUTOR in conversations else next(iter(episode.get("rewards") or ()), None)
    role_turns = [turn for turn in episode["turns"] if role in (None, turn["role"])]
    for thread in dict.fromkeys(turn["thread"] for turn in role_turns if role == EXECUTOR) or [0]:
        turns = [turn for turn in role_turns if turn["thread"] == thread]
        messages = conversations[thread_name(role, thread)] if role else episode["messages"]
        earned = sum(turn["reward"] for turn in turns) if role == EXECUTOR else episode["reward"]
        yield {"messages": messages[max(turns[0]["message"] - 1, 0) :], "reward": earned}


def attempt_of(row: Row) -> Attempt:
    """Read one row of a chat log. Raises ValueError."""
    logged = parsed(find(row, CHATS))
    if not isinstance(logged, list | tuple):
        raise ValueError("it has no list of `messages`")
    try:
        replies = [choice["message"] for choice in (nested(find(row, ANSWERS)) or ())[:1]]
        messages = as_messages([_textual(message) for message in (*logged, *replies)])
        reward = find(row, REWARDS)
        if isinstance(reward, str):
            reward = float({"true": "1", "false": "0"}.get(reward.strip().lower(), reward))
        reward = as_reward(reward)
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(str(error)) from error
    messages = [m for m in messages if m["role"] not in ("system", "developer")]
    task = "\n".join(m["content"] for m in messages if m["role"] == "user")
    if not task or not any(m["role"] == "assistant" for m in messages):
        raise ValueError("it needs a user's message and an assistant's")
    return Attempt(task, messages, reward)


def _textual(message: Any) -> Any:
    """Flatten a message to text. A log may hold a call whose arguments are not JSON."""
    message = message.model_dump() if hasattr(message, "model_dump") else message
    if not isinstance(message, Mapping):
        return message
    rest = {key: value for key, value in message.items() if key not in ("images", "tool_calls")}
    content = message.get("content") or message.get("value") or message.get("refusal") or ""
    if isinstance(content, list):
        parts = (
            p.get("text", f"[{p.get('type')}]") if isinstance(p, Mapping) else p for p in content
        )
        content = "".join(map(str, parts))
    calls = (call.get("function") or call for call in message.get("tool_calls") or ())
    written = (f"{call.get('name')}({call.get('arguments', '')})" for call in calls)
    return rest | {"content": " ".join(filter(None, [str(content), *written]))}
