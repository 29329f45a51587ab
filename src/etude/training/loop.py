"""The one training loop: play, learn, record; and now and then evaluate and save."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from etude.core.episode import Group
from etude.core.errors import NothingScored, RunError
from etude.envs.workload import Workload
from etude.model.config import DEFAULT_POLICY
from etude.runs import files
from etude.runs.curve import draw_curve
from etude.runs.folder import RunFolder
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.health import Health
from etude.training.interrupts import Interrupts
from etude.training.metrics import summarise
from etude.training.player import Player
from etude.training.policies import LoadedPolicy
from etude.training.schedule import evaluation_sample, tasks_for_step
from etude.training.update import gather_gradient


@dataclass
class Loop:
    recipe: Recipe
    workload: Workload
    policies: Mapping[str, LoadedPolicy]
    player: Player
    folder: RunFolder
    display: Display
    step: int
    """Steps made so far. It is also the version of the weights."""

    def __post_init__(self) -> None:
        self._learners = {name: p.learner for name, p in self.policies.items() if p.learner}
        self._eval_tasks = evaluation_sample(self.workload.eval, self.recipe.eval.tasks)
        self._health = Health(len(self.workload.train), has_scored=self.step > 0)
        self._interrupts = Interrupts()

    def run(self) -> None:
        with self._interrupts:
            try:
                self._evaluate_and_save()
                while self.step < self.recipe.steps:
                    self._train_step()
                    self._evaluate_and_save()
            except (KeyboardInterrupt, NothingScored):
                if self._health.has_scored:
                    self._save()
                    self._tidy()
                raise
            except torch.OutOfMemoryError as error:
                raise RunError(
                    "The device ran out of memory. Lower learner.micro_batch_tokens or "
                    "sampler.cache_gb, and the same command carries on."
                ) from error

    def _train_step(self) -> None:
        recipe, step, started = self.recipe, self.step + 1, time.perf_counter()
        tasks = tasks_for_step(
            self.workload.train, step, recipe.rollout.tasks_per_step, recipe.seed
        )
        self._publish()
        sampled = self._tokens_sampled()
        tick = self.display.phase("sampling", len(tasks) * recipe.rollout.group_size)
        groups = self.player.roll_out(tasks, step, tick)
        row = {"step": step, **summarise(groups), "seconds_sampling": time.perf_counter() - started}
        row["tokens_sampler"] = self._tokens_sampled() - sampled
        self._health.check_scores(groups, step, last=step == recipe.steps)

        self.display.phase("learning")
        self._publish()  # the samplers let go of their memory, and the learner has the room
        updates = {
            name: gather_gradient(learner, groups, self._roles_of(name), recipe)
            for name, learner in self._learners.items()
        }
        with self._interrupts.deferred():
            for name, update in updates.items():
                lr = recipe.optimizer.rate(step, recipe.steps, recipe.models[name].lora_rank > 0)
                # With no gradient there is no step: momentum alone would move the weights.
                norm = self._learners[name].step(lr) if update["tokens_computed"] else 0.0
                self._health.check_gap(
                    name, update["logprob_gap"], self.policies[name].facts["dtype"]
                )
                suffix = "" if name == DEFAULT_POLICY else f"/{name}"
                row |= {k + suffix: v for k, v in {**update, "lr": lr, "grad_norm": norm}.items()}
            self.folder.write_episodes(step, _records(groups))
            row["seconds"] = time.perf_counter() - started
            files.append_line(self.folder.metrics_file, row)
            self.step = step
        self.display.step(row)
        self._health.check_signal(list(updates.values()))

    def _evaluate_and_save(self) -> None:
        step, last = self.step, self.step == self.recipe.steps
        eval_every, save_every = self.recipe.eval.every, self.recipe.checkpoint.every
        if last or (save_every and step % save_every == 0):
            self._save()  # first, so that a kill during a long evaluation costs no step
        due = self._eval_tasks and eval_every and (last or step % eval_every == 0)
        if due and all(row["step"] != step for row in self.folder.evals()):
            self._evaluate()
            if self.folder.best([*self.folder.checkpoints(), step]) == step:
                self._save()
        if step in self.folder.checkpoints():
            self._tidy()

    def _evaluate(self) -> None:
        started = time.perf_counter()
        self._publish()
        tick = self.display.phase("evaluating", len(self._eval_tasks) * self.recipe.eval.samples)
        summary, groups = self.player.evaluate(self._eval_tasks, tick)
        self._health.show_errors(groups)
        row = {"step": self.step, **summary, "seconds": time.perf_counter() - started}
        self.folder.write_episodes(self.step, _records(groups), evaluation=True)
        files.append_line(self.folder.evals_file, row)
        self.display.evaluation(row)

    def _save(self) -> None:
        if self.step and self.step not in self.folder.checkpoints():
            self.display.phase("saving")
            with files.aside(self.folder.checkpoint_path(self.step)) as partial:
                for name, policy in self.policies.items():
                    policy.save(partial / name)

    def _tidy(self) -> None:
        self.folder.prune(self.recipe.checkpoint.keep)
        draw_curve(self.folder)

    def _publish(self) -> None:
        """A resumed run has no cache, so in a deterministic one even frozen policies keep none."""
        for name, policy in self.policies.items():
            if name in self._learners or self.recipe.deterministic:
                policy.sampler.update(self.step if name in self._learners else 0)

    def _roles_of(self, policy: str) -> list[str]:
        return [
            role for role in self.workload.env.cls.roles if self.recipe.policy_of(role) == policy
        ]

    def _tokens_sampled(self) -> int:
        return sum(policy.sampler.tokens_computed for policy in self.policies.values())


def _records(groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [{"group": i, **episode.record()} for i, group in enumerate(groups) for episode in group]
