"""What episodes have in common, and opening an environment with all that it may ask for."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from etude.core.engines import Sampling
from etude.core.env import Env, Observation
from etude.core.episode import Episode
from etude.core.errors import SandboxError
from etude.core.policy import Policy
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.data.messages import as_messages
from etude.rollout.calls import Caller
from etude.rollout.commons import Commons
from etude.rollout.config import RolloutConfig
from etude.sandbox.box import Sandbox
from etude.sandbox.pool import Sandboxes
from etude.sandbox.snapshot import Snapshot

Relay = Callable[[str, list[Message], Mapping[str, Any]], Awaitable[str] | None]
Venue = Callable[["Stage", Task, int, list[Episode] | None], Awaitable[list[Episode]]]
"""Plays an episode in another process, or with a group, scores that there."""


@dataclass(frozen=True)
class Stage:
    make_env: Callable[[], Env]
    env_class: type[Env]
    cast: Callable[[str], tuple[str, Policy]]
    """From a role to its policy's name, and the policy."""
    config: RolloutConfig = field(default_factory=RolloutConfig)
    sampling: Sampling = field(default_factory=Sampling)
    system_prompt: str | None = None
    part: str | None = None
    """Its name in a mix of environments."""
    recites: bool = False
    """Its tasks are worked examples, to be read and not played."""
    sandboxes: Sandboxes | None = None
    commons: Commons = field(default_factory=Commons)
    in_waves: bool = False
    """Nothing is sampled until every episode waits for a reply."""
    venue: Venue | None = None
    relay: Relay = lambda *_: None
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
async def open_env(stage: Stage, seed: int) -> AsyncIterator[tuple[Env, Caller]]:
    """A new environment that can ask other policies and open sandboxes. It is always closed."""
    caller = Caller(stage.config.timeout)
    async with AsyncExitStack() as stack:
        stack.callback(caller.close)
        env = await caller.call(stage.make_env, "__init__")
        env._host = _Host(stage, caller, seed, stack)
        try:
            yield env, caller
        except BaseException:
            with suppress(Exception):  # the first error is the one to show
                await caller.call(env.close, "close")
            raise
        await caller.call(env.close, "close")


class _Host:
    def __init__(self, stage: Stage, caller: Caller, seed: int, stack: AsyncExitStack) -> None:
        self._stage, self._caller, self._seed, self._stack = stage, caller, seed, stack
        self._asked: Counter[str] = Counter()
        self._loop = asyncio.get_running_loop()
        self.shared = stage.commons.get

    def pause(self, paused: bool) -> None:
        self._loop.call_soon_threadsafe(self._caller.pause, paused)

    async def ask(self, role: str, observation: Observation, **settings: Any) -> str:
        stage, messages = self._stage, as_messages(observation)
        self._asked[role] += 1
        seed = derive_seed(self._seed, "ask", role, self._asked[role])
        settings = {key: value for key, value in settings.items() if value is not None}
        with self._caller.paused():
            if relayed := stage.relay(role, messages, settings):
                return await relayed
            chat = stage.cast(role)[1].chat(())
            if role not in stage.env_class.roles:  # rollout.stop is for those who are trained
                settings.setdefault("stop", ())
            return (await chat.reply(messages, replace(stage.sampling, **settings), seed)).text

    async def sandbox(
        self, workspace: Snapshot | None, shared: Hashable = None, **options: Any
    ) -> Sandbox:
        if (pool := self._stage.sandboxes) is None:
            raise SandboxError("there are no sandboxes here")
        if options.get("key") is not None:  # tasks of another split or part may have the same id
            options["key"] = self._stage.part, self._stage.evaluates, options["key"]
        if shared is None:
            box = await pool.open(workspace, waiting=self._caller.pause, **options)
            return await self._stack.enter_async_context(box)

        @asynccontextmanager
        async def lasting() -> AsyncIterator[Sandbox]:
            async with await pool.open(workspace, **options) as box:
                yield box

        with self._caller.paused():
            return await self.shared((Sandbox, shared), lasting, lambda box: not box.closed)
