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

from etude.algorithms.exploration import is_pass_fail, is_worth_retrying
from etude.algorithms.traces import has_signal, traces_of, usable
from etude.core.env import Env
from etude.core.episode import Episode, Group
from etude.core.seeds import derive_seed
from etude.rollout.groups import Ticket
from etude.runs.pending import Key, Pending, survives
from etude.training.config import Recipe
from etude.training.player import Player
from etude.training.schedule import Pick, Schedule

GROUPS_PER_RETRY = 4
"""The most groups that one round of `algorithm.retries` plays of a stuck task."""


@dataclass
class Batch:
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


class Feed:
    def __init__(
        self,
        recipe: Recipe,
        player: Player,
        schedule: Schedule,
        pending: Pending | None,
        roles: list[str],
    ) -> None:
        """`roles` are those that are trained."""
        self._recipe, self._player, self._roles = recipe, player, roles
        self._schedule, self._pending = schedule, pending
        self._launched: dict[int, tuple[Batch, Future[None]]] = {}

    def launch(self, version: int) -> None:
        """Begin every batch that weights of this version may sample."""
        recipe = self._recipe
        last = min(version + 1 + recipe.rollout.max_staleness, recipe.steps)
        for step in range(version + 1, last + 1):
            if step not in self._launched:
                picks, batch = (
                    self._schedule.picks(step, 0, recipe.rollout.tasks_per_step),
                    Batch(step),
                )
                self._launched[step] = batch, self._player.submit(self._fill(batch, picks))

    def take(self, step: int, tick: Callable[[], None]) -> Batch:
        batch, future = self._launched[step]
        batch.tick = tick
        for _ in range(batch.played):
            tick()
        self._player.wait(future)
        return batch

    def done_with(self, step: int, began: float) -> float:
        """For how long, of the time since `began`, there has been no episode to play."""
        ends = [batch.finished_at for batch, _ in self._launched.values()]
        groups = self._launched.pop(step)[0].groups
        self._schedule.trained(step, groups, self._recipe.rollout.solved)
        if None in ends:
            return 0.0
        return time.perf_counter() - max(began, *filter(None, ends))

    def dropped(self, batch: Batch) -> dict[str, int]:
        """How many of each task's episodes the learner is not given."""
        kept, counts = set(map(id, batch.kept)), Counter[str]()
        for group in batch.groups:
            for e in group:
                if id(group) not in kept or not usable(e, e.role, self._recipe.algorithm):
                    counts[f"{e.part}/{e.task_id}" if e.part else str(e.task_id)] += 1
        return dict(counts)

    async def _fill(self, batch: Batch, picks: list[Pick]) -> None:
        config, rounds = self._recipe.algorithm, 0
        picked: list[Pick] = []
        while picks:
            picked += picks
            first = len(batch.groups)
            tickets = [self._ticket(batch, first + i, pick) for i, pick in enumerate(picks)]
            groups = await self._player.seats.play(tickets)
            batch.groups += groups
            batch.kept += [
                g for g in groups if not config.refill or has_signal(g, self._roles, config)
            ]
            rounds += 1
            short = self._recipe.rollout.tasks_per_step - len(batch.kept)
            picks = self._schedule.picks(
                batch.step, rounds, max(short, 0) * (rounds <= config.refill)
            )
        if config.compares and config.retries:
            await self._retry(batch, picked)
        batch.finished_at = time.perf_counter()

    async def _retry(self, batch: Batch, picks: list[Pick]) -> None:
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
            tickets = [self._ticket(batch, first + i, pick) for i, pick in enumerate(again)]
            groups = await self._player.seats.play(tickets)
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

    def _ticket(self, batch: Batch, index: int, pick: Pick) -> Ticket:
        key, recipe = (index, *pick), self._recipe
        finished = {} if self._pending is None else self._pending.take(batch.step, key)
        batch.played += len(finished)
        return Ticket(
            self._player.stages[pick.part],
            self._player.parts[pick.part].train[pick.place],
            recipe.group_size,
            derive_seed(derive_seed(recipe.seed, batch.step), index),
            finished,
            partial(self._note, batch, key),
        )

    def _note(self, batch: Batch, key: Key, index: int, episode: Episode) -> None:
        scorer = self._player.stages[key[1]].env_class.score_group
        # `score_group` may read a turn's `info`, so that must come back as it is.
        infos = [] if scorer is Env.score_group else [turn.info for turn in episode.turns]
        if self._pending is not None and all(map(survives, infos)):
            self._pending.add(batch.step, key, index, episode)
        batch.played += 1
        batch.tick()
