"""`etude env tasks`: what training will read of each task, with no model."""

from collections.abc import Iterator
from typing import Any

from etude.core.errors import InputError, locate
from etude.core.policy import Policy
from etude.core.task import Task
from etude.envs.workload import Given, load_workload
from etude.rollout.background import Background
from etude.rollout.recital import example_of, opening_of
from etude.rollout.stage import Stage
from etude.training.checks import check_template_kwargs
from etude.training.config import Recipe
from etude.training.replay import modelless_stage
from etude.training.shared import Shared


def preview(recipe: Recipe, opened: bool) -> Iterator[dict[str, Any]]:
    """A record for each training task. SFT always opens its environment, and RL if `opened`."""
    imitates = recipe.algorithm.imitates
    workload = load_workload(recipe.env, Given(plays=imitates or opened), chats=imitates)
    check_template_kwargs(recipe, workload)
    if not (imitates or opened):
        yield from map(_as_read, workload.train)
        return
    shared = Shared(recipe)
    with Background(recipe.rollout.timeout) as background:
        background.closers.append(shared.close)
        for part in workload.parts:
            stage = modelless_stage(recipe, shared, part, _no_policy)
            for task in part.train:
                reading = _as_opened(stage, task, recipe.seed, imitates)
                yield _as_read(task) | background.wait(background.submit(reading))


def _as_read(task: Task) -> dict[str, Any]:
    prompt = task.messages if task.history else task.prompt
    record = {"id": task.id, "prompt": prompt, "answer": task.answer}
    if task.images:
        record["images"] = [image.name for image in task.images]
    if task.tools:
        record["tools"] = task.tools
    return record


async def _as_opened(stage: Stage, task: Task, seed: int, imitates: bool) -> dict[str, Any]:
    try:
        if imitates:
            return vars(await example_of(stage, task, seed))
        messages, tools = await opening_of(stage, task, seed)
    except InputError:
        raise
    except Exception as error:
        return {"error": locate(error)}
    return {"messages": messages, "tools": tools}


def _no_policy(role: str) -> tuple[str, Policy]:
    raise InputError(
        f"The environment asks the role {role!r} to begin a task, which needs a model."
    )
