"""Training one policy on a batch: its advantages, its updates, and the metrics of both."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from etude.algorithms.custom import CustomAdvantage, CustomLoss, Function
from etude.algorithms.episode_loss import EpisodeLoss
from etude.algorithms.estimators import differ
from etude.algorithms.groups import (
    entropy_bonus,
    is_pass_fail,
    is_stuck,
    traces_differ,
    traces_of,
    usable,
)
from etude.algorithms.losses import Inputs, RatioLoss, k3
from etude.algorithms.traces import Trace, minibatches, share_prompt_routes, weigh
from etude.core.engines import ForwardOutput, Learner
from etude.core.episode import Group
from etude.core.seeds import derive_seed
from etude.training.config import Recipe
from etude.training.metrics import mean
from etude.training.preferences import ReferenceScorer, RowFigures, figures_of, summarise_figures
from etude.training.rollout_queue import RolloutBatch
from etude.training.teachers import Teachers

Groups = list[list[Trace]]


@dataclass
class Trainer:
    recipe: Recipe
    policy: str
    learner: Learner
    roles: Sequence[str]
    """The roles that the policy plays."""
    teachers: Teachers | None
    reference: ReferenceScorer | None
    """For a loss on preferences."""
    custom: Mapping[str, Function]
    """The user's own "loss" or "advantage"."""

    def __post_init__(self) -> None:
        config, custom = self.recipe.algorithm, self.custom
        self._loss = EpisodeLoss(config, CustomLoss(custom["loss"]) if "loss" in custom else None)
        self._estimator = (
            CustomAdvantage(custom["advantage"]) if "advantage" in custom else config.estimator()
        )

    def compute_advantages(self, batch: RolloutBatch) -> Groups:
        """Each role's traces, group by group, with their advantages. Roles are never compared."""
        config, rollout = self.recipe.algorithm, self.recipe.rollout
        all_groups = []
        for role in self.roles:
            played = [group for group in batch.kept if role in group[0].rewards]
            groups = [traces_of(group, role, config) for group in played]
            traces = [trace for group in groups for trace in group]
            share_prompt_routes(traces)
            self._add_inputs([trace for trace in traces if trace.turns])
            if self.teachers:
                self.teachers.add_inputs(groups, [batch.tasks[id(group)] for group in played])
            for trace, advantages in zip(traces, list(self._estimator(groups)), strict=True):
                trace.put("advantages", advantages)
            if is_pass_fail(groups, rollout.solved):
                for group in groups:
                    if bonus := entropy_bonus(group, config, rollout.solved):
                        for trace in group:
                            trace.put("entropy_bonus", bonus)
            all_groups += groups
        return all_groups

    def train(
        self, batch: RolloutBatch, groups: Groups, before_update: Callable[[], None]
    ) -> dict[str, Any]:
        """Take the batch's optimiser steps, and return the policy's metrics."""
        recipe, config = self.recipe, self.recipe.algorithm
        lr = recipe.rate(batch.step, self.policy)
        metrics = TrainMetrics(batch, self.roles, self._loss, recipe.rollout.solved)
        traces = [trace for group in groups for trace in group]
        needed = self._select(traces, is_stale=bool(metrics.row["staleness_max"]))
        metrics.add_traces(traces, needed)
        needed_ids = set(map(id, needed))
        for trace in traces:
            trace.mark_turns(id(trace) in needed_ids, credited=not config.is_offline)

        for epoch in range(config.epochs):
            seed = derive_seed(recipe.seed, "minibatches", batch.step, epoch)
            for minibatch in minibatches(groups, config.minibatches, seed):
                weighed = weigh(minibatch, config.aggregation, recipe.rollout.max_tokens)
                trained = [trace for trace in weighed if id(trace) in needed_ids]
                if not trained:  # with no gradient, momentum alone would move the weights
                    continue
                data = [trace.datum() for trace in trained]
                output = self.learner.forward_backward(data, recipe.temperature, self._loss)
                before_update()
                metrics.add_update(trained, output, self.learner.step(lr), epoch)

        row = metrics.finish()
        if row["logprob_gap"] is None:
            row["logprob_gap"] = batch.probed_gaps.get(self.policy)
        return row | {"lr": lr}

    def _add_inputs(self, traces: Sequence[Trace]) -> None:
        """Give the traces what the estimator and the loss read, beside their rewards."""
        config = self.recipe.algorithm
        if config.length_penalty:
            max_tokens = self.recipe.rollout.max_tokens
            for trace in traces:
                trace.charge_length(config.length_penalty, config.length_free, max_tokens)
        if config.kl_weight:
            self._score(traces, "reference")
        if self.reference:
            self.reference.add_inputs(traces, self.policy)
        if config.has_values:
            values = self._score(traces, "old").values
            for trace, estimates in zip(traces, values, strict=True):
                trace.put("old_values", estimates)

    def _select(self, traces: Sequence[Trace], is_stale: bool) -> list[Trace]:
        """The traces that have a gradient, with their old log-probs if the loss will need them."""
        config = self.recipe.algorithm
        updates = config.epochs * config.minibatches
        needed = [trace for trace in traces if trace.turns]
        if self._loss.needs_only_advantages(updates == 1 and not is_stale):
            needed = [trace for trace in needed if trace.has_gradient]
        if config.anchor == "learner" and (updates > 1 or self._loss.custom):
            self._score([t for t in needed if "old_logprobs" not in t.inputs], "old")
        return needed

    def _score(self, traces: Sequence[Trace], name: str) -> ForwardOutput:
        """Store the learner's or its reference's log-probs in each trace, as `NAME_logprobs`."""
        data = [trace.datum(replays=name == "old") for trace in traces]
        output = self.learner.forward(data, self.recipe.temperature, reference=name == "reference")
        for trace, logprobs in zip(traces, output.logprobs, strict=True):
            trace.put(f"{name}_logprobs", logprobs)
        return output


class TrainMetrics:
    """Gathers one policy's metrics as it trains on a batch. docs/runs.md describes each key."""

    def __init__(
        self, batch: RolloutBatch, roles: Sequence[str], loss: EpisodeLoss, solved: float
    ) -> None:
        self._loss = loss
        self._config = loss.config
        self._version = batch.step - 1
        self._first_played = {id(episode) for group in batch.groups for episode in group}
        sides = [(g, role) for g in batch.groups for role in roles if role in g[0].rewards]
        traces, usable_groups = [], []
        for group, role in sides:
            of_group = [Trace.of(episode, role) for episode in group]
            traces += of_group
            usable_groups.append([t for t in of_group if usable(t.episode, role, self._config)])
        versions = (trace.versions for trace in traces)
        ages = [self._version - int(each.min()) for each in versions if len(each)]
        self.row: dict[str, Any] = {
            "tokens_flat": sum(trace.length for trace in traces),
            "tokens_skipped": 0,
            "tokens_computed": 0,
            "no_signal": self._no_signal(sides, usable_groups),
            # From every sampled token: the learner sees only groups that disagree, a biased sample.
            "entropy": _mean(-t.inputs["sampled_logprobs"] for t in traces if t.inputs),
            "staleness": mean(ages),
            "staleness_max": max(ages, default=0),
        }
        if self._config.compares:
            self.row["stuck"] = mean(is_stuck(group, solved) for group in usable_groups)
        self._losses: list[float] = []
        self._grad_norms: list[float] = []
        self._initial_logprobs: list[tuple[Trace, NDArray[np.float32]]] = []
        """The learner's log-probs before the step's first update."""
        self._figures: list[RowFigures] = []
        self._clipped_tokens = 0
        self._checked_tokens = 0
        self._expert_tokens: list[NDArray[np.int64]] = []

    def add_traces(self, traces: Sequence[Trace], needed: Sequence[Trace]) -> None:
        """`needed` are those of the kept `traces` that the learner will compute."""
        row = self.row
        retried = (trace for trace in traces if id(trace.episode) not in self._first_played)
        row["tokens_flat"] += sum(trace.length for trace in retried)
        row["tokens_skipped"] = row["tokens_flat"] - sum(trace.length for trace in needed)
        self._initial_logprobs = [
            (trace, trace.inputs["old_logprobs"])
            for trace in needed
            if "old_logprobs" in trace.inputs
        ]
        inputs = [trace.inputs for trace in traces if trace.turns]
        if self._config.distils:
            taught = [each for each in inputs if "teacher_logprobs" in each]
            row["teacher_kl"] = _mean(i["sampled_logprobs"] - i["teacher_logprobs"] for i in taught)
            if self._config.teaches_itself:
                row["hinted"] = len(taught) / len(inputs) if inputs else None
                row["no_signal"] = 1.0 - (row["hinted"] or 0.0)
        if inputs and "baseline_kl" in inputs[0]:
            row["baseline_kl"] = float(inputs[0]["baseline_kl"][0])
        if self._config.has_values:
            row["value_error"] = _mean((i["old_values"] - i["returns"]) ** 2 for i in inputs)

    def add_update(
        self, traces: Sequence[Trace], output: ForwardOutput, grad_norm: float, epoch: int
    ) -> None:
        if not self._initial_logprobs:
            self._initial_logprobs = list(zip(traces, output.logprobs, strict=True))
        self._losses.append(output.loss)
        self._grad_norms.append(grad_norm)
        if epoch == 0:
            self.row["tokens_computed"] += output.tokens_computed
            if self._config.prefers:
                self._figures += figures_of(traces, output, self._config)
            if output.expert_tokens is not None:
                self._expert_tokens.append(output.expert_tokens)
        if not self._loss.custom and isinstance(self._loss.policy_loss, RatioLoss):
            for trace, logprobs in zip(traces, output.logprobs, strict=True):
                inputs = {name: torch.from_numpy(values) for name, values in trace.inputs.items()}
                self._clipped_tokens += count_clipped(
                    self._loss, torch.from_numpy(logprobs), inputs
                )
                self._checked_tokens += trace.size

    def finish(self) -> dict[str, Any]:
        gaps = [
            (np.abs(logprobs - trace.inputs["sampled_logprobs"]), trace.versions == self._version)
            for trace, logprobs in self._initial_logprobs
            if "sampled_logprobs" in trace.inputs
        ]
        metrics = self.row | {
            "logprob_gap": _mean(gap[fresh] for gap, fresh in gaps),
            "drift": _mean(gap[~fresh] for gap, fresh in gaps),
            "clipped": self._clipped_tokens / self._checked_tokens
            if self._checked_tokens
            else None,
            "loss": mean(self._losses),
            "grad_norm": mean(self._grad_norms) or 0.0,
        }
        if self._config.kl_weight:
            pairs = (
                (logprobs, t.inputs["reference_logprobs"]) for t, logprobs in self._initial_logprobs
            )
            metrics["kl"] = _mean(k3(*map(torch.from_numpy, pair)).numpy() for pair in pairs)
        if self._config.prefers:
            metrics |= summarise_figures(self._figures)
        if self._expert_tokens:
            routed = np.sum(self._expert_tokens, axis=0)
            load = (routed.max(1) / np.maximum(routed.mean(1), 1e-9)).tolist()
            metrics |= {"expert_load": load, "expert_load_max": max(load)}
            metrics["experts_idle"] = float((routed == 0).mean())
        return metrics

    def _no_signal(self, sides: Sequence[tuple[Group, str]], usable_groups: Groups) -> float | None:
        config = self._config
        if config.compares or config.refill:
            return mean(not traces_differ(group, config) for group in usable_groups)
        rewards = [e.rewards[role] for group, role in sides for e in group]
        return float(config.rewarded and not differ([r for r in rewards if r is not None]))


@torch.enable_grad()
def count_clipped(loss: EpisodeLoss, logprobs: torch.Tensor, inputs: Inputs) -> int:
    """How many tokens have an advantage, and yet no gradient from the policy loss."""
    leaf = logprobs.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss.policy_loss(leaf, inputs).sum(), leaf)
    return int(((gradient == 0) & (inputs["advantages"] != 0)).sum())


def _mean(arrays: Iterable[NDArray[Any]]) -> float | None:
    joined = np.concatenate([np.empty(0), *arrays])
    return float(joined.mean()) if len(joined) else None
