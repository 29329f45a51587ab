"""What a user writes: an environment, and the values that pass between it and Etude."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, TypeVar

from etude.core.episode import Episode
from etude.core.images import Image
from etude.core.policy import Tool
from etude.core.task import Message, Task

if TYPE_CHECKING:
    from etude.rollout.live import LiveEpisode
    from etude.sandbox.box import Sandbox
    from etude.sandbox.snapshot import Snapshot

T = TypeVar("T")
MaybeAsync: TypeAlias = T | Awaitable[T]
Observation = str | Image | Sequence[str | Image] | Message | Sequence[Message]
Tools = Sequence[Callable[..., Any] | Tool]


@dataclass(frozen=True)
class Action:
    """One reply of a policy."""

    text: str
    """The reply, without its thinking."""
    role: str = "agent"
    messages: list[Message] = field(default_factory=list)
    """The conversation as this role has seen it, ending with this reply."""
    truncated: bool = False
    """The reply was cut off at the token limit."""
    raw: str = ""
    """All that was written, thinking included."""
    together: Mapping[str, "Action"] = field(default_factory=dict)
    """When several roles acted at once: each one's action, this one first."""


@dataclass(frozen=True)
class Step:
    """What the environment makes of an action."""

    observation: Observation | None = None
    """Shown to each role that acts next."""
    reward: float | None = 0.0
    """For each role that acted. Rewards add up over turns; None leaves the episode unscored."""
    done: bool = False
    truncated: bool = False
    """Ends the episode too, and marks it as cut short."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Averaged over a step's episodes and logged as `env/NAME`. An episode's last value counts."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """Stored with the turn."""
    observations: Mapping[str, Observation] = field(default_factory=dict)
    """With several roles: what each is shown."""
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    """With several roles: what each earns."""
    next_role: str | Sequence[str] | None = None
    """With several roles: who acts next, or those who act at once. By default, the same."""


class EnvHost(Protocol):
    """What Etude does for an environment during an episode."""

    ask: Callable[..., Awaitable[str]]
    sandbox: Callable[..., Awaitable["Sandbox"]]
    shared: Callable[..., Awaitable[Any]]
    pause: Callable[[bool], None]


class Env:
    """One instance plays one episode. Any method that runs in an episode may be async.

    The typed parameters of `__init__` are the recipe's `[env]` keys.
    """

    roles: Sequence[str] = ("agent",)
    """Those that take turns. The first begins, and has the episode's reward. May be a property."""
    requires: ClassVar[Sequence[str]] = ()
    """Columns, `prompt` and `answer` among them, that every task must have."""
    column_names: ClassVar[Mapping[str, Sequence[str]]] = {}
    """More names for the `prompt`, `answer` or `id` column, tried before the usual ones."""
    reads: ClassVar[Sequence[str]] = ()
    """Columns that it shows or hides itself, besides those that its code names. "*" is all."""
    needs_sandbox: bool = False
    """Refuse to start where there is no isolation. It may be a property."""
    asks: Sequence[str] = ()
    """Roles that it asks, which the recipe must then cast. It may be a property."""
    version: str | None = None
    """Recorded in a run beside the hash of its source. It may be a property."""

    _shows_task_tools: ClassVar[bool] = False
    """It has one turn, in which the row's tools are offered. A call is scored, and never run."""
    _host: EnvHost | None = None
    _brief: Callable[[list[Message]], bool] | None = None
    """Adds skills to the first role's conversation, and says whether it found any."""

    def reset(self, task: Task) -> MaybeAsync[Observation | Step]:
        """Begin an episode, and return what the first role sees."""
        return task.messages

    def step(self, action: Action) -> MaybeAsync[Step]:
        """Answer a reply that holds no tool call."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def on_limit(self, limit: str) -> MaybeAsync[Step | float | None]:
        """Judge an episode that a limit has cut: "turns", "context" or "time".

        What it returns is added to the rewards so far. With None, it gets the worst ending of any.
        """
        return None

    def play(self, task: Task, episode: "LiveEpisode") -> Any:
        """Conduct the whole episode, in place of `reset` and `step`, and return its reward."""
        raise NotImplementedError

    def tools(self) -> MaybeAsync[Tools | Mapping[str, Tools]]:
        """Typed functions that Etude offers, runs and answers, for all roles or by role."""
        return ()

    def close(self) -> MaybeAsync[None]:
        """Release what the episode held. Called however it ended."""
        return None

    def score_group(
        self, episodes: Sequence[Episode], task: Task
    ) -> MaybeAsync[Sequence[float | Mapping[str, float | None] | None]]:
        """Replace finished episodes' rewards, the first role's or by role. On its own instance."""
        return [episode.reward for episode in episodes]

    def tasks(self, split: str) -> Iterable[Mapping[str, Any]]:
        """Rows for the split "train" or "eval", used when the recipe names no data."""
        return ()

    def validate(self, tasks: Sequence[Task]) -> None:
        """Raise to refuse a run before its model loads. Called once, on an instance of its own."""

    def solution(self, task: Task) -> str | Sequence[str] | None:
        """A reply that solves the task, or one for each turn. Some are played before a run."""
        return None

    async def sandbox(self, workspace: "Snapshot | None" = None, **options: Any) -> "Sandbox":
        """A new sandbox, closed with the episode. `options` are those of `Sandboxes.open`."""
        return await self._hosted("sandbox").sandbox(workspace, **options)

    async def shared(
        self,
        key: Hashable,
        opener: Callable[[], AbstractAsyncContextManager[T]],
        usable: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """What a run's episodes share: opened once for each key, and again if not `usable`."""
        value: T = await self._hosted("shared").shared(key, opener, usable)
        return value

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Stops the clock of `rollout.timeout`, for a queue whose work has its own deadline."""
        pause = self._host.pause if self._host else lambda _: None
        pause(True)
        try:
            yield
        finally:
            pause(False)

    async def ask(
        self,
        role: str,
        messages: Observation,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> str:
        """The reply of another role's policy, such as a judge. It is never trained on."""
        host = self._hosted("ask")
        return await host.ask(role, messages, max_tokens=max_tokens, temperature=temperature)

    def _hosted(self, method: str) -> EnvHost:
        if self._host is None:
            raise RuntimeError(f"{method} works only while Etude is playing an episode")
        return self._host
