"""The rollout machine: one episode, from reset to close. Training, evaluation and play all use it.

PENDING builds the acting role's conversation, GENERATING gets its policy's reply, and INTERACTING
runs tools or steps the environment. Only what GENERATING samples is ever trained on.
"""

import asyncio
import enum
import math
import numbers
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from etude.core.engines import Sampling
from etude.core.env import Action, Env, Observation, Step
from etude.core.episode import Episode, Turn
from etude.core.errors import (
    EtudeError,
    InputError,
    Overdue,
    SandboxError,
    describe,
    locate,
    suggest,
)
from etude.core.policy import Chat, ContextFull, Policy, Reply
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.data.messages import as_messages
from etude.rollout.calls import Caller
from etude.rollout.config import RolloutConfig
from etude.rollout.tools import BadCall, Toolbox, result_message
from etude.sandbox.box import Sandbox
from etude.sandbox.pool import Sandboxes
from etude.sandbox.snapshot import Snapshot


class State(enum.Enum):
    PENDING = enum.auto()
    GENERATING = enum.auto()
    INTERACTING = enum.auto()
    TERMINATED = enum.auto()


@dataclass(frozen=True)
class Stage:
    """All that episodes have in common."""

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


def as_reward(value: Any) -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Number) and not hasattr(value, "__float__"):
        raise TypeError(f"a reward must be a number or None, not {value!r:.60}")
    if not math.isfinite(reward := float(value)):
        raise ValueError(f"the reward was {reward}")
    return reward


def put_system(messages: list[Message], text: str, keep: bool = False) -> None:
    """Replace the system message, or with `keep`, go before it."""
    own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
    messages.insert(0, {"role": "system", "content": "\n\n".join([text, *own] if keep else [text])})


@asynccontextmanager
async def open_env(stage: Stage, seed: int) -> AsyncIterator[tuple[Env, Caller]]:
    """A new environment that can ask other policies and open sandboxes. It is always closed."""
    caller = Caller(stage.config.timeout)
    asked: Counter[str] = Counter()

    async def ask(role: str, messages: Observation, **shaping: Any) -> str:
        asked[role] += 1
        turn_seed = derive_seed(seed, "ask", role, asked[role])
        sampling = replace(stage.sampling, **{k: v for k, v in shaping.items() if v is not None})
        caller.pause(True)
        try:
            chat = stage.cast(role)[1].chat(())
            return (await chat.reply(as_messages(messages), sampling, turn_seed)).text
        finally:
            caller.pause(False)

    async def open_sandbox(workspace: Snapshot | None, **options: Any) -> Sandbox:
        if stage.sandboxes is None:
            raise SandboxError("there are no sandboxes here")
        box = await stage.sandboxes.open(workspace, waiting=caller.pause, **options)
        return await boxes.enter_async_context(box)

    async with AsyncExitStack() as boxes:
        boxes.callback(caller.close)
        env = await caller.call(stage.make_env, "__init__")
        env._asker, env._opener = ask, open_sandbox
        loop = asyncio.get_running_loop()
        env._pause = lambda paused: loop.call_soon_threadsafe(caller.pause, paused)
        try:
            yield env, caller
        except BaseException:
            with suppress(Exception):  # the first error is the one to show
                await caller.call(env.close, "close")
            raise
        await caller.call(env.close, "close")


class Rollout:
    def __init__(self, stage: Stage, task: Task, seed: int) -> None:
        self._stage, self._task, self._seed = stage, task, seed
        roles = stage.env_class.roles
        self._role = roles[0]
        self._episode = Episode(task.id, dict.fromkeys(roles, 0.0), {role: [] for role in roles})
        self._episode.part = stage.part
        self._chats: dict[str, Chat] = {}
        self._last_turn: dict[str, Turn] = {}
        self._turns: Counter[str] = Counter()
        self._tools = Toolbox(())
        self._reply = Reply("")

    async def play(self) -> Episode:
        """A fault in the environment leaves the episode unscored, with the cause in `error`."""
        episode = self._episode
        try:
            async with open_env(self._stage, self._seed) as (env, caller):
                state = await self._reset(env, caller)
                while state is not State.TERMINATED:
                    if state is State.PENDING:
                        state = self._prepare()
                    elif state is State.GENERATING:
                        state = await self._generate()
                    else:
                        state = await self._interact(env, caller)
        except InputError:
            raise
        except Exception as error:
            episode.unscore(locate(error))
        if episode.truncated and self._stage.config.on_truncation == "unscored":
            episode.unscore()
        elif episode.truncated and self._stage.config.on_truncation == "zero":
            episode.rewards = {k: None if r is None else 0.0 for k, r in episode.rewards.items()}
        return episode

    async def _reset(self, env: Env, caller: Caller) -> State:
        first = await caller.call(partial(env.reset, self._task), "reset")
        self._tools = Toolbox(await caller.call(env.tools, "tools"))
        self._episode.tools = self._tools.schemas
        if first is None:
            first = self._task.messages
        return self._apply(first if isinstance(first, Step) else Step(first))

    def _prepare(self) -> State:
        role, stage = self._role, self._stage
        if self._turns[role] >= stage.config.max_turns:
            self._episode.truncated = True
            return State.TERMINATED
        messages = self._episode.conversations[role]
        if not messages or (self._turns[role] and messages[-1]["role"] == "assistant"):
            raise ValueError(
                f"the role {role!r} is to act but was shown nothing new: "
                "return an observation, or a Step with done=True"
            )
        if role not in self._chats:
            self._chats[role] = stage.cast(role)[1].chat(self._tools.schemas)
            if stage.system_prompt is not None:
                # With several roles, their own system messages are what tells them apart.
                put_system(messages, stage.system_prompt, keep=len(stage.env_class.roles) > 1)
        return State.GENERATING

    async def _generate(self) -> State:
        episode, role = self._episode, self._role
        messages = episode.conversations[role]
        seed = derive_seed(self._seed, len(episode.turns))
        try:
            self._reply = reply = await self._chats[role].reply(
                messages, self._stage.sampling, seed
            )
        except ContextFull as error:
            if episode.turns:
                episode.truncated = True
            else:
                episode.skipped = True
                episode.unscore(str(error))
            return State.TERMINATED
        messages.append(reply.message(len(episode.turns)))
        episode.truncated |= reply.truncated
        self._record(reply)
        return State.INTERACTING

    def _record(self, reply: Reply) -> None:
        role, episode = self._role, self._episode
        finish = "length" if reply.truncated else "stop"
        turn = Turn(role, self._stage.cast(role)[0], reply.text, finish)
        turn.tool_calls, turn.message = len(reply.calls), len(episode.conversations[role]) - 1
        if reply.sample is None:
            episode.turns.append(turn)
        else:
            turn.logprobs, turn.versions = reply.sample.logprobs, reply.sample.versions
            episode.add_turn(turn, reply.context, reply.sample.tokens)
        self._last_turn[role] = turn
        self._turns[role] += 1

    async def _interact(self, env: Env, caller: Caller) -> State:
        reply, turn = self._reply, self._last_turn[self._role]
        messages = self._episode.conversations[self._role]
        if not reply.calls:
            action = Action(
                reply.text, self._role, [dict(m) for m in messages], reply.truncated, reply.raw
            )
            step = await caller.call(partial(env.step, action), "step")
            if not isinstance(step, Step):
                raise TypeError(f"step must return an etude.Step, not {step!r:.60}")
            turn.info = dict(step.info)
            return self._apply(step)
        for call, written in zip(reply.calls, messages[-1]["tool_calls"], strict=True):
            given = None
            try:
                given = await caller.call(self._tools.bind(call), call.name)
                result = result_message(
                    (given.observation or "") if isinstance(given, Step) else given
                )
            except (Overdue, EtudeError):
                raise
            except Exception as error:
                text = f"Error: {error if isinstance(error, BadCall) else describe(error)}"
                result = result_message(text)
                turn.tool_errors += 1
            messages.append(result | {"name": call.name, "tool_call_id": written["id"]})
            if isinstance(given, Step):
                turn.info |= given.info
                if self._apply(replace(given, observation=None)) is State.TERMINATED:
                    return State.TERMINATED
        return State.PENDING

    def _apply(self, step: Step) -> State:
        episode, actor = self._episode, self._role
        self._role = step.next_role or actor
        for role in {self._role, *step.rewards, *step.observations} - set(episode.rewards):
            raise InputError(
                f"The environment named the role {role!r}, which is not in its `roles`. "
                + suggest(role, episode.rewards)
            )
        for role, given in [(actor, step.reward), *step.rewards.items()]:
            reward, total = as_reward(given), episode.rewards[role]
            episode.rewards[role] = None if reward is None or total is None else total + reward
            if role in self._last_turn:
                self._last_turn[role].reward += reward or 0.0
        for role, observation in [*step.observations.items(), (self._role, step.observation)]:
            if observation is not None:
                episode.conversations[role] += as_messages(observation)
        episode.metrics |= _as_metrics(step.metrics)
        episode.truncated |= bool(step.truncated)
        return State.TERMINATED if step.done or step.truncated else State.PENDING


def _as_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    values = {str(name): float(value) for name, value in metrics.items() if value is not None}
    return {name: value for name, value in values.items() if math.isfinite(value)}
