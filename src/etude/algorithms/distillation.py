"""Distillation on more than the sampled token: the KL over the likeliest tokens at each place.

All other tokens are lumped into one, so the loss is a true KL, and never above the whole one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from etude.algorithms.losses import Inputs, PolicyLoss, register_loss
from etude.core.engines import Scores

if TYPE_CHECKING:
    from torch import Tensor

MIN_TAIL = 1e-7
"""Below this, what the likeliest tokens leave over is float32's rounding."""


def lumped_kl(logp: Tensor, logq: Tensor) -> Tensor:
    """KL(p, q) at each place [T], from some tokens' log-probs [T, k] and what those leave over."""
    p_tail, q_tail = (-each.logsumexp(-1).clamp(max=-MIN_TAIL).expm1() for each in (logp, logq))
    return (logp.exp() * (logp - logq)).sum(-1) + p_tail * (p_tail.log() - q_tail.log())


class TopKLoss(PolicyLoss):
    """A KL over the `top_k` tokens of the side that it weighs by, which hold most of it."""

    forward: ClassVar[bool]
    """Whether that side is the teacher."""

    top_k: int = Field(32, ge=1, le=1024)
    """How many of the likeliest tokens `forward_kl` and `reverse_kl` compare at each place."""

    def terms(self, scores: Scores, inputs: Inputs) -> Tensor:
        if "teacher_top_logprobs" not in inputs:  # its teacher had no hint
            return 0 * scores.logprobs
        assert scores.top_logprobs is not None
        student, teacher = scores.top_logprobs, inputs["teacher_top_logprobs"]
        return lumped_kl(teacher, student) if self.forward else lumped_kl(student, teacher)


@register_loss("forward_kl")
class ForwardKlLoss(TopKLoss):
    """KL(teacher, student): the student covers all that the teacher might say."""

    forward = True


@register_loss("reverse_kl")
class ReverseKlLoss(TopKLoss):
    """KL(student, teacher): the student says nothing that the teacher would not."""

    forward = False
