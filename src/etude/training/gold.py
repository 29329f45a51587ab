"""Before a model loads: whether a sample of the tasks' own solutions earns full marks."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

from etude.core.env import Env
from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.policy import ChatPolicy
from etude.core.task import Task
from etude.data.tasks import sample_of
from etude.envs.config import OneEnv
from etude.envs.registry import explained
from etude.envs.workload import EnvPart, Workload
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.policies.scripted import recorded
from etude.training.config import Recipe
from etude.training.replay import play_with
from etude.training.resources import RunResources
from etude.training.trials import Trial

log = logging.getLogger(__name__)

SAMPLE = 8
"""Tasks of each split."""
SECONDS = 15.0
"""What has not been graded by then is dropped."""
JUDGING = ("step", "play", "score_group")


def check_gold(recipe: Recipe, workload: Workload) -> None:
    """Warns of each file whose gold does not earn `rollout.solved`. No model or judge is asked."""
    on_workers = recipe.cluster.address and recipe.cluster.env_workers
    if recipe.algorithm.is_offline or on_workers:
        return
    splits = [
        split
        for part, config in zip(workload.parts, recipe.env.each(), strict=True)
        if _states_gold(part.env.cls)
        for split in _splits(part, config)
    ]
    if not splits:
        return
    resources = RunResources(recipe)
    resources.policies.clear()
    with EventLoopThread(recipe.rollout.timeout) as event_loop:
        event_loop.closers.append(resources.close)
        event_loop.wait(event_loop.submit(_check(recipe, resources, splits)))


@dataclass(frozen=True)
class _Split:
    part: EnvPart
    name: str
    tasks: Sequence[Task]


def _states_gold(cls: type[Env]) -> bool:
    """A subclass that judges in its own way is not bound by the `solution` that it inherits."""
    for base in cls.__mro__:
        if "solution" in vars(base):
            return base is not Env
        if vars(base).keys() & set(JUDGING):
            break
    return False


def _splits(part: EnvPart, config: OneEnv) -> list[_Split]:
    where = f" of env.parts.{part.name}" if part.name else ""
    training = config.data or f"the training tasks{where}"
    evaluation = (
        config.eval_data or f"the evaluation tasks{f' of {config.data}' if config.data else where}"
    )
    if part.train is part.eval or not part.train:
        return [_Split(part, config.eval_data or config.data or evaluation, part.eval)]
    return [_Split(part, training, part.train), _Split(part, evaluation, part.eval)]


async def _check(recipe: Recipe, resources: RunResources, splits: Sequence[_Split]) -> None:
    jobs = [
        [
            asyncio.create_task(_shortfall(recipe, resources, split.part, task))
            for task in sample_of(list(split.tasks), SAMPLE)
        ]
        for split in splits
    ]
    if all_jobs := [job for split_jobs in jobs for job in split_jobs]:
        _, late = await asyncio.wait(all_jobs, timeout=SECONDS)
        for job in late:
            job.cancel()
    for split, split_jobs in zip(splits, jobs, strict=True):
        graded = [job.result() for job in split_jobs if job.done()]
        if faults := [fault for fault in graded if fault]:
            log.warning(
                "In %s, the gold answer does not earn full marks on %d of %d tasks tried: %s. "
                "`etude env check` tries more.",
                split.name,
                len(faults),
                len(graded),
                faults[0].rstrip("."),
            )


async def _shortfall(
    recipe: Recipe, resources: RunResources, part: EnvPart, task: Task
) -> str | None:
    """What is wrong with the task's solution. One that needs another role's reply is let pass."""
    asked: list[str] = []

    def stand_in(role: str) -> ChatPolicy:
        asked.append(role)
        return recorded(repeat("Hello."))

    async def play(policy: ChatPolicy, task: Task, turns: int) -> Episode:
        limited = recipe.changed(rollout={"max_turns": turns, "on_truncation": "keep"})
        return await play_with(policy, limited, resources, part, task, stand_in)

    try:
        with explained("its solution"):
            script = part.env.make().solution(task.copy())
        if script is None:
            return None
        episode = await Trial(task, play).run(script, recipe.rollout.max_turns)
    except InputError as error:
        return f"on task {task.id}, {error}"
    if asked or episode.outage:
        return None
    if episode.reward is None:
        return f"task {task.id} goes unscored ({episode.error or 'its reward is None'})"
    if episode.reward < recipe.rollout.solved - 1e-9:
        return f"on task {task.id}, {script!r:.70} earns {episode.reward:g}"
    return None
