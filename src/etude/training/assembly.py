"""Putting the training loop together, with the callbacks that a recipe needs."""

from collections.abc import Mapping

from etude.algorithms.custom import Function
from etude.envs.workload import Workload
from etude.runs.folder import RunFolder
from etude.runs.loggers import Loggers
from etude.runs.pending import PendingEpisodes
from etude.training.abort import AbortConditions
from etude.training.checkpointing import Checkpointing
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.evaluation import Evaluation
from etude.training.loop import Callback, TrainingLoop
from etude.training.matches import Matches
from etude.training.opponents import OpponentPools
from etude.training.preferences import ReferenceScorer
from etude.training.probe import SamplerProbe, check_frozen
from etude.training.rollout_manager import RolloutManager
from etude.training.rollout_queue import RolloutQueue
from etude.training.step_log import StepLog
from etude.training.task_sampler import TaskSampler
from etude.training.teachers import Teachers
from etude.training.trainer import Trainer


def build_loop(
    recipe: Recipe,
    workload: Workload,
    custom: Mapping[str, Function],
    rollouts: RolloutManager,
    folder: RunFolder,
    display: Display,
    loggers: Loggers,
    step: int,
) -> TrainingLoop:
    """A loop that carries on after `step`. `custom` has the user's own loss or advantage."""
    algorithm, policies = recipe.algorithm, rollouts.policies
    check_frozen(recipe, rollouts)
    if not step:  # any is of a start that came to nothing, perhaps with another model
        folder.reference_file.unlink(missing_ok=True)
    reference = None
    if algorithm.prefers and algorithm.has_reference:
        reference = ReferenceScorer(recipe, policies, folder.reference_file)
    trainers = []
    for name, policy in policies.items():
        if policy.trains:
            roles = [role for role in workload.roles if recipe.policy_of(role) == name]
            teachers = Teachers(recipe, policies, name) if algorithm.distils else None
            trainers.append(
                Trainer(recipe, name, policy.learner, roles, teachers, reference, custom)
            )

    sizes = [len(part.train) for part in workload.parts]
    weights = [part.weight for part in workload.parts]
    tasks = TaskSampler(sizes, weights, recipe.seed, recipe.curriculum)
    # What is sampled together changes the last bits, so a deterministic run plays all again.
    pending = (
        None if recipe.deterministic or algorithm.is_offline else PendingEpisodes(folder, step)
    )
    if pending:
        display.say(f"{len(pending)} episodes had finished, and are not played again.")
    roles = [role for trainer in trainers for role in trainer.roles]
    queue = RolloutQueue(recipe, rollouts, tasks, pending, roles, display)

    abort = AbortConditions(recipe, sum(sizes), has_scored=step > 0)
    rates = workload.is_duel and recipe.eval.rating is not False
    opponents = OpponentPools(recipe, policies, folder, rates)
    evaluation = Evaluation(recipe, rollouts, reference)
    matches = Matches(evaluation, display)
    checkpointing = Checkpointing(
        recipe, rollouts, queue, evaluation, opponents, matches, abort, folder, display
    )
    if step:
        checkpointing.restore(step)
    callbacks: list[Callback] = [abort, checkpointing]
    if opponents.configs:
        callbacks.append(opponents)
    if not algorithm.is_offline and (
        recipe.sampler.backend == "vllm" or recipe.rollout.max_staleness
    ):
        callbacks.append(SamplerProbe(recipe, rollouts))

    log = StepLog(recipe, rollouts, queue, recipe.trained_roles(workload.roles), folder, display)
    log.listeners += [display.step, checkpointing.schedule.note, lambda _: loggers.check()]
    return TrainingLoop(rollouts, queue, trainers, log, callbacks, step)
