"""Playing episodes from text, with no model: for `etude env grade` and `etude env play`."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.policy import ChatPolicy
from etude.core.task import Task
from etude.data.cells import find, nested, plain
from etude.envs.registry import load_environment
from etude.envs.workload import EnvPart, Workload, columns_for, read_tasks
from etude.rollout.context import RolloutContext
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.groups import play_groups
from etude.rollout.policies.scripted import recorded
from etude.training.checks import check_playing
from etude.training.config import Recipe
from etude.training.resources import RunResources

log = logging.getLogger(__name__)

AT_ONCE = 32


def context_without_model(
    recipe: Recipe,
    resources: RunResources,
    part: EnvPart,
    policy_for_role: Callable[[str], tuple[str, ChatPolicy]],
) -> RolloutContext:
    return RolloutContext(
        part.env.make,
        part.env.cls,
        policy_for_role,
        recipe.rollout,
        system_prompt=part.system_prompt,
        sandboxes=resources.sandboxes,
        resources=resources.resources,
    )


def with_turns(recipe: Recipe, turns: int) -> Recipe:
    """With this default for `rollout.max_turns`."""
    if "max_turns" in recipe.rollout.model_fields_set:
        return recipe
    return recipe.changed(rollout={"max_turns": turns})


async def play_with(
    policy: ChatPolicy,
    recipe: Recipe,
    resources: RunResources,
    part: EnvPart,
    task: Task,
    stand_in: Callable[[str], ChatPolicy] | None = None,
) -> Episode:
    """One episode, in which `policy` plays every role that takes turns."""
    env = part.env

    def policy_for_role(role: str) -> tuple[str, ChatPolicy]:
        if role in env.cls.roles:
            return "text", policy
        if (name := recipe.policy_of(role)) not in resources.policies:
            if stand_in:
                return name, stand_in(role)
            raise InputError(
                f"The environment asks the role {role!r}, which needs a model. Give it an "
                "endpoint, or use `etude eval`."
            )
        return name, resources.policies[name]

    ctx = context_without_model(recipe, resources, part, policy_for_role)
    ((episode,),) = await play_groups(ctx, [task], 1, recipe.seed)
    return episode


def grade_file(recipe: Recipe) -> list[Episode]:
    env = load_environment(recipe.env.uncurated())
    columns = columns_for(env, recipe.env)
    tasks = read_tasks(str(recipe.env.data), columns, recipe.env.encoding)
    part = EnvPart(None, env, tasks, [], system_prompt=recipe.env.system_prompt)
    check_playing(recipe, Workload([part]))
    resources = RunResources(recipe)
    scripts = [_replies(task, recipe) for task in tasks]
    recipe = with_turns(recipe, max(map(len, scripts)))

    async def play_all() -> list[Episode]:
        slots = asyncio.Semaphore(AT_ONCE)

        async def play(task: Task, replies: list[str]) -> Episode:
            async with slots:
                return await play_with(recorded(replies), recipe, resources, part, task)

        return await asyncio.gather(*map(play, tasks, scripts))

    with EventLoopThread(recipe.rollout.timeout) as event_loop:
        event_loop.closers.append(resources.close)
        episodes = event_loop.wait(event_loop.submit(play_all()))
    for episode in episodes:
        if episode.error:
            log.warning("Task %s went unscored: %s.", episode.task_id, episode.error)
    return episodes


def _replies(task: Task, recipe: Recipe) -> list[str]:
    replies: Any = nested(find(task.row, ["replies"]))
    if replies is None:
        replies = ["" if v is None else v for k, v in task.row.items() if plain(k) == "reply"]
    if (
        not isinstance(replies, list)
        or not replies
        or not all(isinstance(r, str | int | float) for r in replies)
    ):
        raise InputError(
            f"{recipe.env.data}: task {task.id} needs `reply` (text) or `replies` (a list)."
        )
    return [str(reply) for reply in replies]
