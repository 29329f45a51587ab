"""The rollout machine: one episode, from reset to close. Training, evaluation and play all use it.

PENDING builds the acting role's conversation, GENERATING gets its policy's reply, and INTERACTING
runs tools or steps the environment. Only what GENERATING samples is ever trained on. An
environment with `play` makes these moves itself, through a LiveEpisode.
"""

import enum
from collections import Counter
from dataclasses import replace
from functools import partial

from etude.core.env import Action, Env, Step
from etude.core.episode import Episode
from etude.core.errors import EtudeError, InputError, Overdue, describe, locate
from etude.core.policy import Chat, ContextFull, Reply
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.data.messages import as_messages
from etude.rollout.calls import Caller
from etude.rollout.ledger import add_reply, as_metrics, check_role, pay
from etude.rollout.live import LiveEpisode
from etude.rollout.stage import Stage, open_env
from etude.rollout.tools import BadCall, Toolbox, result_message


class State(enum.Enum):
    PENDING = enum.auto()
    GENERATING = enum.auto()
    INTERACTING = enum.auto()
    TERMINATED = enum.auto()


class Rollout:
    def __init__(self, stage: Stage, task: Task, seed: int) -> None:
        self._stage, self._task, self._seed = stage, task, seed
        roles = stage.env_class.roles
        self._role = roles[0]
        self._episode = Episode(task.id, dict.fromkeys(roles, 0.0), {role: [] for role in roles})
        self._episode.part = stage.part
        self._chats: dict[str, Chat] = {}
        self._turns: Counter[str] = Counter()
        self._tools = Toolbox(())
        self._reply = Reply("")

    @property
    def episode(self) -> Episode:
        """So far."""
        return self._episode

    async def play(self) -> Episode:
        """A fault in the environment leaves the episode unscored, with the cause in `error`."""
        episode = self._episode
        try:
            async with open_env(self._stage, self._seed) as (env, caller):
                state = await self._begin(env, caller)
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

    async def _begin(self, env: Env, caller: Caller) -> State:
        if type(env).play is not Env.play:
            live = LiveEpisode(self._stage, self._episode, self._seed, env, caller)
            await live.conduct(self._task)
            return State.TERMINATED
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
            stage.put_system(messages)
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
        add_reply(episode, role, self._stage.cast(role)[0], reply, len(messages) - 1)
        self._turns[role] += 1
        return State.INTERACTING

    async def _interact(self, env: Env, caller: Caller) -> State:
        reply, turn = self._reply, self._episode.turns[-1]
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
        for role in (self._role, *step.observations):
            check_role(episode, role)
        for role, given in [(actor, step.reward), *step.rewards.items()]:
            pay(episode, role, given)
        for role, observation in [*step.observations.items(), (self._role, step.observation)]:
            if observation is not None:
                episode.conversations[role] += as_messages(observation)
        episode.metrics |= as_metrics(step.metrics)
        episode.truncated |= bool(step.truncated)
        return State.TERMINATED if step.done or step.truncated else State.PENDING
