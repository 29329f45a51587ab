"""Checking every stage of a recipe before the first one trains. No policy is loaded."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.algorithms.custom import find_custom
from etude.core.errors import InputError
from etude.envs.overlap import loose
from etude.envs.workload import Overrides, Workload
from etude.model.config import DEFAULT_POLICY
from etude.runs.folder import LANGUAGE, RunFolder
from etude.runs.lifecycle import has_steps
from etude.runs.stages import PREFIX
from etude.training import checks
from etude.training.config import Recipe
from etude.training.launch import workload_of
from etude.training.stages import COMMON_EVAL, RecipeStage, Stages, named_in, naming
from etude.training.sweep import check_point

log = logging.getLogger(__name__)


@dataclass
class CheckedStages:
    """The stages as they will run, and the tasks that were read to check them."""

    stages: Stages
    workloads: dict[str, Workload]
    """By stage, and for `COMMON_EVAL`. What must wait for an earlier stage's run is not here."""
    evaluates: bool
    """Whether there is a common evaluation."""


def check_stages(stages: Stages, out: Path, objects: Mapping[str, Overrides]) -> CheckedStages:
    """Refuse what would stop a later stage: its settings, data, environment, models or folder."""
    workloads: dict[str, Workload] = {}
    last_trained: dict[str, str] = {}
    for name, stage in stages.by_name.items():
        with naming(name):
            stage = _with_trained_policies(stage, last_trained)
            stages = replace(stages, by_name=stages.by_name | {name: stage})
            recipe = stages.recipe(stage, out)
            workload, is_whole = _tasks_so_far(stages, stage, objects[name])
            trained = _check_settings(stage, workload, objects[name])
            if is_whole:
                workloads[name] = workload
                check_folder(out / name, recipe, workload, stage, objects[name])
            if not RunFolder(out / name).exists():
                _check_models(stages.as_at_start(stage), workload, trained)
        if stage.trains:
            last_trained |= dict.fromkeys(trained - {DEFAULT_POLICY}, name)
    _check_order(stages, out)

    evaluation, evaluates = stages.evaluation(), False
    algorithm = evaluation.settings.algorithm
    # A preference's loss is measured against each stage's own start, so it compares nothing.
    if stages.common_eval is not None and not algorithm.prefers and not evaluation.draws:
        with naming(COMMON_EVAL):
            workload, is_whole = _evaluation_tasks(stages, workloads, objects[COMMON_EVAL])
            evaluates = bool(workload.eval or stages.common_eval)
            if evaluates:
                checks.check_playing(evaluation.settings, workload)
                _warn_of_leaks(workloads, workload)
        if evaluates and is_whole:
            workloads[COMMON_EVAL] = workload
    if not evaluates and stages.common_eval is not None:
        log.warning(
            "The final stage has no held-out tasks that the others can be scored on, so the stages "
            "are not compared. Name some in [common_eval], or set common_eval = false."
        )
    kept = {name: tasks for name, tasks in workloads.items() if not _holds_models(tasks)}
    return CheckedStages(stages, kept, evaluates)


def _holds_models(workload: Workload) -> bool:
    """Whether it has loaded a reward model, whose memory the other stages need."""
    return any(part.env.loaded for part in workload.parts)


def is_finished(stage: RecipeStage, out: Path) -> bool:
    folder = RunFolder(out / stage.name)
    if not folder.exists() or folder.about().get("state") != "finished":
        return False
    return not stage.trains or max(folder.checkpoints(), default=0) >= stage.settings.steps


def as_sampling(recipe: Recipe, workload: Workload) -> tuple[Recipe, Workload]:
    """A stage that trains nothing, as an evaluation: of its training tasks, sampled as RL would."""
    rollout = recipe.rollout
    keys = {key: getattr(rollout, key) for key in ("temperature", "top_k", "top_p")}
    keys |= {"tasks": recipe.steps * rollout.tasks_per_step, "samples": rollout.group_size}
    parts = [replace(part, eval=part.train) for part in workload.parts]
    return recipe.changed(eval=keys), Workload(parts)


def check_folder(
    path: Path, recipe: Recipe, workload: Workload, stage: RecipeStage, objects: Overrides
) -> None:
    """Refuse to carry a stage on with other settings or tasks."""
    if not stage.trains:
        recipe, workload = as_sampling(recipe, workload)
    if not RunFolder(path).exists():
        return
    try:
        check_point(path, recipe, workload, stage.trains, objects.algorithm)
    except InputError as error:
        again = f"To run this stage again, delete {path} and the stages after it."
        raise InputError(f"{error}\n{again}") from error


def _with_trained_policies(stage: RecipeStage, last_trained: Mapping[str, str]) -> RecipeStage:
    """The stage, with each policy that it does not name itself carried on from an earlier one."""
    carried = {
        policy: {"name": PREFIX + last_trained[policy], "revision": None}
        for policy, config in stage.settings.policies.items()
        if policy in last_trained and policy not in stage.named and config.is_local
    }
    return stage.with_keys({"policies": carried}) if carried else stage


def _tasks_so_far(stages: Stages, stage: RecipeStage, objects: Overrides) -> tuple[Workload, bool]:
    """A stage's environments and tasks, and whether none of them waits for an earlier stage."""
    recipe = stage.settings
    waiting: dict[Any, Overrides] = {}
    for name, config in zip(recipe.env.parts or [None], recipe.env.each(), strict=True):
        own = objects.of_part(name)
        if str(config.data).startswith(PREFIX):
            held_out = config.eval_data if own.eval_data is None else own.eval_data
            if held_out is not None:
                alone = config.model_dump(exclude={"weight"}, exclude_unset=True)
                table = {"env": alone | {"data": None, "eval_data": None}}
                single = RecipeStage(stage.name, stage.table | table).settings
                workload_of(single, replace(own, data=held_out, eval_data=None))
            own = replace(own, tasks=([], []))
        waiting[name] = own
    objects = replace(objects, parts=waiting) if recipe.env.parts else waiting[None]
    parts = []
    for part in workload_of(stages.as_at_start(stage), objects).parts:
        there = (m for m in part.env.reward_models if not m.config.name.startswith(PREFIX))
        parts.append(replace(part, env=replace(part.env, reward_models=tuple(there))))
    return Workload(parts), not named_in(stage.table["env"])


def _evaluation_tasks(
    stages: Stages, workloads: Mapping[str, Workload], objects: Overrides
) -> tuple[Workload, bool]:
    evaluation, final = stages.evaluation(), stages.final
    if "env" not in (stages.common_eval or {}) and final.name in workloads:
        return workloads[final.name], True
    return _tasks_so_far(stages, evaluation, objects)


def _check_settings(stage: RecipeStage, workload: Workload, objects: Overrides) -> set[str]:
    """Returns the policies that the stage trains."""
    recipe = stage.settings
    checks.check_playing(recipe, workload)
    if not stage.trains:
        return set()
    find_custom(recipe.algorithm, objects.algorithm)
    checks.check_training(recipe, workload)
    trained = checks.trained_policies(recipe, workload)
    if stage.trains_policy and DEFAULT_POLICY not in trained:
        raise InputError("[model] plays no role here. Set model.frozen = true for this stage.")
    return trained


def _check_models(recipe: Recipe, workload: Workload, trained: set[str]) -> None:
    """Read each model's configuration, as a run does before it loads the weights."""
    from etude.training.policies import engine_specs
    from etude.training.sources import find_sources

    engine_specs(recipe, workload, find_sources(recipe), trained)


def _check_order(stages: Stages, out: Path) -> None:
    """A stage may not change once another has begun from it."""
    for name, stage in stages.by_name.items():
        folder = RunFolder(out / name)
        has_begun = has_steps(folder, LANGUAGE) if stage.trains else folder.exists()
        for needed in sorted(stage.needs) if has_begun else ():
            if not is_finished(stages.by_name[needed], out):
                raise InputError(
                    f"The stage {needed} has steps to make, and {name} has already begun from it. "
                    f"Undo that, or delete {out / name} and the stages after it to run them again."
                )


def _warn_of_leaks(workloads: Mapping[str, Workload], common: Workload) -> None:
    """A run leaves out the training tasks that repeat its own evaluation, and knows of no other."""
    asked = Counter(loose(task.messages[-1]["content"]) for task in common.eval if task.prompt)
    questions = {question for question, count in asked.items() if count == 1}
    for name, workload in workloads.items():
        if workload is common:
            continue
        repeats = sum(
            any(loose(m["content"]) in questions for m in task.messages if m["role"] == "user")
            for task in workload.train
            if task.prompt
        )
        if repeats:
            log.warning(
                "%d training tasks of the stage %s ask a question of the common evaluation, so "
                "from there on its score is not on unseen tasks.",
                repeats,
                name,
            )
