"""Losses: pure functions of one episode's arrays. Normalisation is already in `weights`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from etude.core.engines import Scores


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) at each sampled token that is never negative."""
    difference = reference - logprobs
    return difference.expm1() - difference


@dataclass(frozen=True)
class ClippedLoss:
    """PPO's clipped objective, anchored on the sampler's log-probs, with an optional KL penalty."""

    clip: float
    kl: float = 0.0

    def __call__(self, scores: Scores, inputs: Mapping[str, Tensor]) -> Tensor:
        ratio = (scores.logprobs - inputs["sampled_logprobs"]).exp()
        clipped = ratio.clamp(1 - self.clip, 1 + self.clip)
        loss = -torch.minimum(ratio * inputs["advantages"], clipped * inputs["advantages"])
        if self.kl:
            loss = loss + self.kl * k3(scores.logprobs, inputs["reference_logprobs"])
        return (loss * inputs["weights"]).sum()
