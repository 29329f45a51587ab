"""The batches that are being played, from handing out their tasks until they are trained on.

Step s's tasks are handed out when the weights have version s - 1 - `max_staleness`, and step s
trains on exactly those, however slow. So the bound is hard, and no episode is dropped for its age.
The public methods are for the main thread, and the others run on the episodes' event loop.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from etude.algorithms.estimators import differ
from etude.algorithms.groups import has_signal, is_pass_fail, is_worth_retrying, traces_of
from etude.core.env import Env
from etude.core.episode import Episode, Group
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.rollout.context import RolloutContext
from etude.rollout.episode import check_task, checks_tasks
from etude.rollout.groups import GroupRequest
from etude.runs.pending import Key, PendingEpisodes, survives
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.rollout_manager import RolloutManager
from etude.training.task_sampler import TaskRef, TaskSampler

CHECKS_AT_ONCE = 4
GROUPS_PER_RETRY = 4
"""The most groups that one round of `algorithm.retries` plays of a stuck task."""


@dataclass
class RolloutBatch:
    step: int
    groups: list[Group] = field(default_factory=list)
    """A group for each task that was handed out."""
    kept: list[Group] = field(default_factory=list)
    """The groups to train on: without those that a refill replaced."""
    retried: list[Group] = field(default_factory=list)
    """Further groups of the tasks that were stuck. Those with signal are also in `kept`."""
    tasks: dict[int, Task] = field(default_factory=dict)
    """Each group's task, by the group's `id`."""
    probed_gaps: dict[str, float | None] = field(default_factory=dict)
    """Each policy's `logprob_gap`, if it was measured on tokens outside the batch."""
    finished_episodes: int = 0
    finished_at: float | None = None
    on_episode: Callable[[], None] = lambda: None


class RolloutQueue:
    def __init__(
        self,
        recipe: Recipe,
        rollouts: RolloutManager,
        tasks: TaskSampler,
        pending: PendingEpisodes | None,
        trained_roles: list[str],
        display: Display,
    ) -> None:
        self.tasks = tasks
        self.pending = pending
        self._recipe = recipe
        self._rollouts = rollouts
        self._roles = trained_roles
        self._display = display
        self._check_slots = asyncio.Semaphore(CHECKS_AT_ONCE)
        self._launched: dict[int, tuple[RolloutBatch, Future[None]]] = {}

    def take(self, step: int) -> RolloutBatch:
        """Start each batch that the current weights may play, and sample until `step`'s ends."""
        recipe = self._recipe
        for ahead in range(step, min(step + recipe.rollout.max_staleness, recipe.steps) + 1):
            if ahead not in self._launched:
                batch = RolloutBatch(ahead)
                tasks = self.tasks.draw(ahead, 0, recipe.rollout.tasks_per_step)
                self._launched[ahead] = batch, self._rollouts.submit(self._fill(batch, tasks))
        if max(self._launched) < recipe.steps:
            self._prepare_next()
        batch, future = self._launched[step]
        episodes = recipe.rollout.tasks_per_step * recipe.group_size
        batch.on_episode = self._display.phase("sampling", episodes)
        for _ in range(batch.finished_episodes):
            batch.on_episode()
        self._rollouts.run_until(future)
        return batch

    def idle_seconds(self, since: float) -> float:
        """For how long, of the time `since` then, there has been no episode to play."""
        ends = [batch.finished_at for batch, _ in self._launched.values()]
        if None in ends:
            return 0.0
        return time.perf_counter() - max(since, *filter(None, ends))

    def mark_trained(self, batch: RolloutBatch) -> None:
        del self._launched[batch.step]
        self.tasks.mark_trained(batch.step, batch.groups, self._recipe.rollout.solved)

    def _prepare_next(self) -> None:
        """Fetch and check the next tasks' images meanwhile, if they will be played here."""
        recipe, rollouts = self._recipe, self._rollouts
        is_needed = any(checks_tasks(ctx.env_class) for ctx in rollouts.contexts)
        if not is_needed or recipe.algorithm.is_offline or recipe.cluster.env_workers:
            return
        for part, place in self.tasks.peek(recipe.rollout.tasks_per_step):
            if checks_tasks((ctx := rollouts.contexts[part]).env_class):
                rollouts.submit(self._check(ctx, rollouts.parts[part].train[place]))

    async def _check(self, ctx: RolloutContext, task: Task) -> None:
        async with self._check_slots:
            await check_task(ctx, task)

    async def _fill(self, batch: RolloutBatch, tasks: list[TaskRef]) -> None:
        """Play the tasks, and then those that `algorithm.refill` puts in place of any."""
        config = self._recipe.algorithm
        played: list[TaskRef] = []
        refills = 0
        while tasks:
            played += tasks
            groups = await self._play(batch, tasks)
            batch.groups += groups
            if config.refill:
                groups = [group for group in groups if has_signal(group, self._roles, config)]
            batch.kept += groups
            refills += 1
            missing = self._recipe.rollout.tasks_per_step - len(batch.kept)
            if refills > config.refill:
                missing = 0
            tasks = self.tasks.draw(batch.step, refills, missing)
        if config.compares and config.retries:
            await self._retry(batch, played)
        batch.finished_at = time.perf_counter()

    async def _retry(self, batch: RolloutBatch, tasks: list[TaskRef]) -> None:
        """Play the stuck tasks again, a round at a time, until each has a group with signal."""
        config, rollout = self._recipe.algorithm, self._recipe.rollout
        stuck = [task for task, g in zip(tasks, batch.groups, strict=True) if self._is_stuck(g)]
        if not stuck:
            return
        for role in self._roles:
            groups = (traces_of(g, role, config) for g in batch.groups if role in g[0].rewards)
            if not is_pass_fail(groups, rollout.solved):
                return
        for _ in range(config.retries):
            again = (stuck * GROUPS_PER_RETRY)[: rollout.tasks_per_step]
            retried = await self._play(batch, again)
            batch.retried += retried
            for task, group in zip(again, retried, strict=True):
                if has_signal(group, self._roles, config):
                    batch.kept.append(group)
                    stuck = [other for other in stuck if other != task]

    def _is_stuck(self, group: Group) -> bool:
        config, solved = self._recipe.algorithm, self._recipe.rollout.solved
        roles = [role for role in self._roles if role in group[0].rewards]
        for role in roles:
            # Most groups are ruled out by their rewards, which is far cheaper than by their traces.
            sampled = (e for e in group if any(t.role == role and t.logprobs for t in e.turns))
            if differ([r for e in sampled if (r := e.rewards[role]) is not None]):
                return False
            if not is_worth_retrying(traces_of(group, role, config), solved):
                return False
        return bool(roles)

    async def _play(self, batch: RolloutBatch, tasks: list[TaskRef]) -> list[Group]:
        recipe, rollouts = self._recipe, self._rollouts
        requests = []
        for index, task in enumerate(tasks, len(batch.groups) + len(batch.retried)):
            key = (index, *task)
            finished = {} if self.pending is None else self.pending.take(batch.step, key)
            batch.finished_episodes += len(finished)
            request = GroupRequest(
                rollouts.contexts[task.part],
                rollouts.parts[task.part].train[task.place],
                recipe.group_size,
                derive_seed(derive_seed(recipe.seed, batch.step), index),
                finished,
                partial(self._on_episode, batch, key),
            )
            requests.append(request)
        groups = await rollouts.groups.play(requests)
        batch.tasks |= {id(g): request.task for g, request in zip(groups, requests, strict=True)}
        return groups

    def _on_episode(self, batch: RolloutBatch, key: Key, index: int, episode: Episode) -> None:
        # Masks are not stored, and without them the learner would score another policy.
        if self.pending is not None and not any(turn.masks for turn in episode.turns):
            scorer = self._rollouts.contexts[key[1]].env_class.score_group
            # `score_group` may read a turn's `info`, so that must come back as it is.
            if scorer is Env.score_group or all(survives(turn.info) for turn in episode.turns):
                self.pending.add(batch.step, key, index, episode)
        batch.finished_episodes += 1
        batch.on_episode()
