"""The record of one play of a task. Tokens are the truth; the messages are a view of them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from etude.core.errors import Outage, WorkerDied, locate
from etude.core.images import Image, images_in
from etude.core.task import Message

STORED_TURN = (
    *("role", "policy", "text", "finish", "branch", "start", "end", "logprobs", "versions"),
    *("reward", "tool_calls", "tool_errors", "info", "message", "thread", "advantage", "trained"),
)
"""The keys of a turn's record. They are part of the run folder's format."""
OPTIONAL = ("tools", "part", "outage", "unjudged")
"""The fields of an episode that its record has only where they are set."""


@dataclass
class Turn:
    """One reply. Its tokens are `branches[branch][start:end]`, sampled after all before them."""

    role: str
    policy: str
    text: str
    finish: str
    """Why the reply ended: "stop" or "length"."""
    _: KW_ONLY
    branch: int = 0
    start: int = 0
    end: int = 0
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """The version of the weights that sampled each token."""
    reward: float = 0.0
    tool_calls: int = 0
    tool_errors: int = 0
    info: dict[str, Any] = field(default_factory=dict)
    message: int = 0
    """Its place in its conversation."""
    thread: int = 0
    """Which of its role's conversations that is. An agent may hold several."""
    advantage: float | None = None
    """The mean over its tokens, once a learner has been given it."""
    trained: bool = False
    """Whether its tokens were in a backward pass."""

    def record(self) -> dict[str, Any]:
        """The turn as a run folder stores it."""
        return {key: getattr(self, key) for key in STORED_TURN}


def thread_name(role: str, thread: int) -> str:
    """A conversation's key in `Episode.conversations`."""
    return f"{role}#{thread}" if thread else role


@dataclass
class Episode:
    task_id: int | str
    rewards: dict[str, float | None]
    """Each role's total, the first role first. None is unscored."""
    _: KW_ONLY
    conversations: dict[str, list[Message]] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    branches: list[list[int]] = field(default_factory=list)
    """Token sequences. A turn whose context does not extend its role's last one begins another."""
    metrics: dict[str, float] = field(default_factory=dict)
    truncated: bool = False
    skipped: bool = False
    """The prompt left no room for a reply, so nothing was played."""
    error: str | None = None
    outage: bool = False
    """The error is the machinery's, such as a sandbox's or a hosted model's."""
    unjudged: bool = False
    """A limit cut it, and its environment gave no verdict on that."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas of the tools that were offered."""
    part: str | None = None
    """In a mix of environments, the one that it is from."""

    @property
    def role(self) -> str:
        return next(iter(self.rewards))

    @property
    def reward(self) -> float | None:
        return self.rewards[self.role]

    @property
    def messages(self) -> list[Message]:
        return self.conversations.get(self.role, [])

    @property
    def reply(self) -> str:
        """The text of the first role's last turn."""
        return next((turn.text for turn in reversed(self.turns) if turn.role == self.role), "")

    @property
    def images(self) -> list[Image]:
        return images_in(m for messages in self.conversations.values() for m in messages)

    def add_turn(self, turn: Turn, context: Sequence[int], reply: Sequence[int]) -> None:
        """It extends its role's last branch if its context does, and otherwise begins one."""
        tokens = [*context, *reply]
        last = next((t for t in reversed(self.turns) if t.role == turn.role), None)
        if last and last.end <= len(context) and tokens[: last.end] == self.branches[last.branch]:
            turn.branch, self.branches[last.branch] = last.branch, tokens
        else:
            turn.branch = len(self.branches)
            self.branches.append(tokens)
        turn.start, turn.end = len(context), len(tokens)
        self.turns.append(turn)

    def unscore(self, error: str | None = None) -> None:
        self.rewards = dict.fromkeys(self.rewards)
        self.error = self.error or error

    def fail(self, error: BaseException) -> None:
        if self.error is None:
            self.outage = isinstance(error, Outage | WorkerDied)
        self.unscore(locate(error))

    def record(self) -> dict[str, Any]:
        """The episode as a line of a run folder."""
        record: dict[str, Any] = {
            "task_id": self.task_id,
            "reward": self.reward,
            "messages": self.messages,
            "truncated": self.truncated,
            "skipped": self.skipped,
            "error": self.error,
            "metrics": self.metrics,
            "turns": [turn.record() for turn in self.turns],
            "branches": self.branches,
        }
        if len(self.conversations) > 1:
            record |= {"rewards": self.rewards, "conversations": self.conversations}
        return record | {key: value for key in OPTIONAL if (value := getattr(self, key))}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], role: str, folder: Path) -> "Episode":
        """The inverse of `record`, for a line of the run folder `folder`."""
        conversations = record.get("conversations") or {role: record["messages"]}
        for message in (m for messages in conversations.values() for m in messages):
            if "images" in message:
                message["images"] = [Image(folder / name) for name in message["images"]]
        plain = ("branches", "metrics", "truncated", "skipped", "error", *OPTIONAL)
        return cls(
            record["task_id"],
            record.get("rewards") or {role: record["reward"]},
            conversations=conversations,
            turns=[Turn(**turn) for turn in record["turns"]],
            **{key: record[key] for key in plain if key in record},
        )


Group = list[Episode]
"""The episodes of one task in one step."""
