"""From logits to tokens, by inverse CDF: requests at one node share its distribution."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from etude.core.engines import SamplingParams
from etude.optim import devices
from etude.sampler.request import RunningRequest, SampledTokens

RUN = 128


class Draw(NamedTuple):
    row: int
    sampling: SamplingParams
    uniform: float


def draw_next(rows: Mapping[RunningRequest, int], logits: Tensor) -> list[SampledTokens]:
    """One token for each request, from its row of the logits."""
    draws = [Draw(row, one.request.sampling, one.random.random()) for one, row in rows.items()]
    results = []
    for owner, draw, (token, logprob) in zip(rows, draws, draw_tokens(logits, draws), strict=True):
        top_logprobs = []
        if draw.sampling.top_logprobs:
            tokens, logprobs = likeliest(logits[draw.row][None], draw.sampling)
            top_logprobs.append(possible(tokens[0].tolist(), logprobs[0].tolist()))
        results.append(SampledTokens(owner, [token], [logprob], top_logprobs))
    return results


def draw_tokens(logits: Tensor, draws: Sequence[Draw]) -> list[tuple[int, float]]:
    """A token and its log-prob for each draw."""
    alike = defaultdict(list)
    for i, (_, sampling, _) in enumerate(draws):
        alike[sampling.temperature, sampling.top_k, sampling.top_p].append(i)
    results = [(0, 0.0)] * len(draws)
    for (temperature, _, _), members in alike.items():
        probs = shaped(logits, draws[members[0]].sampling).softmax(-1)
        rows = [draws[i].row for i in members]
        if temperature:
            tokens = _invert(probs, rows, [draws[i].uniform for i in members])
        else:
            tokens = logits.argmax(-1)[rows]
        chosen = probs[rows, tokens].log().tolist()
        for i, token, logprob in zip(members, tokens.tolist(), chosen, strict=True):
            results[i] = (token, logprob)
    return results


def likeliest(logits: Tensor, sampling: SamplingParams) -> tuple[Tensor, Tensor]:
    """Each row's alternatives and their log-probs, under the distribution that is drawn from."""
    top = shaped(logits, sampling).log_softmax(-1).topk(min(sampling.top_logprobs, logits.shape[1]))
    return top.indices, top.values


def possible(tokens: Sequence[int], logprobs: Sequence[float]) -> list[tuple[int, float]]:
    """One row of `likeliest`, without what top-k or top-p has ruled out."""
    return [pair for pair in zip(tokens, logprobs, strict=True) if pair[1] > -math.inf]


def shaped(logits: Tensor, sampling: SamplingParams) -> Tensor:
    """After temperature, top-k and top-p. Greedy requests have none of them."""
    temperature, top_k, top_p = sampling.temperature, sampling.top_k, sampling.top_p
    if not temperature:
        return logits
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
    exact = devices.widest_float(probs.device)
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
