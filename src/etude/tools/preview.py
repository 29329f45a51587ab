"""`etude env tasks`: what training will read of each task, with no model."""

from collections.abc import Iterator
from typing import Any

from etude.core.errors import InputError, locate
from etude.core.policy import ChatPolicy
from etude.core.task import RowKind, Task
from etude.envs.workload import Overrides, load_workload
from etude.rollout.context import RolloutContext
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.preferences import sides_of
from etude.rollout.sft import example_of, opening_of
from etude.training.checks import check_template_kwargs
from etude.training.config import Recipe
from etude.training.replay import context_without_model
from etude.training.resources import RunResources


def preview(recipe: Recipe, opened: bool) -> Iterator[dict[str, Any]]:
    """A record for each training task. For RL, its environment is opened only if `opened`."""
    kind, opens = recipe.algorithm.learns_from, recipe.algorithm.is_offline or opened
    workload = load_workload(recipe.env, Overrides(plays=opens), kind)
    check_template_kwargs(recipe, workload)
    if not opens:
        yield from map(_as_read, workload.train)
        return
    resources = RunResources(recipe)
    with EventLoopThread(recipe.rollout.timeout) as loop:
        loop.closers.append(resources.close)
        for part in workload.parts:
            ctx = context_without_model(recipe, resources, part, _no_policy)
            for task in part.train:
                reading = _as_opened(ctx, task, recipe.seed, kind)
                yield _as_read(task) | loop.wait(loop.submit(reading))


def _as_read(task: Task) -> dict[str, Any]:
    prompt = task.messages if task.history else task.prompt
    record = {"id": task.id, "prompt": prompt, "answer": task.answer}
    if task.images:
        record["images"] = [image.name for image in task.images]
    if task.tools:
        record["tools"] = task.tools
    return record


async def _as_opened(ctx: RolloutContext, task: Task, seed: int, kind: RowKind) -> dict[str, Any]:
    try:
        if kind == "chats":
            return vars(await example_of(ctx, task, seed))
        if kind != "tasks":
            return {side: vars(each) for side, each in (await sides_of(ctx, task, seed)).items()}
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
