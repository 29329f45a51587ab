"""The environment API: `Env`, and the `Action` and `Step` that pass between it and Etude."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeAlias, TypeVar

from etude.core.conversation import Conversation
from etude.core.episode import Episode
from etude.core.images import Image
from etude.core.policy import Tool
from etude.core.task import Message, Task

if TYPE_CHECKING:  # so that a user's type checker knows what `Env.sandbox` takes and returns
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
    """This role's whole conversation, even after a cut, ending with this reply."""
    truncated: bool = False
    """The reply was cut off at the token limit."""
    raw: str = ""
    """All that was written, thinking included."""
    together: Mapping[str, "Action"] = field(default_factory=dict)
    """When several roles acted at once: each one's action, this one first."""


@dataclass(frozen=True)
class Step:
    """An environment's response to an action."""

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
    choice: Sequence[str] | None = None
    """Hold the next reply of each role that acts next to one of these, such as the legal moves."""


class EnvHost(Protocol):
    """The services that Etude gives an environment during an episode."""

    ask: Callable[..., Awaitable[str]]
    sandbox: Callable[..., Awaitable["Sandbox"]]
    shared: Callable[..., Awaitable[Any]]
    pause: Callable[[bool], None]
    sandbox_settings: Mapping[str, Any]


class EpisodeHooks(Protocol):
    """Lets a wrapper around any environment take part in one episode."""

    def edit_prompt(self, messages: list[Message]) -> None:
        """Change the first role's conversation in place, before its policy sees it."""

    async def finish(
        self, episode: Episode, replay: Callable[[], Awaitable[Episode]] | None
    ) -> None:
        """Amend the finished episode. In an evaluation, `replay` plays it again with no hooks."""


@dataclass(frozen=True)
class GroupScoring:
    """What Etude's own judges and reward models need to know, in `score_group`."""

    seed: int = 0
    evaluates: bool = False
    lockstep: bool = False
    """Whether the run is deterministic, so that no batch may depend on timing."""


class Env:
    """One instance plays one episode. Any method that runs in an episode may be async.

    The typed parameters of `__init__` are the recipe's `[env]` keys.
    """

    roles: Sequence[str] = ("agent",)
    """The roles that take turns. The first begins, and its reward is the episode's.

    This and `needs_sandbox`, `asks` and `version` may be properties.
    """
    requires: ClassVar[Sequence[str]] = ()
    """Columns, `prompt` and `answer` among them, that every task must have."""
    column_names: ClassVar[Mapping[str, Sequence[str]]] = {}
    """More names for the `prompt`, `answer` or `id` column, tried before the usual ones."""
    reads: ClassVar[Sequence[str]] = ()
    """Columns that the environment handles, besides those that its code names. "*" is all."""
    needs_sandbox: bool = False
    """Whether to refuse to start on a machine with no sandbox isolation."""
    asks: Sequence[str] = ()
    """The roles that the environment calls `ask` on. The recipe must give each a policy."""
    version: str | None = None
    """A version that a run records beside the hash of the environment's source."""

    _shows_task_tools: ClassVar[bool] = False
    """Whether to offer the row's tools in the only turn. A call is then scored, and never run."""
    _scores_by_models: ClassVar[bool] = False
    """Whether `score_group` only adds what reward models and judges give. It then runs in the
    trainer, whose one copy of a model serves all workers, and leaves a cut episode unjudged."""
    _scoring = GroupScoring()
    _host: EnvHost | None = None
    _hooks: EpisodeHooks | None = None

    def reset(self, task: Task) -> MaybeAsync[Observation | Step]:
        """Begin an episode, and return what the first role sees."""
        return task.messages

    def step(self, action: Action) -> MaybeAsync[Step]:
        """Answer a reply that holds no tool call."""
        raise NotImplementedError(f"{type(self).__name__} has no step method")

    def on_limit(self, limit: str) -> MaybeAsync[Step | float | None]:
        """Score an episode that a limit has truncated: "turns", "context" or "time".

        The result is added to the rewards so far. With None, the episode gets the worst final
        reward of its group.
        """
        return None

    def on_context_full(self, conversation: Conversation) -> MaybeAsync[Sequence[Message] | None]:
        """Return shorter messages for a role whose conversation leaves no room for a whole reply.

        `conversation` has `drop_turns`, `drop_results` and `summarize` to make them. This is
        called again while they are shorter and still too long. With None, nothing is cut.
        """
        return None

    def play(self, task: Task, episode: Any) -> Any:
        """Run the whole episode, in place of `reset` and `step`, and return its reward.

        `episode` is an `etude.LiveEpisode`, and an override may annotate it as one.
        """
        raise NotImplementedError

    def tools(self) -> MaybeAsync[Tools | Mapping[str, Tools]]:
        """Return typed functions for Etude to offer as tools and run, for all roles or by role."""
        return ()

    def close(self) -> MaybeAsync[None]:
        """Release what the episode held. Called however it ended."""
        return None

    def score_group(
        self, episodes: Sequence[Episode], task: Task
    ) -> MaybeAsync[Sequence[float | Mapping[str, float | None] | None]]:
        """Return new rewards for a group's finished episodes, each the first role's or by role.

        Etude calls this on a fresh instance.
        """
        return [episode.reward for episode in episodes]

    def tasks(self, split: str) -> Iterable[Mapping[str, Any]]:
        """Return rows for the split "train" or "eval". Used when the recipe names no data."""
        return ()

    def validate(self, tasks: Sequence[Task]) -> None:
        """Raise to refuse a run before its model loads. Called once, on a fresh instance."""

    def solution(self, task: Task) -> str | Sequence[str] | None:
        """Return a reply that solves the task, or one for each turn, to check the rewards with."""
        return None

    async def sandbox(self, workspace: "Snapshot | None" = None, **options: Any) -> "Sandbox":
        """Open a sandbox that closes with the episode. `options` are those of `Sandboxes.open`."""
        return await self._require_host("sandbox").sandbox(workspace, **options)

    async def shared(
        self,
        key: Hashable,
        opener: Callable[[], AbstractAsyncContextManager[T]],
        usable: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """Return a resource that a run's episodes share, opened once a key and while `usable`."""
        value: T = await self._require_host("shared").shared(key, opener, usable)
        return value

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Pause `rollout.timeout`, while waiting for work that has its own deadline."""
        host = self._host
        if host:
            host.pause(True)
        try:
            yield
        finally:
            if host:
                host.pause(False)

    async def ask(
        self,
        role: str,
        messages: Observation,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
    ) -> str:
        """Return a reply from another role's policy, such as a judge. It is never trained on."""
        host = self._require_host("ask")
        return await host.ask(role, messages, max_tokens=max_tokens, temperature=temperature)

    @property
    def _plays(self) -> bool:
        return type(self).play is not Env.play

    async def _check_task(self, task: Task) -> None:
        """Fetch what a task needs, and raise if it is broken. A run does so a step ahead."""

    def _require_host(self, method: str) -> EnvHost:
        if self._host is None:
            raise RuntimeError(f"{method} works only while Etude is playing an episode")
        return self._host
