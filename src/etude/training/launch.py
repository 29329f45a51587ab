"""Setting a run or an evaluation going. All that can be refused is, before torch is imported."""

import logging
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.algorithms.own import find_own
from etude.core.episode import Group
from etude.core.errors import EtudeError, describe
from etude.envs.workload import Given, Workload, load_workload
from etude.optim.allocator import retained_memory
from etude.rollout.background import Background
from etude.runs.folder import RunFolder
from etude.runs.loggers import Loggers
from etude.training import checks, resume
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.health import Health
from etude.training.shared import Shared

log = logging.getLogger(__name__)


def workload_of(recipe: Recipe, given: Given | None = None) -> Workload:
    return load_workload(recipe.env, given, chats=recipe.algorithm.imitates)


def run_training(
    recipe: Recipe, out: Path, given: Given | None = None, quiet: bool = False
) -> None:
    algorithm, given = recipe.algorithm, given or Given()
    own, workload = find_own(algorithm, given.algorithm), workload_of(recipe, given)
    checks.check_training(recipe, workload)
    checks.check_playing(recipe, workload)
    trained = checks.trained_policies(recipe, workload)
    measure = "loss" if algorithm.imitates else "teacher_kl" if algorithm.distils else "reward"
    recipe, work = resume.resolved(recipe, workload), resume.describe_work(workload, own)
    folder = RunFolder(out)
    # Kept memory is quicker, but on a long episode its gaps come to gigabytes.
    memory = nullcontext() if recipe.learner.activation_offload else retained_memory()
    with folder.lock(), memory, Display(recipe.steps, quiet, measure) as display:
        carries_on = resume.carries_on(folder, recipe, work)
        step = max(folder.checkpoints(), default=0) if carries_on else 0
        if step == recipe.steps and folder.about()["state"] == "finished":
            display.say(f"{out} has finished its {step} steps. Raise steps to go on.")
            display.summary(folder)
            return

        shared = Shared(recipe, out)

        from etude.training.loop import Loop
        from etude.training.player import Player
        from etude.training.policies import load_policies, sources_for_run

        policies = load_policies(
            recipe, workload, sources_for_run(recipe, folder, carries_on), trained
        )
        for name, policy in policies.items():
            display.say(_introduce(recipe.models[name].name, policy.facts))
            if step and policy.trains:
                policy.learner.load(folder.checkpoints()[step] / name)
        display.say(
            f"{len(workload.train):,} training tasks, {len(workload.eval):,} for evaluation"
        )
        if step:
            display.say(f"Carrying on from step {step}.")
        facts = work | {"policies": {name: policy.facts for name, policy in policies.items()}}
        resume.begin(folder, recipe, facts, step if carries_on else None)
        try:
            with (
                Loggers(recipe.logging, folder) as loggers,
                Background(recipe.rollout.timeout) as background,
            ):
                player = Player(recipe, workload, policies, shared, background)
                Loop(recipe, workload, own, policies, player, folder, display, loggers, step).run()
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
    checks.check_playing(recipe, workload)
    if not workload.eval:
        log.warning("No tasks are kept apart for evaluation, so this scores those of env.data.")
        workload = Workload([replace(part, eval=part.train) for part in workload.parts])
    shared = Shared(recipe)
    with Display(quiet=quiet) as display, Background(recipe.rollout.timeout) as background:
        from etude.training.evaluation import Evaluation
        from etude.training.player import Player
        from etude.training.policies import find_sources, load_policies

        policies = load_policies(recipe, workload, find_sources(recipe))
        evaluation = Evaluation(
            recipe, Player(recipe, workload, policies, shared, background), policies
        )
        summary, groups = evaluation.run(display.phase("evaluating", evaluation.episodes))
    Health(len(groups), has_scored=True).show_errors(groups)
    return summary, groups


def _introduce(name: str, facts: dict[str, Any]) -> str:
    count = facts["trained_parameters"]
    state = f"training {count:,} parameters" if count else "frozen"
    return f"{name} on {facts['device']} in {facts['dtype']}, {state}"
