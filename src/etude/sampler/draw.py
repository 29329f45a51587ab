"""From logits to tokens, by inverse CDF: requests at one node share its distribution."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from etude.core.engines import Sampling
from etude.core.errors import RunError


class Draw(NamedTuple):
    row: int
    sampling: Sampling
    uniform: float


def draw_tokens(logits: Tensor, draws: Sequence[Draw]) -> list[tuple[int, float]]:
    """A token and its log-prob for each draw."""
    alike = defaultdict(list)
    for i, (_, sampling, _) in enumerate(draws):
        alike[sampling.temperature, sampling.top_k, sampling.top_p].append(i)
    results = [(0, 0.0)] * len(draws)
    for (temperature, top_k, top_p), members in alike.items():
        shaped = _shape(logits, temperature, top_k, top_p) if temperature else logits
        logprobs = shaped.log_softmax(-1)
        rows = [draws[i].row for i in members]
        if temperature:
            tokens = _invert(logprobs.exp(), rows, [draws[i].uniform for i in members])
        else:
            tokens = logits.argmax(-1)[rows]
        chosen = logprobs[rows, tokens].tolist()
        if not all(map(math.isfinite, chosen)):
            raise RunError(
                "The model's output is not finite. If it was training, try a lower optimizer.lr; "
                "any checkpoint is whole."
            )
        for i, token, logprob in zip(members, tokens.tolist(), chosen, strict=True):
            results[i] = (token, logprob)
    return results


def _shape(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    if temperature != 1:
        logits = logits / temperature
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ordered = logits.sort(descending=True).values
        probs = ordered.softmax(-1)
        kept = (probs.cumsum(-1) - probs < top_p).sum(-1, keepdim=True).clamp(min=1)
        logits = logits.masked_fill(logits < ordered.gather(-1, kept - 1), -torch.inf)
    return logits


def _invert(probs: Tensor, rows: list[int], uniforms: list[float]) -> Tensor:
    # A CPU sums in order and in double precision by itself; CUDA's parallel sum needs asking.
    cdf = probs.cumsum(-1, dtype=torch.float64 if probs.is_cuda else torch.float32)
    taken = [0] * len(cdf)
    columns = []
    for row in rows:
        columns.append(taken[row])
        taken[row] += 1
    points = cdf.new_zeros(len(cdf), max(taken))
    points[rows, columns] = cdf.new_tensor(uniforms)
    # Strictly below the total, so that a token of probability 0 is never reached.
    points = torch.minimum(points * cdf[:, -1:], cdf[:, -1:] * (1 - 2**-23))
    return torch.searchsorted(cdf, points, right=True)[rows, columns].clamp(max=cdf.shape[1] - 1)
