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
from etude.rollout.calls import all_of
from etude.rollout.ledger import as_reward, check_role, pay
from etude.rollout.lockstep import Lockstep
from etude.rollout.machine import play_episode
from etude.rollout.recital import recite
from etude.rollout.stage import Stage, open_env

EVALUATION_TRIES = 3


@dataclass(frozen=True)
class Ticket:
    """A group to play."""

    stage: Stage
    task: Task
    size: int
    seed: int
    finished: Mapping[int, Episode] = field(default_factory=dict)
    """Its episodes that were played before a restart."""
    on_episode: Callable[[int, Episode], None] = lambda *_: None
    """Called with each of the others, before the group is scored."""


class Seats:
    """Admits groups in the order that they come, so that no task waits for ever."""

    def __init__(self, concurrency: int, lockstep: Lockstep | None = None) -> None:
        self._count, self._lockstep = concurrency, lockstep
        self._free, self._door = asyncio.Semaphore(concurrency), asyncio.Lock()

    async def play(self, tickets: Sequence[Ticket]) -> list[Group]:
        if self._lockstep is None or not tickets:
            return await all_of(map(self._play, tickets))
        groups, at_once = [], max(self._count // tickets[0].size, 1)
        for start in range(0, len(tickets), at_once):  # or timing would decide who comes next
            wave = tickets[start : start + at_once]
            self._lockstep.join(sum(ticket.size for ticket in wave))
            groups += await all_of(map(self._play, wave))
        return groups

    async def _play(self, ticket: Ticket) -> Group:
        async with AsyncExitStack() as seats:
            async with self._door:
                for _ in range(min(ticket.size, self._count)):
                    await seats.enter_async_context(self._free)
            return await _play_group(ticket, self._lockstep)


async def play_groups(
    stage: Stage, tasks: Sequence[Task], size: int, seed: int, lockstep: Lockstep | None = None
) -> list[Group]:
    """`size` episodes of each task, in the order of the tasks."""
    tickets = [Ticket(stage, task, size, derive_seed(seed, i)) for i, task in enumerate(tasks)]
    return await Seats(stage.config.concurrency, lockstep).play(tickets)


async def _play_group(ticket: Ticket, lockstep: Lockstep | None) -> Group:
    stage, task, seed, unfinished = ticket.stage, ticket.task, ticket.seed, ticket.size

    async def play(index: int) -> Episode:
        nonlocal unfinished
        if (episode := ticket.finished.get(index)) is None:
            episode = await _play_through_outages(stage, task, derive_seed(seed, index))
            ticket.on_episode(index, episode)
        unfinished -= 1
        if lockstep and unfinished:  # the last one's place goes to the scoring, which may ask
            lockstep.leave()
        return episode

    group = await all_of(map(play, range(ticket.size)))
    if stage.env_class.score_group is not Env.score_group and not stage.recites:
        await _score_through_outages(stage, group, task, derive_seed(seed, "group"))
    if not stage.evaluates and stage.config.on_truncation == "keep":
        _end_the_unjudged(group)
    if lockstep:
        lockstep.leave()
    return group


def _tries(stage: Stage) -> int:
    """Training has other episodes to learn from, and would only wait."""
    return EVALUATION_TRIES if stage.evaluates else 1


async def _play_through_outages(stage: Stage, task: Task, seed: int) -> Episode:
    for _ in range(_tries(stage)):
        episode = await _play_one(stage, task, seed)
        if not episode.outage:
            break
    return episode


async def _score_through_outages(stage: Stage, group: Group, task: Task, seed: int) -> None:
    episodes = [episode for episode in group if episode.error is None]
    own = [dict(episode.rewards) for episode in episodes]
    for _ in range(_tries(stage)):
        for episode, rewards in zip(episodes, own, strict=True):
            episode.rewards, episode.error = dict(rewards), None
            episode.outage = False
        await score_group(stage, episodes, task, seed)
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
            pay(episode, role, ending)
    for episode in unjudged:
        episode.unjudged = False


async def _play_one(stage: Stage, task: Task, seed: int) -> Episode:
    if stage.venue:
        return (await stage.venue(stage, task, seed, None))[0]
    if stage.recites:
        return await recite(stage, task.copy(), seed)
    return await play_episode(stage, task, seed)


async def score_group(stage: Stage, episodes: list[Episode], task: Task, seed: int) -> None:
    if stage.config.on_truncation != "keep":
        episodes = [episode for episode in episodes if not episode.truncated]
    if not episodes:
        return
    if stage.venue:
        for episode, scored in zip(
            episodes, await stage.venue(stage, task, seed, episodes), strict=True
        ):
            vars(episode).update(vars(scored))
        return
    try:
        async with open_env(stage, seed) as (env, caller):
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
