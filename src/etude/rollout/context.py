"""What the episodes of one environment share, and opening an environment for an episode."""

import asyncio
import inspect
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from etude.core.engines import SamplingParams
from etude.core.env import Env, Observation
from etude.core.episode import Episode, Group
from etude.core.errors import SandboxError
from etude.core.policy import ChatPolicy
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.data.messages import as_messages
from etude.rollout.config import RolloutConfig
from etude.rollout.resources import SharedResources
from etude.rollout.timeouts import TimedCaller
from etude.sandbox.box import Sandbox
from etude.sandbox.pool import Sandboxes
from etude.sandbox.snapshot import Snapshot

AskHook = Callable[[str, list[Message], Mapping[str, Any]], Awaitable[str] | None]
Executor = Callable[["RolloutContext", Task, int, Group | None], Awaitable[list[Episode]]]
"""Plays a task's episode from a seed, here or on a worker. Given a group, it scores that."""
UNSHAPED: dict[str, Any] = {"stop": (), "format": None, "thinking_budget": None}
"""The recipe's values for these are meant for an environment's own roles, and not for a judge."""


@dataclass(frozen=True)
class RolloutContext:
    """All that it takes to play one environment's episodes, apart from a task and a seed."""

    make_env: Callable[[], Env]
    env_class: type[Env]
    policy_for_role: Callable[[str], tuple[str, ChatPolicy]]
    """From a role to its policy's name, and the policy."""
    config: RolloutConfig = field(default_factory=RolloutConfig)
    sampling: SamplingParams = field(default_factory=SamplingParams)
    system_prompt: str | None = None
    part: str | None = None
    """The environment's name in a mix."""
    sandboxes: Sandboxes | None = None
    resources: SharedResources = field(default_factory=SharedResources)
    lockstep: bool = False
    """Whether nothing is sampled until every episode waits for a reply."""
    ask_hook: AskHook = lambda *_: None
    """May answer `Env.ask` in the policy's place, given its role, messages and settings."""
    evaluates: bool = False

    def untrained_sampling(self, **settings: Any) -> SamplingParams:
        """For a reply that no learner will read."""
        return replace(
            self.sampling,
            reports_candidates=False,
            reports_routes=False,
            reports_masks=False,
            **settings,
        )


@asynccontextmanager
async def open_env(ctx: RolloutContext, seed: int) -> AsyncIterator[tuple[Env, TimedCaller]]:
    """A new environment that can ask other policies and open sandboxes. It is always closed."""
    caller = TimedCaller(ctx.config.timeout, keeps_thread=not _is_all_async(ctx.env_class))
    async with AsyncExitStack() as stack:
        stack.callback(caller.close)
        env = await caller.call(ctx.make_env, "__init__")
        env._host = _EpisodeHost(ctx, caller, seed, stack)
        if getattr(env.close, "__func__", None) is Env.close:  # spares a trip to the thread
            yield env, caller
            return
        try:
            yield env, caller
        except BaseException:
            with suppress(Exception):  # the first error is the one to show
                await caller.call(env.close, "close")
            raise
        await caller.call(env.close, "close")


def _is_all_async(cls: type[Env]) -> bool:
    """Whether, after `__init__`, none of an environment's own code needs a thread."""
    names = ("reset", "step", "play", "on_limit", "on_context_full", "score_group", "close")
    methods = [getattr(cls, name) for name in names if getattr(cls, name) is not getattr(Env, name)]
    return cls.tools is Env.tools and all(map(inspect.iscoroutinefunction, methods))


class _EpisodeHost:
    """Serves one episode's `Env.ask`, `Env.sandbox`, `Env.shared` and `Env.waiting`."""

    def __init__(
        self, ctx: RolloutContext, caller: TimedCaller, seed: int, stack: AsyncExitStack
    ) -> None:
        self._ctx, self._caller, self._seed, self._stack = ctx, caller, seed, stack
        self._asked: Counter[str] = Counter()
        self._loop = asyncio.get_running_loop()
        self.shared = ctx.resources.get
        self.sandbox_settings = ctx.sandboxes.settings if ctx.sandboxes else {}

    def pause(self, paused: bool) -> None:
        self._loop.call_soon_threadsafe(self._caller.pause, paused)

    async def ask(self, role: str, observation: Observation, **settings: Any) -> str:
        ctx, messages = self._ctx, as_messages(observation)
        self._asked[role] += 1
        seed = derive_seed(self._seed, "ask", role, self._asked[role])
        settings = {key: value for key, value in settings.items() if value is not None}
        with self._caller.paused():
            if relayed := ctx.ask_hook(role, messages, settings):
                return await relayed
            chat = ctx.policy_for_role(role)[1].chat(())
            if role not in ctx.env_class.roles:
                settings = UNSHAPED | settings
            return (await chat.reply(messages, ctx.untrained_sampling(**settings), seed)).text

    async def sandbox(
        self, workspace: Snapshot | None, shared: Hashable = None, **options: Any
    ) -> Sandbox:
        if (pool := self._ctx.sandboxes) is None:
            raise SandboxError("there are no sandboxes here")
        if options.get("key") is not None:  # tasks of another split or part may have the same id
            options["key"] = self._ctx.part, self._ctx.evaluates, options["key"]
        if shared is None:
            box = await pool.open(workspace, waiting=self._caller.pause, **options)
            return await self._stack.enter_async_context(box)

        @asynccontextmanager
        async def lasting() -> AsyncIterator[Sandbox]:
            async with await pool.open(workspace, **options) as box:
                yield box

        with self._caller.paused():
            return await self.shared((Sandbox, shared), lasting, lambda box: not box.closed)
