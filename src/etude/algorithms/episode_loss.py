"""An episode's whole loss: its policy loss, plus the KL, entropy and value terms."""

from torch import Tensor

from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.losses import Inputs, k2, k3
from etude.core.engines import Loss, Scores


class EpisodeLoss:
    """The function that the learner differentiates. `inputs["weights"]` holds the averaging."""

    def __init__(self, config: AlgorithmConfig, custom: Loss | None = None) -> None:
        """`custom` is a user's function, in place of a built-in policy loss."""
        self.config = config
        self.custom = custom
        self.policy_loss = config.policy_loss()
        self._estimator = config.estimator()
        self._kl = {"k2": k2, "k3": k3}.get(config.kl_estimator) if config.kl_weight else None

    def __call__(self, scores: Scores, inputs: Inputs) -> Tensor:
        config, logprobs = self.config, scores.logprobs
        if self.custom:
            terms = logprobs.new_zeros(logprobs.shape)
        else:
            terms = self.policy_loss.terms(scores, inputs)
        if (penalty := self.policy_loss.penalty(logprobs, inputs)) is not None:
            terms = terms + penalty
        if self._kl:
            terms = terms + config.kl_weight * self._kl(logprobs, inputs["reference_logprobs"])
        if config.entropy_weight:
            terms = terms - config.entropy_weight * scores.entropy
        if "entropy_bonus" in inputs:
            terms = terms - inputs["entropy_bonus"] * scores.entropy
        if self._estimator.has_values:
            assert scores.values is not None
            terms = terms + self._estimator.value_loss(scores.values, inputs)
        total = (terms * inputs["weights"]).sum()
        return total + self.custom(scores, inputs) if self.custom else total

    def needs_only_advantages(self, on_policy: bool) -> bool:
        """Whether every term vanishes for an episode whose advantages do."""
        if self.custom or self._kl or self.config.entropy_weight or self._estimator.has_values:
            return False
        return self.policy_loss.penalty_vanishes(on_policy)
