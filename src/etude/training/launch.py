"""Setting a run going. All that can be refused is, before torch is imported."""

import logging
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.algorithms.custom import Function, find_custom
from etude.core.errors import LearnerDied, RunError
from etude.envs.workload import Overrides, Workload, load_workload
from etude.optim.allocator import retained_memory
from etude.rollout.context import RemoteRunner
from etude.rollout.event_loop import EventLoopThread
from etude.runs.folder import RunFolder
from etude.runs.loggers import Loggers
from etude.runs.resume import ending, last_whole
from etude.training import checks, resume
from etude.training.config import Recipe
from etude.training.deployment import Deployment
from etude.training.display import Display
from etude.training.gold import check_gold
from etude.training.resources import RunResources

log = logging.getLogger(__name__)


def workload_of(recipe: Recipe, given: Overrides | None = None) -> Workload:
    return load_workload(recipe.env, given, chats=recipe.algorithm.is_sft)


def run_training(
    recipe: Recipe,
    out: Path,
    given: Overrides | None = None,
    quiet: bool = False,
    workload: Workload | None = None,
    remote_runner: RemoteRunner | None = None,
) -> None:
    algorithm, given = recipe.algorithm, given or Overrides()
    own, workload = find_custom(algorithm, given.algorithm), workload or workload_of(recipe, given)
    checks.check_training(recipe, workload)
    checks.check_playing(recipe, workload)
    trained = checks.trained_policies(recipe, workload)
    measure = "loss" if algorithm.is_sft else "teacher_kl" if algorithm.distils else "reward"
    recipe = resume.resolved(recipe, workload)
    folder = RunFolder(out)
    # Kept memory is quicker, but on a long episode its gaps come to gigabytes.
    keeps = not (recipe.learner.activation_offload or recipe.cluster.address)
    with ExitStack() as stack:
        stack.enter_context(folder.lock())
        stack.enter_context(retained_memory() if keeps else nullcontext())
        display = stack.enter_context(Display(recipe.steps, quiet, measure))
        workload = resume.as_begun(folder, workload)
        work = resume.describe_work(recipe, workload, own)
        carries_on = resume.carries_on(folder, recipe, work)
        step = last_whole(folder) if carries_on else 0
        if carries_on:
            resume.check_code(folder, workload, work, finished=step == recipe.steps)
        if step == recipe.steps and folder.about()["state"] == "finished":
            display.say(f"{out} has finished its {step} steps. Raise steps to go on.")
        else:
            if not step and remote_runner is None:
                check_gold(recipe, workload)
            deployment = Deployment(recipe, stack, out, remote_runner)
            _Launcher(
                recipe, workload, own, work, trained, folder, display, deployment, carries_on
            ).run()
        display.summary(folder)


@dataclass
class _Launcher:
    recipe: Recipe
    workload: Workload
    own: Mapping[str, Function]
    work: dict[str, Any]
    trained: set[str]
    folder: RunFolder
    display: Display
    deployment: Deployment
    carries_on: bool
    begun: bool = False

    def run(self) -> None:
        with ending(self.folder, self.display.say, lambda: self.begun):
            self._persist()

    @property
    def _step(self) -> int:
        return max(self.folder.checkpoints(), default=0) if self.carries_on else 0

    def _persist(self) -> None:
        """A learner that is lost begins again from the last checkpoint, as a resume does."""
        losses: Counter[int] = Counter()
        while True:
            try:
                with ExitStack() as stack:
                    return self._attempt(stack)
            except LearnerDied as error:
                losses[self._step] += 1
                said = str(error)[0].upper() + str(error)[1:]
                if not self.begun or losses[self._step] > self.recipe.cluster.restarts:
                    raise RunError(
                        f"{said} The same command carries on from step {self._step}."
                    ) from error
                log.warning("%s The run begins again from step %d.", said, self._step)

    def _attempt(self, stack: ExitStack) -> None:
        recipe, workload, folder, display, step = (
            self.recipe,
            self.workload,
            self.folder,
            self.display,
            self._step,
        )
        shared = RunResources(recipe, folder.path)

        from etude.training.loop import TrainingLoop
        from etude.training.policies import (
            engine_specs,
            load_policies,
            show_memory,
            sources_for_run,
        )
        from etude.training.rollout_worker import RolloutWorker

        sources = sources_for_run(recipe, folder, self.carries_on)
        specs = engine_specs(recipe, workload, sources, self.trained)
        # Hashed before they are loaded, and only here: the workers are sent the digests.
        records = {name: spec.source.record() for name, spec in specs.items()}
        if not self.begun:
            show_memory(recipe, specs, self.deployment, display.say)
        policies = load_policies(recipe, workload, specs, self.deployment, stack)
        remote_runner = self.deployment.remote_runner(workload, stack)
        for name, policy in policies.items():
            display.say(_introduce(recipe.models[name].name, policy.facts))
            if step and policy.trains:
                policy.load(folder.checkpoints()[step] / name)
        display.say(
            f"{len(workload.train):,} training tasks, {len(workload.eval):,} for evaluation"
        )
        if step:
            display.say(f"Carrying on from step {step}.")
        about = {name: records[name] | policy.facts for name, policy in policies.items()}
        facts = self.work | {"policies": about}
        resume.begin(
            folder,
            recipe,
            facts | {"workers": self.deployment.workers()},
            step if self.carries_on else None,
        )
        self.begun = self.carries_on = True
        for name, policy in policies.items():
            folder.keep_tokenizer(name, policy.tokenizer)
        loggers = stack.enter_context(Loggers(recipe.logging, folder))
        background = stack.enter_context(EventLoopThread(recipe.rollout.timeout))
        worker = RolloutWorker(
            recipe,
            workload,
            policies,
            shared,
            background,
            remote_runner,
            self.deployment.check_health,
        )
        TrainingLoop(
            recipe, workload, self.own, policies, worker, folder, display, loggers, step
        ).run()


def _introduce(name: str, facts: dict[str, Any]) -> str:
    count = facts["trained_parameters"]
    state = f"training {count:,} parameters" if count else "frozen"
    return f"{name} on {facts['device']} in {facts['dtype']}, {state}"
