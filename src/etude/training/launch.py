"""Setting a run or an evaluation going. All that can be refused is, before torch is imported."""

import logging
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from etude.core.episode import Group
from etude.core.errors import EtudeError, InputError, describe
from etude.envs.workload import Given, Workload, load_workload
from etude.optim.allocator import retained_memory
from etude.rollout.background import Background
from etude.runs.folder import RunFolder
from etude.training import resume
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.health import Health
from etude.training.schedule import evaluation_sample

log = logging.getLogger(__name__)


def run_training(
    recipe: Recipe, out: Path, given: Given | None = None, quiet: bool = False
) -> None:
    workload = load_workload(recipe.env, given)
    trained = _trained_policies(recipe, workload)
    recipe, work = resume.resolved(recipe, workload), resume.describe_work(workload)
    folder = RunFolder(out)
    with folder.lock(), retained_memory(), Display(recipe.steps, quiet) as display:
        carries_on = resume.carries_on(folder, recipe, work)
        step = max(folder.checkpoints(), default=0) if carries_on else 0
        if step == recipe.steps and folder.about()["state"] == "finished":
            display.say(f"{out} has finished its {step} steps. Raise steps to go on.")
            display.summary(folder)
            return

        from etude.training.loop import Loop
        from etude.training.player import Player
        from etude.training.policies import load_policies, sources_for_run

        policies = load_policies(recipe, sources_for_run(recipe, folder, carries_on), trained)
        for name, policy in policies.items():
            display.say(_introduce(recipe.models[name].name, policy.facts))
            if step and policy.learner:
                policy.learner.load(folder.checkpoints()[step] / name)
        display.say(
            f"{len(workload.train):,} training tasks, {len(workload.eval):,} for evaluation"
        )
        if step:
            display.say(f"Carrying on from step {step}.")
        facts = work | {"policies": {name: policy.facts for name, policy in policies.items()}}
        resume.begin(folder, recipe, facts, step if carries_on else None)
        try:
            with Background(recipe.rollout.timeout) as background:
                player = Player(recipe, workload.env, policies, background)
                Loop(recipe, workload, policies, player, folder, display, step).run()
        except BaseException as error:
            with suppress(EtudeError):  # on a full disk, the first error is the one to show
                if isinstance(error, KeyboardInterrupt):
                    folder.note(state="stopped")
                    saved = max(folder.checkpoints(), default=0)
                    display.say(f"Stopped. The same command carries on from step {saved}.")
                else:
                    folder.note(state="failed", error=describe(error))
            raise
        folder.note(state="finished")
        display.summary(folder)


def run_evaluation(
    recipe: Recipe, workload: Workload, quiet: bool = False
) -> tuple[dict[str, Any], list[Group]]:
    """On the evaluation tasks, or on all the tasks where none are kept apart."""
    if not workload.eval:
        log.warning("No tasks are kept for evaluation, so this scores those that training uses.")
    tasks = evaluation_sample(workload.eval or workload.train, recipe.eval.tasks)
    with Display(quiet=quiet) as display, Background(recipe.rollout.timeout) as background:
        from etude.training.player import Player
        from etude.training.policies import find_sources, load_policies

        policies = load_policies(recipe, find_sources(recipe))
        player = Player(recipe, workload.env, policies, background)
        tick = display.phase("evaluating", len(tasks) * recipe.eval.samples)
        summary, groups = player.evaluate(tasks, tick)
    Health(len(tasks), has_scored=True).show_errors(groups)
    return summary, groups


def _trained_policies(recipe: Recipe, workload: Workload) -> set[str]:
    """Those that take turns and are not frozen. One that is only asked is never trained."""
    if recipe.rollout.group_size < 2:
        raise InputError(
            f"{recipe.algorithm.name} compares the episodes of a group, so rollout.group_size "
            "must be at least 2."
        )
    roles = workload.env.cls.roles
    for role in set(recipe.roles) - set(roles):  # it may only be asked, which cannot be checked
        if meant := get_close_matches(role, set(roles) - set(recipe.roles), n=1, cutoff=0.8):
            raise InputError(f"roles.{role}: the environment has no such role. Is it {meant[0]!r}?")
    acting = {recipe.policy_of(role) for role in roles}
    for name, config in recipe.models.items():
        if config.lora_rank and name not in acting:
            raise InputError(
                f"The policy {name!r} sets lora_rank, but plays none of the roles that take turns "
                f"({', '.join(roles)}), so it would not be trained. Check [roles]."
            )
    if not (trained := {name for name in acting if not recipe.models[name].frozen}):
        raise InputError("Every policy that takes turns is frozen, so there is nothing to train.")
    return trained


def _introduce(name: str, facts: dict[str, Any]) -> str:
    count = facts["trained_parameters"]
    state = f"training {count:,} parameters" if count else "frozen"
    return f"{name} on {facts['device']} in {facts['dtype']}, {state}"
