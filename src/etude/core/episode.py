"""The record of one rollout of a task, and the codec that stores and sends it.

The tokens are what is trained on. The messages are a view of them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from etude.core.engines import Routes, TokenMask
from etude.core.errors import Outage, WorkerDied, locate
from etude.core.images import Image
from etude.core.task import Message, images_in

T = TypeVar("T")

STORED_TURN = (
    *("role", "policy", "text", "finish", "branch", "start", "end", "logprobs", "versions"),
    *("reward", "tool_calls", "tool_errors", "info", "message", "thread", "advantage", "trained"),
)
"""The keys of a turn's record. They are part of the run folder's format."""
OPTIONAL = ("tools", "part", "outage", "unjudged")
"""The fields of an episode that its record has only where they are set."""
CUT = "context_cut"
"""In the `info` of a turn whose prompt was cut: each of its messages, or that message's index."""
SUMMARY = "context_summary"
"""In the `info` of a turn that summarises a full context."""
FORCED = "thinking_forced"
"""In the `info` of a turn whose thought ran out of budget: where in the reply the tokens that
closed it begin and end."""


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
    """The index of the reply's message in its conversation."""
    thread: int = 0
    """Which of the role's conversations holds the reply. An agent may hold several."""
    advantage: float | None = None
    """The mean advantage of the turn's tokens, once it has been computed."""
    trained: bool = False
    """Whether its tokens were in a backward pass."""
    candidates: list[Sequence[int]] = field(default_factory=list, repr=False)
    """Under top-k or top-p: for each token, those that it was drawn from."""
    routes: Routes | None = field(default=None, repr=False, compare=False)
    """For router replay: those of the last tokens before `end - 1`, as far back as they are new."""
    masks: list[TokenMask] = field(default_factory=list, repr=False)
    """Under an output format: for each token, those that were allowed."""

    @property
    def targets(self) -> Sequence[int]:
        """The places in its branch of the tokens that the policy chose. Only those are trained."""
        return self.chosen(range(self.start, self.end))

    def chosen(self, values: Sequence[T]) -> Sequence[T]:
        """Of a value for each of the turn's tokens, those of its `targets`."""
        if FORCED not in self.info:
            return values
        start, end = self.info[FORCED]
        return [*values[:start], *values[end:]]

    def record(self) -> dict[str, Any]:
        """The turn as a run folder stores it."""
        return {key: getattr(self, key) for key in STORED_TURN}


def thread_name(role: str, thread: int) -> str:
    """A conversation's key in `Episode.conversations`."""
    return f"{role}#{thread}" if thread else role


@dataclass
class Episode:
    """One rollout of one task: its conversations, turns, tokens and rewards."""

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
    """Whether the error is the infrastructure's, such as a sandbox's or a hosted model's."""
    unjudged: bool = False
    """Whether a limit truncated the episode and the environment gave no reward for that."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """The schemas of the tools that were offered."""
    part: str | None = None
    """In a mix of environments, the name of the one that played the episode."""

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
        """The text of the first role's last turn, summaries apart."""
        turns = (t for t in reversed(self.turns) if t.role == self.role and SUMMARY not in t.info)
        return next((turn.text for turn in turns), "")

    @property
    def images(self) -> list[Image]:
        return images_in(m for messages in self.conversations.values() for m in messages)

    def add_turn(self, turn: Turn, context: Sequence[int], reply: Sequence[int]) -> None:
        """Add a turn to its role's last branch if its context extends that, or to a new one."""
        last = self.last_turn(turn.role)
        if last and last.end and _extend_to(self.branches[last.branch], context):
            turn.branch = last.branch
        else:
            turn.branch = len(self.branches)
            self.branches.append(list(context))
        self.branches[turn.branch] += reply
        turn.start = len(context)
        turn.end = len(context) + len(reply)
        self.turns.append(turn)

    def last_turn(self, role: str) -> Turn | None:
        for turn in reversed(self.turns):
            if turn.role == role:
                return turn
        return None

    def unscore(self, error: str | None = None) -> None:
        """Set every role's reward to None. An earlier error is kept."""
        self.rewards = dict.fromkeys(self.rewards)
        self.error = self.error or error

    def fail(self, error: BaseException) -> None:
        """Leave the episode unscored because of an exception."""
        if self.error is None:
            self.outage = isinstance(error, Outage | WorkerDied)
        self.unscore(locate(error))

    def record(self, inline: bool = False) -> dict[str, Any]:
        """Encode the episode, as a line of a run folder or `inline` for another process.

        A line's images are written as their `repr`, the path of their copy in the folder, and a
        lone role is left for the reader to name. An inline record stands alone.
        """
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
        if inline:
            del record["messages"]
            conversations = _map_images(self.conversations, Image.url)
            record |= {"rewards": self.rewards, "conversations": conversations}
        elif len(self.conversations) > 1:
            record |= {"rewards": self.rewards, "conversations": self.conversations}
        return record | {key: getattr(self, key) for key in OPTIONAL if getattr(self, key)}

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], role: str = "", folder: Path | None = None
    ) -> "Episode":
        """Decode a line of the run folder `folder`, whose first role is `role`.

        With no folder the record is inline and may be from a peer, so it can name no file: an
        image that is not a data URL, or content that is not text, raises ValueError.
        """
        if folder is None:
            conversations = _map_images(record["conversations"], Image.from_url)
            for messages in conversations.values():
                if not all(isinstance(message.get("content"), str) for message in messages):
                    raise ValueError("a message's content must be text")
        else:
            stored = record.get("conversations") or {role: record["messages"]}
            conversations = _map_images(stored, lambda name: Image(folder / name))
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


def _extend_to(branch: list[int], context: Sequence[int]) -> bool:
    """Extend `branch` to equal `context` if it is a prefix of that. Only new tokens are copied."""
    length = len(branch)
    branch += context[length:]
    if branch == (context if isinstance(context, list) else list(context)):
        return True
    del branch[length:]
    return False


def _map_images(
    conversations: Mapping[str, list[Message]], convert: Callable[[Any], Any]
) -> dict[str, list[Message]]:
    def converted(message: Message) -> Message:
        if "images" not in message:
            return message
        return message | {"images": list(map(convert, message["images"]))}

    return {name: list(map(converted, messages)) for name, messages in conversations.items()}
