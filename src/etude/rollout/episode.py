"""The rollout machine: one episode, from reset to close. Training, evaluation and play all use it.

PENDING builds each acting role's conversation, GENERATING gets their policies' replies, and
INTERACTING runs tools, or steps the environment once all have acted. Only what GENERATING samples
is ever trained on. An environment with `play` makes these moves itself, through a LiveEpisode.
"""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from etude.chat.tools import BadCall, Toolbox, result_message, toolboxes
from etude.core.env import Action, Env, Step
from etude.core.episode import Episode, Turn
from etude.core.errors import CallTimeout, EtudeError, InputError, describe
from etude.core.policy import ChatSession, ContextFull, Reply, as_prefill, call_id
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.data.messages import as_messages
from etude.rollout.context import RolloutContext, open_env
from etude.rollout.live import LiveEpisode
from etude.rollout.recorder import add_reply, add_reward, as_metrics, as_reward, check_role
from etude.rollout.timeouts import TimedCaller, all_of


class State(enum.Enum):
    PENDING = enum.auto()
    GENERATING = enum.auto()
    INTERACTING = enum.auto()
    TERMINATED = enum.auto()


WITHOUT_SKILLS = "without_skills"
LONGEST_UNSEEN = 100_000
"""The characters that are stored of a message for which the context had no room."""


async def play_episode(ctx: RolloutContext, task: Task, seed: int) -> Episode:
    """An evaluation with a skill library also plays without it, for the metric WITHOUT_SKILLS."""
    # An environment that changes its row must not change another's.
    episode = await (rollout := EpisodeRunner(ctx, task.copy(), seed)).play()
    if rollout.briefed and episode.skipped:
        episode.error = f"with its skills, {episode.error}"
    is_missing = episode.reward is None and (episode.outage or episode.error is None)
    if not ctx.evaluates or rollout.briefed is None or is_missing:
        return episode
    if ctx.env_class.score_group is not Env.score_group:
        ctx.resources.notice("unpaired", "Groups are scored whole, so no gain of skills is given.")
    else:
        plain = (
            await EpisodeRunner(ctx, task.copy(), seed, False).play()
            if rollout.briefed
            else episode
        )
        episode.metrics |= as_metrics({WITHOUT_SKILLS: plain.reward})
    return episode


class EpisodeRunner:
    def __init__(self, ctx: RolloutContext, task: Task, seed: int, briefs: bool = True) -> None:
        self._ctx, self._task, self._seed, self._briefs = ctx, task, seed, briefs
        roles = ctx.env_class.roles
        self._episode = Episode(task.id, dict.fromkeys(roles, 0.0), part=ctx.part)
        self._episode.conversations = {role: [] for role in roles}
        self._chats: dict[str, ChatSession] = {}
        self._turns: Counter[str] = Counter()
        self._replied: Counter[str] = Counter()
        """How long each role's conversation was after its last reply."""
        self._tools: dict[str, Toolbox] = {}
        self._acting: Sequence[str] = roles[:1]
        self._replies: dict[str, tuple[Reply, Turn]] = {}
        """Of those acting. One with no tool call stands until the others have theirs."""
        self._limit: str | None = None
        """The limit that cut the episode before its environment had ended it."""
        self.briefed: bool | None = None
        """Whether skills were shown; None if there is no library."""

    @property
    def episode(self) -> Episode:
        """So far."""
        return self._episode

    async def play(self) -> Episode:
        """A fault in the environment leaves the episode unscored, with the cause in `error`."""
        episode = self._episode
        try:
            async with open_env(self._ctx, self._seed) as (env, caller):
                try:
                    await self._run(env, caller)
                except CallTimeout:
                    if not (episode.turns and await self._judged_at("time", env, caller)):
                        raise
                if self._limit and not await self._judged_at(self._limit, env, caller):
                    episode.unjudged = not await self._judged_as_silent(env, caller)
        except InputError:
            raise
        except Exception as error:
            episode.fail(error)
        if episode.truncated and self._ctx.config.on_truncation == "unscored":
            episode.unscore()
        elif episode.truncated and self._ctx.config.on_truncation == "zero":
            episode.rewards = {k: None if r is None else 0.0 for k, r in episode.rewards.items()}
        return episode

    async def _run(self, env: Env, caller: TimedCaller) -> None:
        state = await self._begin(env, caller)
        while state is not State.TERMINATED:
            if state is State.PENDING:
                state = self._prepare()
            elif state is State.GENERATING:
                state = await self._generate()
            else:
                state = await self._interact(env, caller)

    async def _judged_at(self, limit: str, env: Env, caller: TimedCaller) -> bool:
        """Whether the environment's own hook has judged an episode that `limit` cut."""
        self._episode.truncated |= limit != "time"
        if type(env).on_limit is Env.on_limit:
            return False
        verdict = await caller.call(partial(env.on_limit, limit), "on_limit")
        if verdict is None:
            return False
        step = verdict if isinstance(verdict, Step) else Step(reward=verdict)
        self._episode.turns[-1].info |= step.info
        self._apply(replace(step, truncated=True), self._acting)
        return True

    async def _judged_as_silent(self, env: Env, caller: TimedCaller) -> bool:
        """A role that only ever calls tools pays what an empty answer would cost it."""
        role, episode = self._acting[0], self._episode
        last = episode.turns[-1]
        if not self._tools or len(self._acting) > 1 or last.role != role or not last.tool_calls:
            return False
        seen = [*map(dict, episode.conversations[role]), {"role": "assistant", "content": ""}]
        try:
            step = await caller.call(partial(env.step, Action("", role, seen, True)), "step")
            reward = as_reward(step.reward)
        except Exception:  # it was never written to take one
            return False
        cost = (reward or 0.0) + (step.rewards.get(role) or 0.0)
        if cost >= 0 or not step.done:
            return False
        add_reward(episode, role, cost)
        return True

    async def _begin(self, env: Env, caller: TimedCaller) -> State:
        self._env = env
        if type(env).play is not Env.play:
            live = LiveEpisode(self._ctx, self._episode, self._seed, env, caller, self._brief)
            self._limit = await live.conduct(self._task)
            return State.TERMINATED
        first = await caller.call(partial(env.reset, self._task), "reset")
        offered = await caller.call(env.tools, "tools")
        self._tools = toolboxes(offered, self._ctx.env_class, self._task)
        self._episode.tools = self._tools[self._episode.role].schemas
        if first is None:
            first = self._task.messages
        return self._apply(first if isinstance(first, Step) else Step(first), self._acting)

    def _brief(self, role: str, messages: list[Message]) -> None:
        if self._env._brief and self._briefs and role == self._episode.role:
            self.briefed = self._env._brief(messages) or bool(self.briefed)

    @property
    def _awaited(self) -> list[str]:
        return [role for role in self._acting if role not in self._replies]

    def _prepare(self) -> State:
        ctx = self._ctx
        for role in self._awaited:
            if self._turns[role] >= ctx.config.max_turns:
                self._limit = "turns"
                return State.TERMINATED
            messages = self._episode.conversations[role]
            if len(messages) == self._replied[role]:
                raise ValueError(
                    f"the role {role!r} is to act but was shown nothing new: "
                    "return an observation, or a Step with done=True"
                )
            if role not in self._chats:
                self._chats[role] = ctx.policy_for_role(role)[1].chat(self._tools[role].schemas)
                ctx.put_system(messages)
                self._brief(role, messages)
        return State.GENERATING

    async def _generate(self) -> State:
        episode, ctx, roles = self._episode, self._ctx, self._awaited
        shown = {role: as_prefill(episode.conversations[role]) for role in roles}

        async def reply(place: int, role: str) -> Reply:
            seed = derive_seed(self._seed, place)
            return await self._chats[role].reply(shown[role], ctx.sampling, seed)

        asked = list(enumerate(roles, len(episode.turns)))
        try:
            if len(roles) == 1 or ctx.lockstep:  # a wave counts on one request from each episode
                replies = [await reply(*one) for one in asked]
            else:
                replies = await all_of(reply(*one) for one in asked)
        except ContextFull as error:
            for role in roles:
                _shorten(episode.conversations[role], self._replied[role])
            if episode.turns:
                self._limit = "context"
            else:
                episode.skipped = True
                episode.unscore(str(error))
            return State.TERMINATED
        for role, given in zip(roles, replies, strict=True):  # in this order, whoever was quickest
            messages = episode.conversations[role]
            if shown[role][-1].get("prefix"):
                messages.pop()
            messages.append(given.message(len(episode.turns)))
            self._replied[role] = len(messages)
            turn = add_reply(episode, role, ctx.policy_for_role(role)[0], given, len(messages) - 1)
            self._replies[role] = given, turn
            self._turns[role] += 1
        return State.INTERACTING

    async def _interact(self, env: Env, caller: TimedCaller) -> State:
        calling = [role for role, (reply, _) in self._replies.items() if reply.calls]
        for role in [role for role in calling if self._tools[role].runs]:
            if await self._call_tools(role, *self._replies.pop(role), caller) is State.TERMINATED:
                return State.TERMINATED
        if self._awaited:
            return State.PENDING
        acted, self._replies = {role: self._replies[role] for role in self._acting}, {}
        actions = {role: self._action(role, reply) for role, (reply, _) in acted.items()}
        action = replace(actions[self._acting[0]], together=actions if len(acted) > 1 else {})
        step = await caller.call(partial(env.step, action), "step")
        if not isinstance(step, Step):
            raise TypeError(f"step must return an etude.Step, not {step!r:.60}")
        for _, turn in acted.values():
            turn.info = dict(step.info)
        return self._apply(step, self._acting)

    def _action(self, role: str, reply: Reply) -> Action:
        seen = [dict(message) for message in self._episode.conversations[role]]
        return Action(reply.text, role, seen, reply.truncated, reply.raw)

    async def _call_tools(self, role: str, reply: Reply, turn: Turn, caller: TimedCaller) -> State:
        messages = self._episode.conversations[role]
        number = next(i for i, other in enumerate(self._episode.turns) if other is turn)
        for place, call in enumerate(reply.calls):
            given = None
            try:
                given = await caller.call(self._tools[role].bind(call), call.name)
                result = result_message(
                    (given.observation or "") if isinstance(given, Step) else given
                )
            except (CallTimeout, EtudeError):
                raise
            except Exception as error:
                text = f"Error: {error if isinstance(error, BadCall) else describe(error)}"
                result = result_message(text)
                turn.tool_errors += 1
            messages.append(result | {"name": call.name, "tool_call_id": call_id(number, place)})
            if isinstance(given, Step):
                if given.next_role and len(self._acting) > 1:
                    raise ValueError("a tool cannot set next_role while several roles act at once")
                turn.info |= given.info
                if self._apply(replace(given, observation=None), [role]) is State.TERMINATED:
                    return State.TERMINATED
        return State.PENDING

    def _apply(self, step: Step, actors: Sequence[str]) -> State:
        episode, named = self._episode, step.next_role
        if named is not None:
            self._acting = [named] if isinstance(named, str) else list(dict.fromkeys(named))
        if not self._acting and not (step.done or step.truncated):
            raise ValueError("next_role names no role, and the episode is not done")
        for role in (*self._acting, *step.observations):
            check_role(episode, role)
        for role, given in [*((actor, step.reward) for actor in actors), *step.rewards.items()]:
            add_reward(episode, role, given)
        shown = [*step.observations.items(), *((role, step.observation) for role in self._acting)]
        for role, observation in shown:
            if observation is not None:
                episode.conversations[role] += as_messages(observation)
        episode.metrics |= as_metrics(step.metrics)
        episode.truncated |= bool(step.truncated)
        return State.TERMINATED if step.done or step.truncated else State.PENDING


def _shorten(messages: list[Message], start: int) -> None:
    for i, message in enumerate(messages[start:], start):
        if (over := len(message["content"]) - LONGEST_UNSEEN) > 0 and "images" not in message:
            kept = message["content"][:LONGEST_UNSEEN]
            messages[i] = message | {"content": f"{kept}\n[{over:,} more characters]"}
