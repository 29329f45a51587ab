"""`etude env tasks`: what training will read of each task, with no model."""

from collections.abc import Iterator
from typing import Any

from etude.core.errors import InputError, locate
from etude.core.policy import ChatPolicy
from etude.core.task import Task
from etude.envs.workload import Overrides, load_workload
from etude.rollout.context import RolloutContext
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.sft import example_of, opening_of
from etude.training.checks import check_template_kwargs
from etude.training.config import Recipe
from etude.training.replay import context_without_model
from etude.training.resources import RunResources


def preview(recipe: Recipe, opened: bool) -> Iterator[dict[str, Any]]:
    """A record for each training task. SFT always opens its environment, and RL if `opened`."""
    is_sft = recipe.algorithm.is_sft
    workload = load_workload(recipe.env, Overrides(plays=is_sft or opened), chats=is_sft)
    check_template_kwargs(recipe, workload)
    if not (is_sft or opened):
        yield from map(_as_read, workload.train)
        return
    resources = RunResources(recipe)
    with EventLoopThread(recipe.rollout.timeout) as loop:
        loop.closers.append(resources.close)
        for part in workload.parts:
            ctx = context_without_model(recipe, resources, part, _no_policy)
            for task in part.train:
                reading = _as_opened(ctx, task, recipe.seed, is_sft)
                yield _as_read(task) | loop.wait(loop.submit(reading))


def _as_read(task: Task) -> dict[str, Any]:
    prompt = task.messages if task.history else task.prompt
    record = {"id": task.id, "prompt": prompt, "answer": task.answer}
    if task.images:
        record["images"] = [image.name for image in task.images]
    if task.tools:
        record["tools"] = task.tools
    return record


async def _as_opened(ctx: RolloutContext, task: Task, seed: int, is_sft: bool) -> dict[str, Any]:
    try:
        if is_sft:
            return vars(await example_of(ctx, task, seed))
        messages, tools = await opening_of(ctx, task, seed)
    except InputError:
        raise
    except Exception as error:
        return {"error": locate(error)}
    return {"messages": messages, "tools": tools}


def _no_policy(role: str) -> tuple[str, ChatPolicy]:
    raise InputError(
        f"The environment asks the role {role!r} to begin a task, which needs a model."
    )
