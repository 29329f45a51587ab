"""Policy losses, and the estimates of KL that may be added to one.

A policy loss is a class. Its fields are the `[algorithm]` keys that it reads. docs/algorithms.md
says how to add one. Reading a recipe imports this module, so it uses only a tensor's own methods
and never imports torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, Field

from etude.core.engines import Scores
from etude.core.settings import Settings
from etude.core.task import RowKind

if TYPE_CHECKING:
    from torch import Tensor

Inputs = Mapping[str, "Tensor"]

MAX_LOG_RATIO = 30.0
"""An infinite ratio would make even a masked token's gradient NaN."""
ICEPOP_FLOOR = 1e-5
"""An episode with any ratio below this is dropped whole."""


class PolicyLoss(Settings):
    """The base of every built-in loss."""

    learns_from: ClassVar[RowKind] = "tasks"
    classifies: ClassVar[bool] = False
    """It reads a score head's `values`, and no log-probs."""

    @classmethod
    def implied_defaults(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        """The defaults that follow from keys which the recipe sets."""
        return {}

    def __call__(self, logprobs: Tensor, inputs: Inputs) -> Tensor:
        """Each token's loss. It must vanish where the token's advantage does."""
        raise NotImplementedError

    def terms(self, scores: Scores, inputs: Inputs) -> Tensor:
        """The same. A loss that reads more than the log-probs overrides this in its place."""
        return self(scores.logprobs, inputs)

    def penalty(self, logprobs: Tensor, inputs: Inputs) -> Tensor | None:
        """A further term for each token, which applies whatever the advantage."""
        return None

    def penalty_vanishes(self, on_policy: bool) -> bool:
        """Whether `penalty` is sure to be 0, so that episodes with no advantage can be skipped."""
        return type(self).penalty is PolicyLoss.penalty


LOSSES: dict[str, type[PolicyLoss]] = {}
L = TypeVar("L", bound=type[PolicyLoss])


def register_loss(name: str) -> Callable[[L], L]:
    """A class decorator that makes a loss available as `algorithm.loss = name`."""

    def register(loss: L) -> L:
        LOSSES[name] = loss
        return loss

    return register


def safe_exp(log_ratio: Tensor) -> Tensor:
    """A probability ratio from its logarithm, capped so that it stays finite."""
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, low: float, high: float, dual_clip: float = math.inf
) -> Tensor:
    """PPO's loss for each token. `dual_clip` caps the ratio where the advantage is negative."""
    rising = ratio.clamp(max=high)
    falling = ratio.clamp(low, dual_clip)
    return -advantages * rising.where(advantages > 0, falling)


class RatioLoss(PolicyLoss):
    """A loss on the ratio of each token's probability to an anchor's."""

    anchor: Literal["sampler", "learner"] = "sampler"
    """What a ratio is taken over: the sampler's probability, or the learner's before the step."""
    max_correction: float = Field(2.0, ge=1)
    """With the learner as anchor, the cap on its ratio to the sampler, which weighs each token."""

    def objective(self, logp: Tensor, anchor: Tensor, advantages: Tensor) -> Tensor:
        """Each token's loss, from its log-prob, the anchor's log-prob and its advantage."""
        raise NotImplementedError

    def __call__(self, logprobs: Tensor, inputs: Inputs) -> Tensor:
        anchor = self.anchor_logprobs(logprobs, inputs)
        terms = self.objective(logprobs, anchor, inputs["advantages"])
        if self.anchor == "sampler":
            return terms
        return terms * (anchor - inputs["sampled_logprobs"]).exp().clamp(max=self.max_correction)

    def anchor_logprobs(self, logprobs: Tensor, inputs: Inputs) -> Tensor:
        name = "sampled_logprobs" if self.anchor == "sampler" else "old_logprobs"
        # Without `old_logprobs`, the weights have not moved since the step began.
        return inputs.get(name, logprobs.detach())


def _check_dual_clip(value: float) -> float:
    if 0 < value <= 1:
        raise ValueError("algorithm.dual_clip must be above 1, or 0 to turn it off.")
    return value


@register_loss("clip")
class ClipLoss(RatioLoss):
    """PPO's clipped surrogate, with a dual clip."""

    clip: float = Field(0.2, gt=0, le=1)
    """A token with a negative advantage has no gradient once its ratio is below 1 - clip."""
    clip_high: float = Field(0.2, gt=0)
    """One with a positive advantage has none above 1 + clip_high. By default, `clip`."""
    dual_clip: Annotated[float, AfterValidator(_check_dual_clip)] = Field(3.0, ge=0)
    """One with a negative advantage has none above this either. 0 turns that off."""

    @classmethod
    def implied_defaults(cls, table: Mapping[str, Any]) -> dict[str, Any]:
        return {"clip_high": table["clip"]} if "clip" in table else {}

    def objective(self, logp: Tensor, anchor: Tensor, advantages: Tensor) -> Tensor:
        return self.clipped(safe_exp(logp - anchor), advantages)

    def clipped(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        low, high = 1 - self.clip, 1 + self.clip_high
        return clipped_surrogate(ratio, advantages, low, high, self.dual_clip or math.inf)


@register_loss("gspo")
class GspoLoss(ClipLoss):
    """Clips the episode's ratio. Each token keeps its own gradient, so advantages may vary."""

    anchor: Literal["sampler", "learner"] = "learner"
    clip: float = 3e-4
    clip_high: float = 4e-4

    def objective(self, logp: Tensor, anchor: Tensor, advantages: Tensor) -> Tensor:
        episode = (logp - anchor).mean().detach()
        return self.clipped(safe_exp(episode + (logp - logp.detach())), advantages)


class BandLoss(RatioLoss):
    """A loss that treats ratios outside a band differently."""

    ratio_min: float = Field(0.0, ge=0, lt=1)
    """The low end of the band that `cispo` clips ratios to, and that `icepop` keeps."""
    ratio_max: float = Field(5.0, gt=1)
    """Its high end."""


@register_loss("cispo")
class CispoLoss(BandLoss):
    """Clips the importance weight and not the update, so every token keeps a gradient."""

    def objective(self, logp: Tensor, anchor: Tensor, advantages: Tensor) -> Tensor:
        weight = safe_exp(logp - anchor).detach().clamp(self.ratio_min, self.ratio_max)
        return -weight * advantages * logp


@register_loss("importance")
class ImportanceLoss(RatioLoss):
    """The importance-sampled policy gradient, with no clip."""

    def objective(self, logp: Tensor, anchor: Tensor, advantages: Tensor) -> Tensor:
        return -safe_exp(logp - anchor) * advantages


@register_loss("icepop")
class IcepopLoss(BandLoss):
    """Masks the tokens whose ratio is outside the band."""

    ratio_min: float = 0.5

    def objective(self, logp: Tensor, anchor: Tensor, advantages: Tensor) -> Tensor:
        ratio = safe_exp(logp - anchor)
        mask = (ratio >= self.ratio_min) & (ratio <= self.ratio_max) & (ratio.min() >= ICEPOP_FLOOR)
        return -ratio * advantages * mask


@register_loss("dppo")
class DppoLoss(RatioLoss):
    """Masks the tokens whose probability has moved too far, and penalises the log-ratio."""

    max_shift: float = Field(0.2, gt=0, le=1)
    """`dppo` drops a token whose probability has moved this far its advantage's way."""
    ratio_penalty: float = Field(1e-3, ge=0)
    """The weight of `dppo`'s squared log-ratio."""

    def objective(self, logp: Tensor, anchor: Tensor, advantages: Tensor) -> Tensor:
        mask = (logp.exp() - anchor.exp()) * advantages.sign() <= self.max_shift
        return -safe_exp(logp - anchor) * advantages * mask

    def penalty(self, logprobs: Tensor, inputs: Inputs) -> Tensor:
        return self.ratio_penalty * (logprobs - self.anchor_logprobs(logprobs, inputs)) ** 2

    def penalty_vanishes(self, on_policy: bool) -> bool:
        return on_policy or not self.ratio_penalty


@register_loss("cross_entropy")
class CrossEntropyLoss(PolicyLoss):
    learns_from = "chats"

    def __call__(self, logprobs: Tensor, inputs: Inputs) -> Tensor:
        return -logprobs


def k2(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) at each sampled token: half the squared log-ratio."""
    return (logprobs - reference).square() / 2


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) at each sampled token that is never negative."""
    difference = (reference - logprobs).clamp(max=MAX_LOG_RATIO)
    return difference.expm1() - difference
