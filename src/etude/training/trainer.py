"""One policy's share of a step: from scored groups to new weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from etude.algorithms.custom import CustomAdvantage, CustomLoss, Function
from etude.algorithms.estimators import entropy_bonus, is_pass_fail, is_stuck
from etude.algorithms.losses import EpisodeLoss
from etude.algorithms.traces import Trace, minibatches, traces_of, weigh
from etude.core.engines import ForwardOutput, Learner
from etude.core.episode import Group
from etude.core.seeds import derive_seed
from etude.training.config import Recipe
from etude.training.metrics import mean
from etude.training.train_metrics import TrainMetrics


@dataclass
class Trainer:
    recipe: Recipe
    learner: Learner
    roles: Sequence[str]
    teacher: Learner | None
    own: Mapping[str, Function]

    def __post_init__(self) -> None:
        config, own = self.recipe.algorithm, self.own
        self._loss = EpisodeLoss(config, CustomLoss(own["loss"]) if "loss" in own else None)
        self._estimator = (
            CustomAdvantage(own["advantage"]) if "advantage" in own else config.estimator()
        )

    def learn(
        self,
        played: Sequence[Group],
        kept: Sequence[Group],
        step: int,
        lr: float,
        before_update: Callable[[], None],
    ) -> dict[str, Any]:
        """Train on `kept`, and return the policy's metrics."""
        config, temperature = self.recipe.algorithm, self.recipe.temperature
        report = TrainMetrics(played, self.roles, self._loss, version=step - 1)
        groups = self._credit(kept)
        on_policy = config.epochs * config.minibatches == 1 and not report.metrics["staleness_max"]
        skips = self._loss.needs_only_advantages(on_policy)
        needed = [t for g in groups for t in g if t.turns and (not skips or t.has_gradient)]
        if config.anchor == "learner" and (
            config.epochs * config.minibatches > 1 or self._loss.custom
        ):
            self._score(self.learner, [t for t in needed if "old_logprobs" not in t.inputs], "old")
        if config.compares:
            sides = [
                traces_of(g, r, config) for g in played for r in self.roles if r in g[0].rewards
            ]
            report.metrics["stuck"] = mean(is_stuck(g, self.recipe.rollout.solved) for g in sides)
        first_played = {id(episode) for group in played for episode in group}
        retried = (trace for g in groups for trace in g if id(trace.episode) not in first_played)
        report.metrics["tokens_flat"] += sum(trace.length for trace in retried)
        report.note_traces([trace for group in groups for trace in group if trace.turns], needed)
        chosen = set(map(id, needed))
        for trace in (trace for group in groups for trace in group):
            trace.mark_turns(id(trace) in chosen, credited=not config.is_sft)
        for epoch in range(config.epochs):
            seed = derive_seed(self.recipe.seed, "minibatches", step, epoch)
            for minibatch in minibatches(groups, config.minibatches, seed):
                weighed = weigh(minibatch, config.aggregation, self.recipe.rollout.max_tokens)
                # With no gradient there is no step: momentum alone would move the weights.
                if traces := [trace for trace in weighed if id(trace) in chosen]:
                    data = [trace.datum() for trace in traces]
                    result = self.learner.forward_backward(data, temperature, self._loss)
                    before_update()
                    report.note_update(traces, result, self.learner.step(lr), epoch)
        return report.finish() | {"lr": lr}

    def _credit(self, kept: Sequence[Group]) -> list[list[Trace]]:
        """Each role's traces, group by group, with their advantages. Roles are never compared."""
        config, rollout, groups = self.recipe.algorithm, self.recipe.rollout, []
        for role in self.roles:
            of_role = [traces_of(g, role, config) for g in kept if role in g[0].rewards]
            traces = [trace for group in of_role for trace in group]
            spoken = [trace for trace in traces if trace.turns]
            for trace in spoken if config.length_penalty else ():
                trace.charge_length(config.length_penalty, config.length_free, rollout.max_tokens)
            if config.kl_weight:
                self._score(self.learner, spoken, "reference")
            if self.teacher:
                self._score(self.teacher, spoken, "teacher")
            if config.has_values:
                values = self._score(self.learner, spoken, "old").values
                for trace, estimates in zip(spoken, values, strict=True):
                    trace.put("old_values", estimates)
            for trace, advantages in zip(traces, list(self._estimator(of_role)), strict=True):
                trace.put("advantages", advantages)
            if is_pass_fail(of_role, rollout.solved):
                for group in of_role:
                    if bonus := entropy_bonus(group, config, rollout.solved):
                        for trace in group:
                            trace.put("entropy_bonus", bonus)
            groups += of_role
        return groups

    def _score(self, scorer: Learner, traces: Sequence[Trace], whose: str) -> ForwardOutput:
        data = [trace.datum() for trace in traces]
        result = scorer.forward(data, self.recipe.temperature, reference=whose == "reference")
        for trace, logprobs in zip(traces, result.logprobs, strict=True):
            trace.put(f"{whose}_logprobs", logprobs)
        return result
