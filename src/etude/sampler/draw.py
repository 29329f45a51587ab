"""From logits to tokens, by inverse CDF: requests at one node share its distribution."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from etude.core.engines import Sampling
from etude.core.errors import RunError

RUN = 128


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
        probs = shaped.softmax(-1)
        rows = [draws[i].row for i in members]
        if temperature:
            tokens = _invert(probs, rows, [draws[i].uniform for i in members])
        else:
            tokens = logits.argmax(-1)[rows]
        chosen = probs[rows, tokens].log().tolist()
        if not all(map(math.isfinite, chosen)):
            raise RunError(
                "The model's output is not finite. If it was training, try a lower optimizer.lr; "
                "any checkpoint is whole."
            )
        for i, token, logprob in zip(members, tokens.tolist(), chosen, strict=True):
            results[i] = (token, logprob)
    return results


def likeliest(logits: Tensor, sampling: Sampling) -> list[tuple[int, float]]:
    """Of one row, under the distribution that it is drawn from."""
    if sampling.temperature:
        logits = _shape(logits[None], sampling.temperature, sampling.top_k, sampling.top_p)[0]
    top = logits.log_softmax(-1).topk(min(sampling.alternatives, len(logits)))
    pairs = zip(top.indices.tolist(), top.values.tolist(), strict=True)
    return [(token, logprob) for token, logprob in pairs if logprob > -math.inf]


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
    """First a run of the vocabulary, then a token in it: one running sum over it all is slow."""
    size = probs.shape[1]
    runs = (pad(probs, (0, -size % RUN)) if size % RUN else probs).unflatten(1, (-1, RUN))
    exact = torch.float32 if probs.is_mps else torch.float64
    shares = torch.tensor(uniforms, dtype=exact, device=probs.device)[:, None]
    run, shares = _find(runs.sum(-1)[rows].to(exact), shares)
    token, _ = _find(runs[rows, run].to(exact), shares)
    return (run * RUN + token).clamp(max=size - 1)


def _find(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the entry in which that share of the total falls, and how far into it."""
    cdf = weights.cumsum(-1)
    # Strictly below the total, so that a token of probability 0 is never reached.
    points = shares.clamp(0, 1 - torch.finfo(cdf.dtype).eps) * cdf[:, -1:]
    index = torch.searchsorted(cdf, points, right=True).clamp(max=cdf.shape[1] - 1)
    return index[:, 0], 1 - (cdf.gather(1, index) - points) / weights.gather(1, index)
