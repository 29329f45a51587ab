"""An episode's whole loss: its objective and the terms beside it. `weights` holds the averaging."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.objectives import MAX_LOG_RATIO, OBJECTIVES
from etude.core.engines import Loss, Scores

Inputs = Mapping[str, Tensor]


def k2(logprobs: Tensor, reference: Tensor) -> Tensor:
    return (logprobs - reference).square() / 2


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) at each sampled token that is never negative."""
    difference = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return difference.expm1() - difference


@dataclass(frozen=True)
class EpisodeLoss:
    config: AlgorithmConfig
    own: Loss | None = None
    """A user's, in place of a built-in objective."""

    def __call__(self, scores: Scores, inputs: Inputs) -> Tensor:
        config, logprobs = self.config, scores.logprobs
        terms = torch.zeros_like(logprobs) if self.own else self._objective(logprobs, inputs)
        if config.loss == "dppo":
            terms = terms + config.ratio_penalty * (logprobs - self._anchor(logprobs, inputs)) ** 2
        if config.kl_weight and config.kl_estimator != "k1":
            estimate = k2 if config.kl_estimator == "k2" else k3
            terms = terms + config.kl_weight * estimate(logprobs, inputs["reference_logprobs"])
        if config.entropy_weight:
            terms = terms - config.entropy_weight * scores.entropy
        if "entropy_bonus" in inputs:
            terms = terms - inputs["entropy_bonus"] * scores.entropy
        if config.has_values:
            assert scores.values is not None
            terms = terms + config.value_weight * (scores.values - inputs["returns"]).square()
        total = (terms * inputs["weights"]).sum()
        return total + self.own(scores, inputs) if self.own else total

    def needs_only_advantages(self, on_policy: bool) -> bool:
        """Whether every term vanishes for an episode whose advantages do."""
        config = self.config
        others = (
            self.own,
            config.kl_weight and config.kl_estimator != "k1",
            config.entropy_weight,
            config.has_values,
            config.loss == "dppo" and config.ratio_penalty and not on_policy,
        )
        return not any(others)

    @torch.enable_grad()
    def clipped(self, logprobs: Tensor, inputs: Inputs) -> int:
        """How many tokens have an advantage, and yet no gradient from the objective."""
        leaf = logprobs.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(self._objective(leaf, inputs).sum(), leaf)
        return int(((gradient == 0) & (inputs["advantages"] != 0)).sum())

    def _anchor(self, logprobs: Tensor, inputs: Inputs) -> Tensor:
        """Without `old_logprobs`, the weights have not moved since the step began."""
        name = "sampled_logprobs" if self.config.anchor == "sampler" else "old_logprobs"
        return inputs.get(name, logprobs.detach())

    def _objective(self, logprobs: Tensor, inputs: Inputs) -> Tensor:
        config, anchor = self.config, self._anchor(logprobs, inputs)
        terms = OBJECTIVES[config.loss](logprobs, anchor, inputs["advantages"], config)
        if config.anchor == "sampler":
            return terms
        return terms * (anchor - inputs["sampled_logprobs"]).exp().clamp(max=config.max_correction)
