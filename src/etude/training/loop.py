"""The one training loop: take a batch, learn, record; and now and then evaluate and save."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

from etude.algorithms.custom import Function
from etude.core.episode import Group
from etude.core.errors import NothingScored, RunError
from etude.envs.workload import Workload
from etude.model.config import DEFAULT_POLICY
from etude.runs.folder import RunFolder
from etude.runs.interrupts import Interrupts
from etude.runs.lifecycle import CheckpointAndEval
from etude.runs.loggers import Loggers
from etude.runs.pending import PendingEpisodes
from etude.sampler.vllm.server import needs_half
from etude.system import files
from etude.training import probe
from etude.training.abort import AbortConditions
from etude.training.config import TEACHER, Recipe
from etude.training.display import Display
from etude.training.evaluation import Evaluation
from etude.training.metrics import by_part, summarise
from etude.training.opponents import OpponentPools
from etude.training.policies import LoadedPolicy
from etude.training.rollout_queue import RolloutBatch, RolloutQueue
from etude.training.rollout_worker import RolloutWorker
from etude.training.task_sampler import TaskSampler
from etude.training.trainer import Trainer

SCHEDULE_FILE = "schedule.json"


@dataclass
class TrainingLoop:
    recipe: Recipe
    workload: Workload
    own: Mapping[str, Function]
    policies: Mapping[str, LoadedPolicy]
    worker: RolloutWorker
    folder: RunFolder
    display: Display
    loggers: Loggers
    step: int
    """Steps made so far. It is also the version of the weights."""

    def __post_init__(self) -> None:
        recipe, parts, algorithm = self.recipe, self.workload.parts, self.recipe.algorithm
        teacher = self.policies[TEACHER].learner if algorithm.distils else None
        self._trainers = {
            name: Trainer(recipe, policy.learner, self._roles_of(name), teacher, self.own)
            for name, policy in self.policies.items()
            if policy.trains
        }
        sizes, weights = [len(part.train) for part in parts], [part.weight for part in parts]
        self._task_sampler = TaskSampler(sizes, weights, recipe.seed, recipe.curriculum)
        if self.step:
            state = self.folder.checkpoint_path(self.step) / SCHEDULE_FILE
            self._task_sampler.restore(json.loads(state.read_bytes()))
        # What is sampled together changes the last bits, so a deterministic run plays all again.
        replays = recipe.deterministic or algorithm.is_sft
        self._pending = None if replays else PendingEpisodes(self.folder, self.step)
        if self._pending:
            self.display.say(
                f"{len(self._pending)} episodes had finished, and are not played again."
            )
        roles = [role for trainer in self._trainers.values() for role in trainer.roles]
        self._queue = RolloutQueue(recipe, self.worker, self._task_sampler, self._pending, roles)
        self._evaluation = Evaluation(recipe, self.worker, self.policies)
        self._abort = AbortConditions(sum(sizes), self.step > 0, algorithm.rewarded)
        every = recipe.eval.every if self._evaluation.episodes else 0
        self._keeper = CheckpointAndEval(
            self.folder, recipe.steps, recipe.checkpoint, every, self._save, self._evaluate
        )
        self._opponents = OpponentPools(recipe, self.policies, self.folder)
        self._interrupts = Interrupts()

    def run(self) -> None:
        with self._interrupts:
            try:
                self._evaluate_and_save()
                while self.step < self.recipe.steps:
                    self._train_step()
                    self._evaluate_and_save()
            except (KeyboardInterrupt, NothingScored):
                if self._abort.has_scored:
                    self._save(sampling=False)  # a signal may have torn the sampler's cache
                    self._keeper.tidy()
                raise
            except torch.OutOfMemoryError as error:
                raise RunError(
                    "The device ran out of memory. Lower learner.micro_batch_tokens, "
                    "sampler.cache_gb or rollout.max_context, and the same command carries on."
                ) from error

    def _train_step(self) -> None:
        recipe, step, started = self.recipe, self.step + 1, time.perf_counter()
        counted = self._counters()
        self._publish()
        self._queue.launch(self.step)
        tick = self.display.phase("sampling", recipe.rollout.tasks_per_step * recipe.group_size)
        batch = self._queue.take(step, tick)
        row: dict[str, Any] = {"step": step}
        rewarded, trained = recipe.algorithm.rewarded, recipe.trained_roles(self.workload.roles)
        row |= by_part(batch.groups, partial(summarise, rewarded=rewarded, trained=trained))
        dropped = self._queue.dropped(batch)
        row |= {"dropped": sum(dropped.values()), "dropped_tasks": dropped}
        row["retried"] = sum(map(len, batch.retried))
        self._abort.check_scores(batch.groups, step, last=step == recipe.steps)

        self.display.phase("learning")
        probed = self._probe(batch)
        for name in () if recipe.rollout.max_staleness else self._trainers:
            self.policies[name].sampler.sleep()
        row["learner_wait"] = time.perf_counter() - started
        with self.worker.meanwhile(), ExitStack() as stack:
            # Once weights have moved, a signal must wait for the step to be whole.
            defer = cache(lambda: stack.enter_context(self._interrupts.deferred()))
            updates = {
                name: trainer.learn(batch.groups, batch.kept, step, recipe.rate(step, name), defer)
                for name, trainer in self._trainers.items()
            }
            defer()
            for name, update in updates.items():
                if update["logprob_gap"] is None:
                    update["logprob_gap"] = probed.get(name)
                suffix = "" if name == DEFAULT_POLICY else f"/{name}"
                row |= {key + suffix: value for key, value in update.items()}
            self._write_episodes(step, [*batch.groups, *batch.retried])
            row["sampler_wait"] = self._queue.done_with(step, started)
            row |= {key: count - counted[key] for key, count in self._counters().items()}
            row |= self._task_sampler.metrics() | {"seconds": time.perf_counter() - started}
            files.append_line(self.folder.metrics_file, row)
            self.step = step
        self.display.step(row)
        self._keeper.note(row)
        self.loggers.check()

    def _evaluate_and_save(self) -> None:
        step = self.step
        self._opponents.add(step)
        self._keeper.after(step)
        newest = list(self.folder.checkpoints())[-2:]
        if step == (saved := max(newest, default=0)):
            self._opponents.prune(newest)
        if self._pending is not None:
            # A restart could use only what is after the checkpoint, and was sampled by its weights.
            useful = range(saved + 1, saved + 2 + self.recipe.rollout.max_staleness)
            self._pending.forget(
                [k for k in self.folder.pending() if k <= step and k not in useful]
            )

    def _evaluate(self) -> dict[str, Any]:
        started = time.perf_counter()
        self._publish(evaluating=True)
        summary, groups = self._evaluation.run(
            self.display.phase("evaluating", self._evaluation.episodes)
        )
        self._abort.show_errors(groups)
        row = {"step": self.step, **summary, "seconds": time.perf_counter() - started}
        self._write_episodes(self.step, groups, evaluation=True)
        files.append_line(self.folder.evals_file, row)
        self.display.evaluation(row)
        return row

    def _save(self, sampling: bool = True) -> None:
        if self.step and self.step not in self.folder.checkpoints():
            self.display.phase("saving")
            self._opponents.add(self.step)
            with (
                self.worker.meanwhile() if sampling else nullcontext(),
                self.folder.saving(self.step) as partial_path,
            ):
                for name in self._trainers:
                    self.policies[name].save(partial_path / name)
                (partial_path / SCHEDULE_FILE).write_text(json.dumps(self._task_sampler.state()))

    def _publish(self, evaluating: bool = False) -> None:
        """A resumed run has no cache, so in a deterministic one even frozen policies keep none."""
        for name, policy in self.policies.items():
            version = self.step if policy.trains else 0
            if self.recipe.models[name].past:
                version = self._opponents.choose(name, self.step, evaluating)
            clears = self.recipe.deterministic or (
                policy.trains and not self.recipe.rollout.max_staleness  # it may be resting
            )
            if clears or policy.sampler.version != version:
                policy.sampler.update_weights(version)

    def _probe(self, batch: RolloutBatch) -> dict[str, float | None]:
        """vLLM is checked after every update, since it can report one that it has not made."""
        recipe, gaps = self.recipe, {}
        for name in () if recipe.algorithm.is_sft else self._trainers:
            policy, by_vllm = self.policies[name], recipe.sampler.backend == "vllm"
            if by_vllm or (recipe.rollout.max_staleness and batch.step % probe.EVERY == 0):
                gaps[name] = probe.probe_gap(
                    name,
                    policy,
                    self.worker,
                    batch.groups,
                    recipe.temperature,
                    recipe.cluster.sampler_count,
                )
                if by_vllm:
                    device, dtype = torch.device(policy.facts["device"]), policy.facts["dtype"]
                    if needs_half(device, getattr(torch, dtype), recipe.model.lora_rank):
                        dtype = "bfloat16"
                    self._abort.check_sampler(gaps[name], dtype)
        return gaps

    def _roles_of(self, policy: str) -> list[str]:
        return [role for role in self.workload.roles if self.recipe.policy_of(role) == policy]

    def _counters(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for policy in self.policies.values():
            counts.update(policy.sampler.counters())
        return counts

    def _write_episodes(self, step: int, groups: Sequence[Group], evaluation: bool = False) -> None:
        self.folder.keep_images(episode for group in groups for episode in group)
        records = ({"group": i, **e.record()} for i, group in enumerate(groups) for e in group)
        self.folder.write_episodes(step, records, evaluation)
