"""Tinker's losses. Each gives a term for every position, and a batch's loss is their sum.

`new` is the learner's log-probs, and `logprobs` the sampler's, as the client sent them. The
formulas are as Tinker publishes them, so unlike those in `algorithms`, they cap no ratio.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from etude.algorithms.losses import clipped_surrogate
from etude.core.errors import InputError, suggest

RL_INPUTS = ("logprobs", "advantages")


def cross_entropy(new: Tensor, weights: Tensor) -> Tensor:
    return -new * weights


def importance_sampling(new: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -(new - logprobs).exp() * advantages


def ppo(new: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return clipped_surrogate((new - logprobs).exp(), advantages, min(low, high), high)


def cispo(new: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -(new.detach() - logprobs).exp().clamp(low, high) * new * advantages


def stable_reinforce(new: Tensor, logprobs: Tensor, advantages: Tensor) -> Tensor:
    """REINFORCE with truncated importance weights, since Tinker does not publish its correction."""
    return cispo(new, logprobs, advantages, 0.0, 2.0)


def dro(new: Tensor, logprobs: Tensor, advantages: Tensor, beta: float) -> Tensor:
    penalty = 0.5 * beta * (new - logprobs).square() * _is_sampled(logprobs, advantages)
    return penalty - new * advantages


def gspo(
    new: Tensor,
    logprobs: Tensor,
    advantages: Tensor,
    low: float,
    high: float,
    sequence_ratio_mask: Tensor | None = None,
) -> Tensor:
    """PPO in which each position has the whole sequence's ratio, but its own gradient."""
    if sequence_ratio_mask is None:
        mask = _is_sampled(logprobs, advantages)
    else:
        mask = sequence_ratio_mask != 0
    mean_log_ratio = ((new.detach() - logprobs) * mask).sum() / mask.sum().clamp(min=1)
    return ppo(new, new.detach() - mean_log_ratio, advantages, low, high)


def _is_sampled(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """A client pads a prompt's positions with zeros, which are no log-probs to stay close to."""
    return (logprobs != 0) | (advantages != 0)


def _clips(low: float, high: float) -> dict[str, float]:
    return {"clip_low_threshold": low, "clip_high_threshold": high}


class TinkerLoss(NamedTuple):
    """A loss function, with the names of its inputs and its settings in the order it takes them."""

    function: Callable[..., Tensor]
    inputs: tuple[str, ...] = RL_INPUTS
    settings: Mapping[str, float] = {}
    optional_inputs: tuple[str, ...] = ()

    def per_token(self, new: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        required = [inputs[name] for name in self.inputs]
        optional = {name: inputs[name] for name in self.optional_inputs if name in inputs}
        return self.function(new, *required, *self.settings.values(), **optional)


LOSSES = {
    "cross_entropy": TinkerLoss(cross_entropy, ("weights",)),
    "importance_sampling": TinkerLoss(importance_sampling),
    "ppo": TinkerLoss(ppo, RL_INPUTS, _clips(0.8, 1.2)),
    "cispo": TinkerLoss(cispo, RL_INPUTS, _clips(0.0, 4.0)),
    "stable_reinforce": TinkerLoss(stable_reinforce),
    "dro": TinkerLoss(dro, RL_INPUTS, {"beta": 0.05}),
    "gspo": TinkerLoss(gspo, RL_INPUTS, _clips(1 - 3e-4, 1 + 4e-4), ("sequence_ratio_mask",)),
}


def find_loss(name: str, settings: Mapping[str, Any]) -> TinkerLoss:
    if name not in LOSSES:
        raise InputError(f"There is no loss {name!a:.60}. {suggest(name[:60], LOSSES)}")
    loss = LOSSES[name]
    for key, value in settings.items():
        if key not in loss.settings:
            hint = suggest(key[:60], loss.settings)
            raise InputError(f"{name} has no setting {key!a:.60}. {hint}")
        if not isinstance(value, float) or not value >= 0:
            raise InputError(f"loss_fn_config: {key} must be a number, and not negative.")
    return loss._replace(settings={**loss.settings, **settings})
