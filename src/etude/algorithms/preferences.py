"""Losses on preferences: DPO and its variants, KTO, and a reward model's.

A comparison is one episode with a branch for each reply, so its prompt is computed once and its
loss is a function of that episode alone. `inputs["chosen"]` is 1 on the chosen reply's tokens, and
0 on the rejected one's.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from etude.algorithms.losses import Inputs, PolicyLoss, register_loss
from etude.core.engines import Scores
from etude.core.task import RowKind

if TYPE_CHECKING:
    from torch import Tensor


def logistic_loss(margin: Tensor) -> Tensor:
    """-log sigmoid(margin): the Bradley-Terry model's loss."""
    return (-margin).logaddexp(margin.new_zeros(()))


class PreferenceLoss(PolicyLoss):
    """A loss on the rewards that the model gives an episode's chosen and rejected replies."""

    learns_from: ClassVar[RowKind] = "pairs"

    def rewards(self, scores: Scores, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The chosen reply's reward, and the rejected one's. A reply that is absent has 0."""
        raise NotImplementedError

    def compare(self, chosen: Tensor, rejected: Tensor, inputs: Inputs) -> Tensor:
        """The episode's loss, from those rewards."""
        raise NotImplementedError

    def terms(self, scores: Scores, inputs: Inputs) -> Tensor:
        return self.compare(*self.rewards(scores, inputs), inputs).expand(len(scores.logprobs))


@register_loss("dpo")
class DpoLoss(PreferenceLoss):
    """A reply's reward is `beta` times its log-ratio to the reference."""

    per_token: ClassVar[bool] = False
    """Whether a reply's log-ratio is its tokens' mean, and not their sum."""

    beta: float = Field(0.1, gt=0)
    """The scale of a reply's log-ratio to the reference. A higher one keeps the policy nearer."""

    def rewards(self, scores: Scores, inputs: Inputs) -> tuple[Tensor, Tensor]:
        log_ratios = scores.logprobs - inputs["reference_logprobs"]

        def reward(mask: Tensor) -> Tensor:
            total = self.beta * (log_ratios * mask).sum()
            return total / mask.sum() if self.per_token else total

        return reward(inputs["chosen"]), reward(1 - inputs["chosen"])

    def compare(self, chosen: Tensor, rejected: Tensor, inputs: Inputs) -> Tensor:
        return logistic_loss(chosen - rejected)


@register_loss("dpo_norm")
class LengthNormalisedDpoLoss(DpoLoss):
    """DPO on mean log-ratios, so that a long reply counts for no more than a short one."""

    per_token = True

    beta: float = 5.0


@register_loss("ipo")
class IpoLoss(DpoLoss):
    """Regresses the gap between the mean log-ratios on 1 / (2 beta)."""

    per_token = True

    def compare(self, chosen: Tensor, rejected: Tensor, inputs: Inputs) -> Tensor:
        return ((chosen - rejected - 0.5) / self.beta).square()


@register_loss("kto")
class KtoLoss(DpoLoss):
    """Measures each reply against `inputs["baseline_kl"]`, so it needs no second reply."""

    learns_from = "labels"

    desirable_weight: float = Field(1.0, gt=0)
    """The weight of a good reply's loss in `kto`."""
    undesirable_weight: float = Field(1.0, gt=0)
    """The weight of a bad one's."""

    def compare(self, chosen: Tensor, rejected: Tensor, inputs: Inputs) -> Tensor:
        baseline = self.beta * inputs["baseline_kl"][0]
        has_good, has_bad = inputs["chosen"].max(), 1 - inputs["chosen"].min()
        good = has_good * self.desirable_weight * (baseline - chosen).sigmoid()
        bad = has_bad * self.undesirable_weight * (rejected - baseline).sigmoid()
        return (good + bad) / (has_good + has_bad)


@register_loss("reward")
class RewardModelLoss(PreferenceLoss):
    """A reply's reward is the score head's output at the end of its conversation."""

    classifies = True

    center_weight: float = Field(0.0, ge=0)
    """The weight of a pair's squared total score, which centres a reward model's scores on 0."""

    def rewards(self, scores: Scores, inputs: Inputs) -> tuple[Tensor, Tensor]:
        assert scores.values is not None
        chosen, rejected = scores.values
        return chosen, rejected

    def compare(self, chosen: Tensor, rejected: Tensor, inputs: Inputs) -> Tensor:
        loss = logistic_loss(chosen - rejected - inputs["margin"][0])
        return loss + self.center_weight * (chosen + rejected).square()
