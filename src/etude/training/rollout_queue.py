"""Keeping episodes coming for the learner.

Step s's tasks are handed out when the weights have version s - 1 - `max_staleness`, and step s
trains on exactly those, however slow. So the bound is hard, and no episode is dropped for its age.
"""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from etude.algorithms.estimators import has_signal, is_pass_fail, is_worth_retrying
from etude.algorithms.traces import traces_of, usable
from etude.core.env import Env
from etude.core.episode import Episode, Group
from etude.core.seeds import derive_seed
from etude.rollout.groups import GroupRequest
from etude.runs.pending import Key, PendingEpisodes, survives
from etude.training.config import Recipe
from etude.training.rollout_worker import RolloutWorker
from etude.training.task_sampler import TaskRef, TaskSampler

GROUPS_PER_RETRY = 4
"""The most groups that one round of `algorithm.retries` plays of a stuck task."""


@dataclass
class RolloutBatch:
    step: int
    groups: list[Group] = field(default_factory=list)
    """All that were played."""
    kept: list[Group] = field(default_factory=list)
    """Without those that a refill replaced."""
    retried: list[Group] = field(default_factory=list)
    """Further groups of the tasks that were stuck. Those with signal are also in `kept`."""
    played: int = 0
    tick: Callable[[], None] = lambda: None
    finished_at: float | None = None


class RolloutQueue:
    def __init__(
        self,
        recipe: Recipe,
        worker: RolloutWorker,
        task_sampler: TaskSampler,
        pending: PendingEpisodes | None,
        roles: list[str],
    ) -> None:
        """`roles` are those that are trained."""
        self._recipe, self._worker, self._roles = recipe, worker, roles
        self._task_sampler, self._pending = task_sampler, pending
        self._launched: dict[int, tuple[RolloutBatch, Future[None]]] = {}

    def launch(self, version: int) -> None:
        """Begin every batch that weights of this version may sample."""
        recipe = self._recipe
        last = min(version + 1 + recipe.rollout.max_staleness, recipe.steps)
        for step in range(version + 1, last + 1):
            if step not in self._launched:
                picks, batch = (
                    self._task_sampler.picks(step, 0, recipe.rollout.tasks_per_step),
                    RolloutBatch(step),
                )
                self._launched[step] = batch, self._worker.submit(self._fill(batch, picks))

    def take(self, step: int, tick: Callable[[], None]) -> RolloutBatch:
        batch, future = self._launched[step]
        batch.tick = tick
        for _ in range(batch.played):
            tick()
        self._worker.wait(future)
        return batch

    def done_with(self, step: int, began: float) -> float:
        """For how long, of the time since `began`, there has been no episode to play."""
        ends = [batch.finished_at for batch, _ in self._launched.values()]
        groups = self._launched.pop(step)[0].groups
        self._task_sampler.trained(step, groups, self._recipe.rollout.solved)
        if None in ends:
            return 0.0
        return time.perf_counter() - max(began, *filter(None, ends))

    def dropped(self, batch: RolloutBatch) -> dict[str, int]:
        """How many of each task's episodes the learner is not given."""
        kept, counts = set(map(id, batch.kept)), Counter[str]()
        for group in batch.groups:
            for e in group:
                if id(group) not in kept or not usable(e, e.role, self._recipe.algorithm):
                    counts[f"{e.part}/{e.task_id}" if e.part else str(e.task_id)] += 1
        return dict(counts)

    async def _fill(self, batch: RolloutBatch, picks: list[TaskRef]) -> None:
        config, rounds = self._recipe.algorithm, 0
        picked: list[TaskRef] = []
        while picks:
            picked += picks
            first = len(batch.groups)
            requests = [self._request(batch, first + i, pick) for i, pick in enumerate(picks)]
            groups = await self._worker.runner.play(requests)
            batch.groups += groups
            batch.kept += [
                g for g in groups if not config.refill or has_signal(g, self._roles, config)
            ]
            rounds += 1
            short = self._recipe.rollout.tasks_per_step - len(batch.kept)
            picks = self._task_sampler.picks(
                batch.step, rounds, max(short, 0) * (rounds <= config.refill)
            )
        if config.compares and config.retries:
            await self._retry(batch, picked)
        batch.finished_at = time.perf_counter()

    async def _retry(self, batch: RolloutBatch, picks: list[TaskRef]) -> None:
        """Play the stuck tasks again, a round at a time, until each has a group with signal."""
        config, rollout = self._recipe.algorithm, self._recipe.rollout
        for role in self._roles:
            sides = (traces_of(g, role, config) for g in batch.groups if role in g[0].rewards)
            if not is_pass_fail(sides, rollout.solved):
                return
        stuck = [pick for pick, g in zip(picks, batch.groups, strict=True) if self._is_stuck(g)]
        for _ in range(config.retries):
            again = (stuck * GROUPS_PER_RETRY)[: rollout.tasks_per_step]
            first = len(batch.groups) + len(batch.retried)
            requests = [self._request(batch, first + i, pick) for i, pick in enumerate(again)]
            groups = await self._worker.runner.play(requests)
            batch.retried += groups
            for pick, group in zip(again, groups, strict=True):
                if has_signal(group, self._roles, config):
                    batch.kept.append(group)
                    stuck = [other for other in stuck if other != pick]

    def _is_stuck(self, group: Group) -> bool:
        config, solved = self._recipe.algorithm, self._recipe.rollout.solved
        roles = [role for role in self._roles if role in group[0].rewards]
        sides = [traces_of(group, role, config) for role in roles]
        return bool(sides) and all(is_worth_retrying(side, solved) for side in sides)

    def _request(self, batch: RolloutBatch, index: int, pick: TaskRef) -> GroupRequest:
        key, recipe = (index, *pick), self._recipe
        finished = {} if self._pending is None else self._pending.take(batch.step, key)
        batch.played += len(finished)
        return GroupRequest(
            self._worker.contexts[pick.part],
            self._worker.parts[pick.part].train[pick.place],
            recipe.group_size,
            derive_seed(derive_seed(recipe.seed, batch.step), index),
            finished,
            partial(self._note, batch, key),
        )

    def _note(self, batch: RolloutBatch, key: Key, index: int, episode: Episode) -> None:
        scorer = self._worker.contexts[key[1]].env_class.score_group
        # `score_group` may read a turn's `info`, so that must come back as it is.
        infos = [] if scorer is Env.score_group else [turn.info for turn in episode.turns]
        if self._pending is not None and all(map(survives, infos)):
            self._pending.add(batch.step, key, index, episode)
        batch.played += 1
        batch.tick()
