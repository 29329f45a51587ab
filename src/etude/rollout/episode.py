"""Runs one episode, from reset to close. Training, evaluation and `etude env play` all use this.

An episode is a state machine. PENDING builds each acting role's conversation, GENERATING gets their
policies' replies, and INTERACTING runs tools, or steps the environment once all have acted. Only
what GENERATING samples is ever trained on. An environment with `play` drives its own episode,
through a `LiveEpisode`.

All of this runs on the rollout event loop. `TimedCaller` moves blocking user code to a thread.
"""

import enum
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from etude.chat.tools import BadCall, Toolbox, result_message, toolboxes
from etude.core.env import Action, Env, Step
from etude.core.episode import SUMMARY, Episode
from etude.core.errors import CallTimeout, DiskFull, EtudeError, InputError, describe
from etude.core.formats import OutputFormat
from etude.core.outcomes import NO_REPLY
from etude.core.policy import ContextFull, Reply, call_id
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.data.messages import as_messages
from etude.rollout.context import RolloutContext, open_env
from etude.rollout.live import LiveEpisode
from etude.rollout.recorder import Recorder, add_reward, as_metrics, as_reward, check_role
from etude.rollout.timeouts import TimedCaller, all_of
from etude.rollout.window import ContextWindow, cuts_context


class State(enum.Enum):
    PENDING = enum.auto()
    GENERATING = enum.auto()
    INTERACTING = enum.auto()
    TERMINATED = enum.auto()


async def play_episode(ctx: RolloutContext, task: Task, seed: int) -> Episode:
    """Play one episode, and then let the environment's wrapper amend it, if there is one."""

    async def replay() -> Episode:
        return await EpisodeRunner(ctx, task, seed, use_hooks=False).play()

    runner = EpisodeRunner(ctx, task, seed)
    episode = await runner.play()
    if runner.recorder.hooks:
        await runner.recorder.hooks.finish(episode, replay if ctx.evaluates else None)
    return episode


async def check_task(ctx: RolloutContext, task: Task) -> None:
    """Have an environment fetch what a task needs. If that fails, its episodes will say why."""
    with suppress(Exception):
        async with open_env(ctx, 0) as (env, caller):
            await caller.call(partial(env._check_task, task.copy()), "the task's check")


def checks_tasks(cls: type[Env]) -> bool:
    return cls._check_task is not Env._check_task


class EpisodeRunner:
    """The state machine of one episode. `episode` is the record so far."""

    def __init__(self, ctx: RolloutContext, task: Task, seed: int, use_hooks: bool = True) -> None:
        roles = ctx.env_class.roles
        self.episode = Episode(task.id, dict.fromkeys(roles, 0.0), part=ctx.part)
        self.episode.conversations = {role: [] for role in roles}
        self.recorder = Recorder(ctx, self.episode)
        self._ctx, self._seed, self._use_hooks = ctx, seed, use_hooks
        self._task = task.copy()  # an environment that changes its row must not change another's
        self._windows: dict[str, ContextWindow] = {}
        self._tools: dict[str, Toolbox] = {}
        self._format: OutputFormat | None = None
        """What the last step holds the acting roles' replies to, in place of the recipe's."""
        self._acting: Sequence[str] = roles[:1]
        self._replies: dict[str, tuple[Reply, int]] = {}
        """Acting roles' replies, with their turns' indices. A final one waits for the others'."""

    async def play(self) -> Episode:
        """Play to the end. An exception leaves the episode unscored, with the cause in `error`."""
        episode = self.episode
        try:
            async with open_env(self._ctx, self._seed) as (env, caller):
                try:
                    await self._run(env, caller)
                except CallTimeout:
                    if not (episode.turns and await self._score_limit("time", env, caller)):
                        raise
                limit = self.recorder.limit
                if limit and not await self._score_limit(limit, env, caller):
                    episode.unjudged = not await self._score_as_empty_answer(env, caller)
        except (InputError, DiskFull):
            raise
        except Exception as error:
            episode.fail(error)
        if episode.truncated and self._ctx.config.on_truncation == "unscored":
            episode.unscore()
        elif episode.truncated and self._ctx.config.on_truncation == "zero":
            episode.rewards = {k: None if r is None else 0.0 for k, r in episode.rewards.items()}
        return episode

    async def _run(self, env: Env, caller: TimedCaller) -> None:
        if self._use_hooks:
            self.recorder.hooks = env._hooks
        if env._plays:
            await LiveEpisode(self.recorder, self._seed, env, caller).conduct(self._task)
            return
        state = await self._reset(env, caller)
        try:
            while state is not State.TERMINATED:
                if state is State.PENDING:
                    state = self._prepare(env, caller)
                elif state is State.GENERATING:
                    state = await self._generate(env)
                else:
                    state = await self._interact(env, caller)
        except ContextFull as error:
            if state is State.INTERACTING:  # it is from the environment's `ask`, not the policy
                raise
            self.recorder.stop_at(error)

    async def _reset(self, env: Env, caller: TimedCaller) -> State:
        first = await caller.call(partial(env.reset, self._task), "reset")
        offered = ()
        if getattr(env.tools, "__func__", None) is not Env.tools:  # spares a trip to the thread
            offered = await caller.call(env.tools, "tools")
        self._tools = toolboxes(offered, self._ctx.env_class, self._task)
        self.episode.tools = self._tools[self.episode.role].schemas
        if first is None:
            first = self._task.messages
        return self._advance(first if isinstance(first, Step) else Step(first))

    def _roles_to_reply(self) -> list[str]:
        return [role for role in self._acting if role not in self._replies]

    def _prepare(self, env: Env, caller: TimedCaller) -> State:
        for role in self._roles_to_reply():
            self.recorder.check_turn_limit(role)
            messages, window = self.episode.conversations[role], self._windows.get(role)
            if not (window.has_news if window else messages):
                raise ValueError(
                    f"the role {role!r} is to act but was shown nothing new: "
                    "return an observation, or a Step with done=True"
                )
            if window is None:
                tools = self._tools[role].schemas
                self._windows[role] = ContextWindow(self.recorder, role, tools, env, caller)
                self.recorder.prepare_prompt(role, messages)
        return State.GENERATING

    async def _generate(self, env: Env) -> State:
        episode, roles = self.episode, self._roles_to_reply()
        requests = (
            self._windows[role].sample(derive_seed(self._seed, index), self._format)
            for index, role in enumerate(roles, len(episode.turns))
        )
        try:
            # Lockstep counts on one request from each episode, and an environment on one call.
            if len(roles) == 1 or self._ctx.lockstep or cuts_context(env):
                replies = [await request for request in requests]
            else:
                replies = await all_of(requests)
        except ContextFull:
            for role in roles:
                self._windows[role].shorten_unseen()
            raise
        except Exception:
            if episode.turns and len(episode.rewards) > 1:
                episode.turns[-1].info[NO_REPLY] = True
            raise
        for role, reply in zip(roles, replies, strict=True):  # in this order, whoever was quickest
            self._replies[role] = reply, len(episode.turns)
            self._windows[role].add_reply(reply)
        return State.INTERACTING

    async def _interact(self, env: Env, caller: TimedCaller) -> State:
        for role, (reply, index) in list(self._replies.items()):
            if reply.calls and self._tools[role].runs:
                del self._replies[role]
                if await self._call_tools(role, reply, index, caller) is State.TERMINATED:
                    return State.TERMINATED
        if self._roles_to_reply():
            return State.PENDING
        replies, self._replies = self._replies, {}
        actions = {role: self._action(role, replies[role][0]) for role in self._acting}
        action = actions[self._acting[0]]
        if len(actions) > 1:
            action = replace(action, together=actions)
        step = await caller.call(partial(env.step, action), "step")
        if not isinstance(step, Step):
            raise TypeError(f"step must return an etude.Step, not {step!r:.60}")
        for role in actions:
            self.episode.turns[replies[role][1]].info.update(step.info)
        return self._advance(step)

    def _advance(self, step: Step) -> State:
        """Take a step of `reset` or `step`. Its choice outlasts any tool calls."""
        state = self._apply(step, self._acting)
        if state is State.PENDING:
            self._format = OutputFormat.of(choice=step.choice)
        return state

    def _action(self, role: str, reply: Reply) -> Action:
        messages = list(map(dict, self.episode.conversations[role]))  # `step` may change them
        return Action(reply.text, role, messages, reply.truncated, reply.raw)

    async def _call_tools(self, role: str, reply: Reply, index: int, caller: TimedCaller) -> State:
        """Run the calls of turn number `index`. A tool may return a `Step`, as `step` does."""
        messages, turn = self.episode.conversations[role], self.episode.turns[index]
        for i, call in enumerate(reply.calls):
            result = None
            try:
                result = await caller.call(self._tools[role].bind(call), call.name)
                shown = (result.observation or "") if isinstance(result, Step) else result
                message = result_message(shown)
            except (CallTimeout, EtudeError):
                raise
            except Exception as error:
                cause = error if isinstance(error, BadCall) else describe(error)
                message = result_message(f"Error: {cause}")
                turn.tool_errors += 1
            messages.append(message | {"name": call.name, "tool_call_id": call_id(index, i)})
            if isinstance(result, Step):
                if result.next_role and len(self._acting) > 1:
                    raise ValueError("a tool cannot set next_role while several roles act at once")
                if result.choice is not None:
                    raise ValueError("only reset and step can set a choice, and not a tool")
                turn.info |= result.info
                if self._apply(replace(result, observation=None), [role]) is State.TERMINATED:
                    return State.TERMINATED
        return State.PENDING

    def _apply(self, step: Step, actors: Sequence[str]) -> State:
        """Record a step: who acts next, the rewards of `actors`, observations and metrics."""
        episode, ends = self.episode, step.done or step.truncated
        if isinstance(step.next_role, str):
            self._acting = [step.next_role]
        elif step.next_role is not None:
            self._acting = list(dict.fromkeys(step.next_role))
        if not self._acting and not ends:
            raise ValueError("next_role names no role, and the episode is not done")
        for role in (*self._acting, *step.observations):
            check_role(episode, role)
        for role in actors:
            add_reward(episode, role, step.reward)
        for role, reward in step.rewards.items():
            add_reward(episode, role, reward)
        for role, observation in step.observations.items():
            if observation is not None:
                episode.conversations[role] += as_messages(observation)
        if step.observation is not None:
            for role in self._acting:
                episode.conversations[role] += as_messages(step.observation)
        episode.metrics |= as_metrics(step.metrics)
        if step.truncated:
            episode.truncated = True
        return State.TERMINATED if ends else State.PENDING

    async def _score_limit(self, limit: str, env: Env, caller: TimedCaller) -> bool:
        """Ask `on_limit` to score an episode that `limit` ended. Returns whether it did."""
        if limit != "time":
            self.episode.truncated = True
        if type(env).on_limit is Env.on_limit:
            return False
        result = await caller.call(partial(env.on_limit, limit), "on_limit")
        if result is None:
            return False
        step = result if isinstance(result, Step) else Step(reward=result)
        self.episode.turns[-1].info |= step.info
        self._apply(replace(step, truncated=True), self._acting)
        return True

    async def _score_as_empty_answer(self, env: Env, caller: TimedCaller) -> bool:
        """Charge a role that kept calling tools what an empty answer costs. Returns whether so."""
        role, episode = self._acting[0], self.episode
        last = next(turn for turn in reversed(episode.turns) if SUMMARY not in turn.info)
        if not self._tools or len(self._acting) > 1 or last.role != role or not last.tool_calls:
            return False
        messages = [*map(dict, episode.conversations[role]), {"role": "assistant", "content": ""}]
        try:
            step = await caller.call(partial(env.step, Action("", role, messages, True)), "step")
            reward = as_reward(step.reward)
        except Exception:  # the environment was never written to take an empty answer
            return False
        cost = (reward or 0.0) + (step.rewards.get(role) or 0.0)
        if cost >= 0 or not step.done:
            return False
        add_reward(episode, role, cost)
        return True
