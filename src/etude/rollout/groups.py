"""Playing many tasks at once, each as a group of episodes, on the episodes' event loop."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from etude.core.env import Env, GroupScoring
from etude.core.episode import Episode, Group
from etude.core.errors import DiskFull, InputError
from etude.core.scores import Outcome, worst_ending
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.rollout.context import Executor, RolloutContext, open_env
from etude.rollout.episode import play_episode
from etude.rollout.lockstep import Lockstep
from etude.rollout.recorder import add_reward, as_reward, check_role
from etude.rollout.sft import tokenize_example
from etude.rollout.timeouts import all_of

EVALUATION_TRIES = 3
"""Tries of an episode that an outage fails. Training has other episodes, so it tries once."""


@dataclass(frozen=True)
class GroupRequest:
    """A task to play `size` times."""

    ctx: RolloutContext
    task: Task
    size: int
    seed: int
    finished: Mapping[int, Episode] = field(default_factory=dict)
    """The episodes that were played before a restart, by their index in the group."""
    on_episode: Callable[[int, Episode], None] = lambda *_: None
    """Called with each of the other episodes, before the group is scored."""


async def run_here(
    ctx: RolloutContext, task: Task, seed: int, group: Group | None
) -> list[Episode]:
    """Play an episode in this process, or score `group`."""
    if group is None:
        return [await play_episode(ctx, task, seed)]
    await _score_group(ctx, group, task, seed)
    return group


async def run_sft(ctx: RolloutContext, task: Task, seed: int, group: Group | None) -> list[Episode]:
    """Tokenise a worked example in place of playing it. Examples are not scored."""
    if group is None:
        return [await tokenize_example(ctx, task.copy(), seed)]
    return group


class GroupRunner:
    """Limits the episodes in flight. Groups start in the order they come, so none is starved."""

    def __init__(
        self, concurrency: int, lockstep: Lockstep | None = None, executor: Executor = run_here
    ) -> None:
        self._concurrency = concurrency
        self._lockstep = lockstep
        self._executor = executor
        self._slots = asyncio.Semaphore(concurrency)
        self._admission = asyncio.Lock()

    async def play(self, requests: Sequence[GroupRequest]) -> list[Group]:
        if self._lockstep is None or not requests:
            return await all_of(map(self._admit, requests))
        # In fixed waves, or timing would decide which groups are sampled together.
        wave_size = max(self._concurrency // requests[0].size, 1)
        groups = []
        for start in range(0, len(requests), wave_size):
            wave = requests[start : start + wave_size]
            self._lockstep.join(sum(request.size for request in wave))
            groups += await all_of(map(self._admit, wave))
        return groups

    async def _admit(self, request: GroupRequest) -> Group:
        async with AsyncExitStack() as slots:
            async with self._admission:
                for _ in range(min(request.size, self._concurrency)):
                    await slots.enter_async_context(self._slots)
            return await self._play_group(request)

    async def _play_group(self, request: GroupRequest) -> Group:
        ctx = request.ctx
        unfinished = request.size

        async def play(index: int) -> Episode:
            nonlocal unfinished
            episode = request.finished.get(index)
            if episode is None:
                seed = derive_seed(request.seed, index)
                episode = await self._play_episode(ctx, request.task, seed)
                request.on_episode(index, episode)
            unfinished -= 1
            # The last episode's place goes to `score_group`, which may ask a policy.
            if self._lockstep and unfinished:
                self._lockstep.leave()
            return episode

        group = await all_of(map(play, range(request.size)))
        if ctx.env_class.score_group is not Env.score_group:
            await self._score(ctx, group, request.task, derive_seed(request.seed, "group"))
        if not ctx.evaluates and ctx.config.on_truncation == "keep":
            _give_worst_ending(group)
        if self._lockstep:
            self._lockstep.leave()
        return group

    async def _play_episode(self, ctx: RolloutContext, task: Task, seed: int) -> Episode:
        for _ in range(_tries(ctx)):
            (episode,) = await self._executor(ctx, task, seed, None)
            if not episode.outage:
                break
        return episode

    async def _score(self, ctx: RolloutContext, group: Group, task: Task, seed: int) -> None:
        episodes = [episode for episode in group if episode.error is None]
        if ctx.config.on_truncation != "keep":
            episodes = [episode for episode in episodes if not episode.truncated]
        if not episodes:
            return
        by_models = ctx.env_class._scores_by_models
        executor = run_here if by_models else self._executor
        original_rewards = [dict(episode.rewards) for episode in episodes]
        infos = [[dict(turn.info) for turn in episode.turns] for episode in episodes]
        for attempt in range(_tries(ctx)):
            for episode, rewards, stored in zip(episodes, original_rewards, infos, strict=True):
                if attempt:  # `score_group` may have taken what it needs out of them
                    for turn, info in zip(episode.turns, stored, strict=True):
                        turn.info = dict(info)
                episode.rewards = dict(rewards)
                episode.error = None
                episode.outage = False
            scored = await executor(ctx, task, seed, episodes)
            for episode, copy in zip(episodes, scored, strict=True):
                vars(episode).update(vars(copy))
            if not any(episode.outage for episode in episodes):
                break
        for episode, rewards in zip(episodes, original_rewards, strict=True):
            if episode.rewards != rewards and not by_models:
                episode.unjudged = False


async def play_groups(
    ctx: RolloutContext, tasks: Sequence[Task], size: int, seed: int
) -> list[Group]:
    """`size` episodes of each task, in the order of the tasks."""
    requests = [GroupRequest(ctx, task, size, derive_seed(seed, i)) for i, task in enumerate(tasks)]
    return await GroupRunner(ctx.config.concurrency).play(requests)


def _tries(ctx: RolloutContext) -> int:
    return EVALUATION_TRIES if ctx.evaluates else 1


def _give_worst_ending(group: Group) -> None:
    """An episode that stalled until a limit cut it gets the worst ending of its group."""
    unjudged = [episode for episode in group if episode.unjudged]
    if not unjudged:
        return
    for role in group[0].rewards:
        ending = worst_ending(Outcome.of(episode, role) for episode in group)
        for episode in unjudged:
            add_reward(episode, role, ending)
    for episode in unjudged:
        episode.unjudged = False


async def _score_group(ctx: RolloutContext, episodes: Group, task: Task, seed: int) -> None:
    """Replace the episodes' rewards with those of the environment's `score_group`."""
    try:
        async with open_env(ctx, seed) as (env, caller):
            env._scoring = GroupScoring(seed, ctx.evaluates, ctx.lockstep)
            scoring = partial(env.score_group, tuple(episodes), task.copy())
            returned = await caller.call(scoring, "score_group")
            rewards = [_by_role(episodes[0], reward) for reward in returned]
        if len(rewards) != len(episodes):
            raise ValueError(f"score_group gave {len(rewards)} rewards to {len(episodes)} episodes")
    except (InputError, DiskFull):
        raise
    except Exception as error:
        for episode in episodes:
            episode.fail(error)
        return
    for episode, reward in zip(episodes, rewards, strict=True):
        episode.rewards |= reward


def _by_role(episode: Episode, reward: Any) -> dict[str, float | None]:
    rewards = reward if isinstance(reward, Mapping) else {episode.role: reward}
    for role in rewards:
        check_role(episode, role)
    return {role: as_reward(value) for role, value in rewards.items()}
