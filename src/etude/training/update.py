"""One policy's share of a step: from scored groups to a gathered gradient, and what it showed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from etude.algorithms.batch import build_batch
from etude.algorithms.losses import ClippedLoss, k3
from etude.core.engines import Learner
from etude.core.episode import Group
from etude.training.config import Recipe
from etude.training.metrics import mean


def gather_gradient(
    learner: Learner, groups: Sequence[Group], roles: Sequence[str], recipe: Recipe
) -> dict[str, Any]:
    """The policy's metrics. `tokens_computed` is 0 if there was nothing to learn from."""
    algorithm, temperature = recipe.algorithm, recipe.rollout.temperature
    batch = build_batch(groups, roles, algorithm)
    turns = [turn for group in groups for e in group for turn in e.turns if turn.role in roles]
    metrics: dict[str, Any] = {
        "tokens_flat": batch.tokens_flat,
        "tokens_skipped": batch.tokens_skipped,
        "tokens_computed": 0,
        "no_signal": 1 - batch.groups_with_signal / batch.groups,
        # From every sampled token: the learner sees only groups that disagree, which would bias it.
        "entropy": mean(-logprob for turn in turns for logprob in turn.logprobs),
        "loss": 0.0,
        "logprob_gap": None,
    }
    if not (data := batch.data):
        return metrics
    if algorithm.kl:
        reference = learner.forward(data, temperature, reference=True).logprobs
        data = [
            replace(datum, inputs={**datum.inputs, "reference_logprobs": logprobs})
            for datum, logprobs in zip(data, reference, strict=True)
        ]
    result = learner.forward_backward(data, temperature, ClippedLoss(algorithm.clip, algorithm.kl))
    learned = np.concatenate(result.logprobs)
    sampled = np.concatenate([datum.inputs["sampled_logprobs"] for datum in data])
    metrics["tokens_computed"], metrics["loss"] = result.tokens_computed, result.loss
    metrics["logprob_gap"] = float(np.abs(learned - sampled).mean())
    if algorithm.kl:
        pair = map(torch.from_numpy, (learned, np.concatenate(reference)))
        metrics["kl"] = k3(*pair).mean().item()
    return metrics
