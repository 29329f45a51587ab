"""Playing many tasks at once, each as a group of episodes."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from etude.core.env import Env
from etude.core.episode import Episode, Group
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.rollout.calls import locate
from etude.rollout.lockstep import Lockstep
from etude.rollout.machine import Rollout, Stage, as_reward, open_env

T = TypeVar("T")


async def play_groups(
    stage: Stage,
    tasks: Sequence[Task],
    size: int,
    seed: int,
    lockstep: Lockstep | None = None,
    on_episode: Callable[[], None] = lambda: None,
) -> list[Group]:
    """`size` episodes of each task, in the order of the tasks."""
    at_once = max(stage.config.concurrency // size, 1)
    places = asyncio.Semaphore(at_once)

    async def play(index: int) -> Group:
        async with places:
            group_seed = derive_seed(seed, index)
            return await _play_group(stage, tasks[index], size, group_seed, lockstep, on_episode)

    if lockstep is None:
        return await _all(map(play, range(len(tasks))))
    groups = []
    for start in range(0, len(tasks), at_once):  # who takes a freed place would depend on timing
        batch = range(start, min(start + at_once, len(tasks)))
        lockstep.join(size * len(batch))
        groups += await _all(map(play, batch))
    return groups


async def _play_group(
    stage: Stage,
    task: Task,
    size: int,
    seed: int,
    lockstep: Lockstep | None,
    on_episode: Callable[[], None],
) -> Group:
    unfinished = size

    async def play(index: int) -> Episode:
        nonlocal unfinished
        # A copy, so that an environment that changes its row cannot change another's.
        episode = await Rollout(stage, task.copy(), derive_seed(seed, index)).play()
        on_episode()
        unfinished -= 1
        if lockstep and unfinished:  # the last one's place goes to the scoring, which may ask
            lockstep.leave()
        return episode

    group = await _all(map(play, range(size)))
    if stage.env_class.score_group is not Env.score_group:
        await _score(stage, [e for e in group if e.error is None], task, derive_seed(seed, "group"))
    if lockstep:
        lockstep.leave()
    return group


async def _score(stage: Stage, episodes: list[Episode], task: Task, seed: int) -> None:
    if stage.config.on_truncation != "keep":
        episodes = [episode for episode in episodes if not episode.truncated]
    if not episodes:
        return
    try:
        async with open_env(stage, seed) as (env, caller):
            scoring = partial(env.score_group, tuple(episodes), task)
            rewards = [as_reward(reward) for reward in await caller.call(scoring, "score_group")]
        if len(rewards) != len(episodes):
            raise ValueError(f"score_group gave {len(rewards)} rewards to {len(episodes)} episodes")
    except Exception as error:
        for episode in episodes:
            episode.unscore(locate(error))
        return
    for episode, reward in zip(episodes, rewards, strict=True):
        episode.rewards[episode.role] = reward


async def _all(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like gather, but a failure or a cancellation lets the others close before it is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
