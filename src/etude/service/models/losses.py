"""Tinker's losses. Each gives a term for every position, and a batch is their sum."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from etude.core.errors import InputError, suggest

RL = ("logprobs", "advantages")


def cross_entropy(new: Tensor, weights: Tensor) -> Tensor:
    return -new * weights


def importance_sampling(new: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -(new - logprobs).exp() * advantages


def ppo(new: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    ratio = (new - logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def cispo(new: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -(new.detach() - logprobs).exp().clamp(low, high) * new * advantages


def stable_reinforce(new: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    """REINFORCE with truncated importance weights, since Tinker does not publish its correction."""
    return cispo(new, logprobs, advantages, 0.0, 2.0)


def dro(new: Tensor, logprobs: Tensor, advantages: Tensor, beta: float) -> Tensor:
    """A prompt's positions are padded with zeros, and must not be pulled to a log-prob of 0."""
    return (
        0.5 * beta * (new - logprobs).square() * _sampled(logprobs, advantages) - new * advantages
    )


def gspo(
    new: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float, **given: Tensor
) -> Tensor:
    """Each position has the sequence's ratio, and its own gradient."""
    mask = given.get("sequence_ratio_mask", _sampled(logprobs, advantages)) != 0
    mean = ((new.detach() - logprobs) * mask).sum() / mask.sum().clamp(min=1)
    return ppo(new, new.detach() - mean, advantages, low, high)


def _sampled(logprobs: Tensor, advantages: Tensor) -> Tensor:
    return (logprobs != 0) | (advantages != 0)


def _clips(low: float, high: float) -> dict[str, float]:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


class Published(NamedTuple):
    function: Callable[..., Tensor]
    needs: tuple[str, ...] = RL
    settings: Mapping[str, float] = {}
    may_have: tuple[str, ...] = ()

    def terms(self, new: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        more = {name: inputs[name] for name in self.may_have if name in inputs}
        return self.function(new, *(inputs[k] for k in self.needs), *self.settings.values(), **more)


LOSSES = {
    "cross_entropy": Published(cross_entropy, ("weights",)),
    "importance_sampling": Published(importance_sampling),
    "ppo": Published(ppo, RL, _clips(0.8, 1.2)),
    "cispo": Published(cispo, RL, _clips(0.0, 4.0)),
    "stable_reinforce": Published(stable_reinforce),
    "dro": Published(dro, RL, {"beta": 0.05}),
    "gspo": Published(gspo, RL, _clips(1 - 3e-4, 1 + 4e-4), ("sequence_ratio_mask",)),
}


def find_loss(name: str, settings: Mapping[str, Any]) -> Published:
    if name not in LOSSES:
        raise InputError(f"There is no loss {name!a:.60}. {suggest(name[:60], LOSSES)}")
    loss = LOSSES[name]
    for key, value in settings.items():
        if key not in loss.settings:
            raise InputError(
                f"{name} has no setting {key!a:.60}. {suggest(key[:60], loss.settings)}"
            )
        if not isinstance(value, float) or not value >= 0:
            raise InputError(f"loss_fn_config: {key} must be a number, and not negative.")
    return loss._replace(settings={**loss.settings, **settings})
