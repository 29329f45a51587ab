"""What episodes have in common, and opening an environment with all that it may ask for."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from etude.core.engines import SamplingParams
from etude.core.env import Env, Observation
from etude.core.episode import Episode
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
RemoteRunner = Callable[
    ["RolloutContext", Task, int, list[Episode] | None], Awaitable[list[Episode]]
]
"""Plays an episode in another process, or with a group, scores that there."""


@dataclass(frozen=True)
class RolloutContext:
    make_env: Callable[[], Env]
    env_class: type[Env]
    policy_for_role: Callable[[str], tuple[str, ChatPolicy]]
    """From a role to its policy's name, and the policy."""
    config: RolloutConfig = field(default_factory=RolloutConfig)
    sampling: SamplingParams = field(default_factory=SamplingParams)
    system_prompt: str | None = None
    part: str | None = None
    """Its name in a mix of environments."""
    is_sft: bool = False
    """Its tasks are worked examples, to be read and not played."""
    sandboxes: Sandboxes | None = None
    resources: SharedResources = field(default_factory=SharedResources)
    lockstep: bool = False
    """Nothing is sampled until every episode waits for a reply."""
    remote_runner: RemoteRunner | None = None
    ask_hook: AskHook = lambda *_: None
    """May take an `ask` over, with its role, messages and sampling settings."""
    evaluates: bool = False

    def put_system(self, messages: list[Message]) -> None:
        """With several roles, their own system messages tell them apart, so those are kept."""
        if self.system_prompt is not None:
            own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            kept = own if len(self.env_class.roles) > 1 else []
            messages.insert(
                0, {"role": "system", "content": "\n\n".join([self.system_prompt, *kept])}
            )


@asynccontextmanager
async def open_env(ctx: RolloutContext, seed: int) -> AsyncIterator[tuple[Env, TimedCaller]]:
    """A new environment that can ask other policies and open sandboxes. It is always closed."""
    caller = TimedCaller(ctx.config.timeout)
    async with AsyncExitStack() as stack:
        stack.callback(caller.close)
        env = await caller.call(ctx.make_env, "__init__")
        env._host = _EpisodeHost(ctx, caller, seed, stack)
        try:
            yield env, caller
        except BaseException:
            with suppress(Exception):  # the first error is the one to show
                await caller.call(env.close, "close")
            raise
        await caller.call(env.close, "close")


class _EpisodeHost:
    def __init__(
        self, ctx: RolloutContext, caller: TimedCaller, seed: int, stack: AsyncExitStack
    ) -> None:
        self._ctx, self._caller, self._seed, self._stack = ctx, caller, seed, stack
        self._asked: Counter[str] = Counter()
        self._loop = asyncio.get_running_loop()
        self.shared = ctx.resources.get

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
            if role not in ctx.env_class.roles:  # rollout.stop is for those who are trained
                settings.setdefault("stop", ())
            return (await chat.reply(messages, replace(ctx.sampling, **settings), seed)).text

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
