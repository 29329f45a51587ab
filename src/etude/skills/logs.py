"""Recorded conversations as attempts: a run's episodes, or plain OpenAI chat logs."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.data.cells import nested
from etude.data.messages import as_messages, parsed
from etude.data.names import Row, find
from etude.data.sources import open_splits
from etude.rollout.ledger import as_reward
from etude.runs.folder import RunFolder
from etude.skills.curator import Attempt

CHATS = ("messages", "conversation", "conversations", "request.messages", "body.messages")
ANSWERS = ("choices", "response.choices", "response.body.choices")
REWARDS = ("reward", "score", "success")


def attempts_in(path: Path) -> Iterator[Attempt]:
    """Of a file, a folder of them, or a run. Its episodes that failed are left out."""
    run = RunFolder(path).exists()
    for where, row in open_splits(path / "episodes" if run else path, {*CHATS, *REWARDS})[0]:
        row = {"messages": row} if isinstance(row, list) else row
        try:
            if not isinstance(row, Mapping):
                raise ValueError("it is not an object with `messages`")
            if not ("turns" in row and (row.get("error") or not row["turns"])):
                yield attempt_of(row)
        except ValueError as error:
            raise InputError(f"{where} is not a conversation: {error}.") from error


def attempt_of(row: Row) -> Attempt:
    """Raises ValueError."""
    if not isinstance(given := parsed(find(row, CHATS)), list | tuple):
        raise ValueError("it has no list of `messages`")
    try:
        replies = [choice["message"] for choice in (nested(find(row, ANSWERS)) or ())[:1]]
        messages = as_messages([_textual(message) for message in (*given, *replies)])
        start = max(row["turns"][0]["message"] - 1, 0) if "branches" in row else 0
        reward = find(row, REWARDS)
        if isinstance(reward, str):
            reward = float({"true": "1", "false": "0"}.get(reward.strip().lower(), reward))
        reward = as_reward(reward)
    except (TypeError, LookupError, AttributeError) as error:
        raise ValueError(str(error)) from error
    messages = [m for m in messages[start:] if m["role"] not in ("system", "developer")]
    task = next((m["content"] for m in messages if m["role"] == "user"), None)
    if task is None or not any(m["role"] == "assistant" for m in messages):
        raise ValueError("it needs a user's message and an assistant's")
    return Attempt(task, messages, reward)


def _textual(message: Any) -> Any:
    """A curator reads text, and a log may hold a call whose arguments are not JSON."""
    message = message.model_dump() if hasattr(message, "model_dump") else message
    if not isinstance(message, Mapping):
        return message
    own = {key: value for key, value in message.items() if key not in ("images", "tool_calls")}
    content = message.get("content") or message.get("value") or message.get("refusal") or ""
    if isinstance(content, list):
        parts = (
            p.get("text", f"[{p.get('type')}]") if isinstance(p, Mapping) else p for p in content
        )
        content = "".join(map(str, parts))
    calls = (call.get("function") or call for call in message.get("tool_calls") or ())
    written = (f"{call.get('name')}({call.get('arguments', '')})" for call in calls)
    return own | {"content": " ".join(filter(None, [str(content), *written]))}
