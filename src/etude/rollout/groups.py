"""Playing many tasks at once, each as a group of episodes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from etude.core.env import Env
from etude.core.episode import Episode, Group
from etude.core.errors import InputError
from etude.core.scores import Outcome, worst_ending
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.rollout.context import RolloutContext, open_env
from etude.rollout.episode import play_episode
from etude.rollout.lockstep import Lockstep
from etude.rollout.recorder import add_reward, as_reward, check_role
from etude.rollout.sft import tokenize_example
from etude.rollout.timeouts import all_of

EVALUATION_TRIES = 3


@dataclass(frozen=True)
class GroupRequest:
    """A group to play."""

    ctx: RolloutContext
    task: Task
    size: int
    seed: int
    finished: Mapping[int, Episode] = field(default_factory=dict)
    """Its episodes that were played before a restart."""
    on_episode: Callable[[int, Episode], None] = lambda *_: None
    """Called with each of the others, before the group is scored."""


class GroupRunner:
    """Admits groups in the order that they come, so that no task waits for ever."""

    def __init__(self, concurrency: int, lockstep: Lockstep | None = None) -> None:
        self._count, self._lockstep = concurrency, lockstep
        self._free, self._door = asyncio.Semaphore(concurrency), asyncio.Lock()

    async def play(self, requests: Sequence[GroupRequest]) -> list[Group]:
        if self._lockstep is None or not requests:
            return await all_of(map(self._play, requests))
        groups, at_once = [], max(self._count // requests[0].size, 1)
        for start in range(0, len(requests), at_once):  # or timing would decide who comes next
            wave = requests[start : start + at_once]
            self._lockstep.join(sum(request.size for request in wave))
            groups += await all_of(map(self._play, wave))
        return groups

    async def _play(self, request: GroupRequest) -> Group:
        async with AsyncExitStack() as seats:
            async with self._door:
                for _ in range(min(request.size, self._count)):
                    await seats.enter_async_context(self._free)
            return await _play_group(request, self._lockstep)


async def play_groups(
    ctx: RolloutContext,
    tasks: Sequence[Task],
    size: int,
    seed: int,
    lockstep: Lockstep | None = None,
) -> list[Group]:
    """`size` episodes of each task, in the order of the tasks."""
    requests = [GroupRequest(ctx, task, size, derive_seed(seed, i)) for i, task in enumerate(tasks)]
    return await GroupRunner(ctx.config.concurrency, lockstep).play(requests)


async def _play_group(request: GroupRequest, lockstep: Lockstep | None) -> Group:
    ctx, task, seed, unfinished = request.ctx, request.task, request.seed, request.size

    async def play(index: int) -> Episode:
        nonlocal unfinished
        if (episode := request.finished.get(index)) is None:
            episode = await _play_through_outages(ctx, task, derive_seed(seed, index))
            request.on_episode(index, episode)
        unfinished -= 1
        if lockstep and unfinished:  # the last one's place goes to the scoring, which may ask
            lockstep.leave()
        return episode

    group = await all_of(map(play, range(request.size)))
    if ctx.env_class.score_group is not Env.score_group and not ctx.is_sft:
        await _score_through_outages(ctx, group, task, derive_seed(seed, "group"))
    if not ctx.evaluates and ctx.config.on_truncation == "keep":
        _end_the_unjudged(group)
    if lockstep:
        lockstep.leave()
    return group


def _tries(ctx: RolloutContext) -> int:
    """Training has other episodes to learn from, and would only wait."""
    return EVALUATION_TRIES if ctx.evaluates else 1


async def _play_through_outages(ctx: RolloutContext, task: Task, seed: int) -> Episode:
    for _ in range(_tries(ctx)):
        episode = await _play_one(ctx, task, seed)
        if not episode.outage:
            break
    return episode


async def _score_through_outages(ctx: RolloutContext, group: Group, task: Task, seed: int) -> None:
    episodes = [episode for episode in group if episode.error is None]
    own = [dict(episode.rewards) for episode in episodes]
    for _ in range(_tries(ctx)):
        for episode, rewards in zip(episodes, own, strict=True):
            episode.rewards, episode.error = dict(rewards), None
            episode.outage = False
        await score_group(ctx, episodes, task, seed)
        if not any(episode.outage for episode in episodes):
            break
    for episode, rewards in zip(episodes, own, strict=True):
        episode.unjudged &= episode.rewards == rewards


def _end_the_unjudged(group: Group) -> None:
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


async def _play_one(ctx: RolloutContext, task: Task, seed: int) -> Episode:
    if ctx.remote_runner:
        return (await ctx.remote_runner(ctx, task, seed, None))[0]
    if ctx.is_sft:
        return await tokenize_example(ctx, task.copy(), seed)
    return await play_episode(ctx, task, seed)


async def score_group(ctx: RolloutContext, episodes: list[Episode], task: Task, seed: int) -> None:
    if ctx.config.on_truncation != "keep":
        episodes = [episode for episode in episodes if not episode.truncated]
    if not episodes:
        return
    if ctx.remote_runner:
        for episode, scored in zip(
            episodes, await ctx.remote_runner(ctx, task, seed, episodes), strict=True
        ):
            vars(episode).update(vars(scored))
        return
    try:
        async with open_env(ctx, seed) as (env, caller):
            scoring = partial(env.score_group, tuple(episodes), task.copy())
            given = await caller.call(scoring, "score_group")
            rewards = [_by_role(episodes[0], reward) for reward in given]
        if len(rewards) != len(episodes):
            raise ValueError(f"score_group gave {len(rewards)} rewards to {len(episodes)} episodes")
    except InputError:
        raise
    except Exception as error:
        for episode in episodes:
            episode.fail(error)
        return
    for episode, reward in zip(episodes, rewards, strict=True):
        episode.rewards |= reward


def _by_role(episode: Episode, given: Any) -> dict[str, float | None]:
    rewards = given if isinstance(given, Mapping) else {episode.role: given}
    for role in rewards:
        check_role(episode, role)
    return {role: as_reward(reward) for role, reward in rewards.items()}
