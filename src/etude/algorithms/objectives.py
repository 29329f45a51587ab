"""Policy objectives: a loss for each token, from its log-prob, its anchor's and its advantage."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from etude.algorithms.config import AlgorithmConfig

Objective = Callable[[Tensor, Tensor, Tensor, AlgorithmConfig], Tensor]

ICEPOP_FLOOR = 1e-5
"""An episode with any ratio below this is dropped whole."""
MAX_LOG_RATIO = 30.0
"""An infinite ratio would make even a masked token's gradient NaN."""


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def _clipped(ratio: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    rising = ratio.clamp(max=1 + config.clip_high)
    falling = ratio.clamp(1 - config.clip, config.dual_clip or math.inf)
    return -advantages * torch.where(advantages > 0, rising, falling)


def clip(logp: Tensor, anchor: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    return _clipped(_ratio(logp - anchor), advantages, config)


def gspo(logp: Tensor, anchor: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    """The episode's ratio, with each token's own gradient, so advantages may differ by turn."""
    episode = (logp - anchor).mean().detach()
    return _clipped(_ratio(episode + (logp - logp.detach())), advantages, config)


def cispo(logp: Tensor, anchor: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    weight = _ratio(logp - anchor).detach().clamp(config.ratio_min, config.ratio_max)
    return -weight * advantages * logp


def importance(logp: Tensor, anchor: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    return -_ratio(logp - anchor) * advantages


def icepop(logp: Tensor, anchor: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    ratio = _ratio(logp - anchor)
    kept = (ratio >= config.ratio_min) & (ratio <= config.ratio_max) & (ratio.min() >= ICEPOP_FLOOR)
    return -ratio * advantages * kept


def dppo(logp: Tensor, anchor: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    kept = (logp.exp() - anchor.exp()) * advantages.sign() <= config.max_shift
    return -_ratio(logp - anchor) * advantages * kept


def cross_entropy(
    logp: Tensor, anchor: Tensor, advantages: Tensor, config: AlgorithmConfig
) -> Tensor:
    return -logp


OBJECTIVES: dict[str, Objective] = {
    objective.__name__: objective
    for objective in (clip, gspo, cispo, importance, icepop, dppo, cross_entropy)
}
