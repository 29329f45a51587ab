"""Starting a training run. The recipe and its tasks are checked before torch is imported."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.algorithms.custom import Function, find_custom
from etude.core.errors import LearnerDied, RunError
from etude.engines.deployment import Deployment
from etude.envs.workload import Overrides, Workload, load_workload
from etude.optim.allocator import retained_memory
from etude.rollout.context import Executor
from etude.rollout.event_loop import EventLoopThread
from etude.runs.folder import RunFolder
from etude.runs.lifecycle import ending, is_finished, resume_step
from etude.runs.loggers import Loggers
from etude.training import checks, resume
from etude.training.config import Recipe
from etude.training.deployment import open_deployment, start_executor
from etude.training.display import Display
from etude.training.gold import check_gold
from etude.training.resources import RunResources
from etude.workers.grant import WorkerGrant

log = logging.getLogger(__name__)


def workload_of(recipe: Recipe, overrides: Overrides | None = None) -> Workload:
    return load_workload(recipe.env, overrides, recipe.algorithm.learns_from)


def run_training(
    recipe: Recipe,
    out: Path,
    overrides: Overrides | None = None,
    quiet: bool = False,
    workload: Workload | None = None,
    remote_runner: Executor | None = None,
    grant: WorkerGrant | None = None,
) -> None:
    """Train into the folder `out`, or carry on the run that is there.

    A `remote_runner` plays the episodes elsewhere, as a client of the service does. With a `grant`,
    the service changes the number of rollout workers.
    """
    overrides = overrides or Overrides()
    custom = find_custom(recipe.algorithm, overrides.algorithm)
    workload = workload or workload_of(recipe, overrides)
    checks.check_training(recipe, workload)
    checks.check_playing(recipe, workload)
    trained = checks.trained_policies(recipe, workload)
    recipe = resume.resolved(recipe, workload)
    folder = RunFolder(out)
    with ExitStack() as stack:
        stack.enter_context(folder.lock())
        # Retained memory is quicker, but on a long episode its gaps come to gigabytes.
        if not (recipe.learner.activation_offload or recipe.cluster.address):
            stack.enter_context(retained_memory())
        display = stack.enter_context(Display(recipe.steps, quiet, _measure(recipe)))
        workload = resume.as_begun(folder, workload)
        work = resume.describe_work(recipe, workload, custom)
        resumes = resume.carries_on(folder, recipe, work)
        step = 0
        if resumes:
            step = resume_step(folder)
            resume.check_code(folder, workload, work, finished=step == recipe.steps)
        if not is_finished(folder, step, recipe.steps, display.say):
            if not step and remote_runner is None:
                check_gold(recipe, workload)
            launcher = _Launcher(
                recipe,
                workload,
                custom,
                work,
                trained,
                folder,
                display,
                open_deployment(recipe, stack, out),
                remote_runner,
                grant,
                resumes,
            )
            with ending(folder, display.say, lambda: launcher.begun):
                launcher.run()
        display.summary(folder)


@dataclass
class _Launcher:
    """Loads the policies and runs the loop, and does so again if a cluster's learner dies."""

    recipe: Recipe
    workload: Workload
    custom: Mapping[str, Function]
    work: dict[str, Any]
    """What run.json says of the tasks and the code."""
    trained: set[str]
    folder: RunFolder
    display: Display
    deployment: Deployment
    remote_runner: Executor | None
    grant: WorkerGrant | None
    resumes: bool
    begun: bool = False
    """Whether this process has recorded the run in its folder."""

    def run(self) -> None:
        deaths: Counter[int] = Counter()
        while True:
            try:
                with ExitStack() as stack:
                    return self._attempt(stack)
            except LearnerDied as error:
                step = self._saved_step()
                deaths[step] += 1
                cause = str(error)[0].upper() + str(error)[1:]
                if not self.begun or deaths[step] > self.recipe.cluster.restarts:
                    raise RunError(
                        f"{cause} The same command carries on from step {step}."
                    ) from error
                log.warning("%s The run begins again from step %d.", cause, step)

    def _saved_step(self) -> int:
        return max(self.folder.checkpoints(), default=0) if self.resumes else 0

    def _attempt(self, stack: ExitStack) -> None:
        recipe, workload, deployment = self.recipe, self.workload, self.deployment
        folder, display = self.folder, self.display
        step = self._saved_step()
        resources = RunResources(recipe, folder.path)

        from etude.training.assembly import build_loop
        from etude.training.policies import engine_specs, load_policies, show_memory
        from etude.training.rollout_manager import RolloutManager
        from etude.training.sources import sources_for_run

        sources = sources_for_run(recipe, folder, self.resumes)
        checkpoint = folder.checkpoints()[step] if step else None
        specs = engine_specs(recipe, workload, sources, self.trained, checkpoint)
        # Hashed before they are loaded, and only here: the workers are sent the digests.
        records = {name: spec.source.record() for name, spec in specs.items()}
        if not self.begun:
            show_memory(recipe, specs, deployment, display.say)
        policies = load_policies(recipe, workload, specs, deployment, stack)
        executor = self.remote_runner or start_executor(
            recipe, workload, policies, deployment, stack, self.grant
        )
        for name, policy in policies.items():
            display.say(_introduce(recipe.models[name].name, policy.facts))
            if checkpoint and policy.trains:
                policy.load(checkpoint / name)
        display.say(
            f"{len(workload.train):,} training tasks, {len(workload.eval):,} for evaluation"
        )
        if step:
            display.say(f"Carrying on from step {step}.")

        about = {name: records[name] | policy.facts for name, policy in policies.items()}
        facts = self.work | {"policies": about, "workers": deployment.list_workers()}
        resume.begin(folder, recipe, facts, step if self.resumes else None)
        self.begun = self.resumes = True
        for name, policy in policies.items():
            folder.keep_tokenizer(name, policy.tokenizer)

        loggers = stack.enter_context(Loggers(recipe.logging, folder))
        event_loop = stack.enter_context(EventLoopThread(recipe.rollout.timeout))
        rollouts = RolloutManager(
            recipe, workload, policies, resources, event_loop, executor, deployment.check_health
        )
        loop = build_loop(recipe, workload, self.custom, rollouts, folder, display, loggers, step)
        loop.run(recipe.steps)


def _measure(recipe: Recipe) -> str:
    """The metric that shows a run's progress."""
    if recipe.algorithm.is_offline:
        return "loss"
    return "teacher_kl" if recipe.algorithm.distils else "reward"


def _introduce(name: str, facts: dict[str, Any]) -> str:
    count = facts["trained_parameters"]
    state = f"training {count:,} parameters" if count else "frozen"
    return f"{name} on {facts['device']} in {facts['dtype']}, {state}"
