"""Sampling tokens from logits, by inverse CDF. Requests with the same prefix share a row."""

import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from etude.core.engines import SamplingParams
from etude.model.masks import forbidden
from etude.optim import devices
from etude.sampler.guide import Allowed, allowed_next
from etude.sampler.scheduler import RunningRequest, SampledTokens

VOCABULARY_CHUNK = 128


class Draw(NamedTuple):
    """One token to sample: from which row of the logits, how, and with which random number."""

    row: int
    sampling: SamplingParams
    uniform: float


def sample_next(rows: Mapping[RunningRequest, int], logits: Tensor) -> list[SampledTokens]:
    """Sample one token for each request, from its row of the logits."""
    allowed = allowed_next([running.guide for running in rows])
    if any(allowed):  # requests now share a row only if they also have the same mask
        keys = list(zip(rows.values(), allowed, strict=True))
        distinct = {key: row for row, key in enumerate(dict.fromkeys(keys))}
        sources = devices.upload(np.array([row for row, _ in distinct]), logits.device)
        logits = logits.index_select(0, sources)
        restrict(logits, [tokens for _, tokens in distinct])
        rows = {running: distinct[key] for running, key in zip(rows, keys, strict=True)}
    draws = [Draw(row, r.request.sampling, r.rng.random()) for r, row in rows.items()]
    sampled = sample_tokens(logits, draws)
    results = []
    for running, draw, (token, logprob) in zip(rows, draws, sampled, strict=True):
        tops = []
        if draw.sampling.top_logprobs:
            tokens, logprobs = top_logprobs(logits[draw.row][None], draw.sampling)
            tops.append(drop_impossible(tokens[0].tolist(), logprobs[0].tolist()))
        kept = []
        if draw.sampling.reports_candidates:
            ids = candidates(logits[draw.row][None], draw.sampling)[0]
            kept.append(array("i", ids[ids >= 0].tolist()))
        results.append(SampledTokens(running, [token], [logprob], tops, kept))
    return results


def restrict(logits: Tensor, allowed: Sequence[Allowed | None]) -> None:
    """Rule out, in place, the tokens that each row is not allowed."""
    if any(allowed):
        distinct = {tokens: i for i, tokens in enumerate(dict.fromkeys(allowed))}
        bitsets = [tokens.bits if tokens else b"" for tokens in distinct]
        rows = np.array([distinct[tokens] for tokens in allowed])
        logits.masked_fill_(forbidden(bitsets, rows, logits), -torch.inf)


def sample_tokens(logits: Tensor, draws: Sequence[Draw]) -> list[tuple[int, float]]:
    """A token and its log-prob for each draw."""
    by_settings = defaultdict(list)
    for i, (_, sampling, _) in enumerate(draws):
        by_settings[sampling.temperature, sampling.top_k, sampling.top_p].append(i)
    results = [(0, 0.0)] * len(draws)
    for (temperature, _, _), members in by_settings.items():
        own, rows = logits, [draws[i].row for i in members]
        if len(by_settings) > 1:  # or one request's top-p would sort every row of the batch
            distinct = {row: i for i, row in enumerate(dict.fromkeys(rows))}
            own, rows = logits[list(distinct)], [distinct[row] for row in rows]
        probs = process_logits(own, draws[members[0]].sampling).softmax(-1)
        if temperature:
            tokens = _inverse_cdf(probs, rows, [draws[i].uniform for i in members])
        else:
            tokens = own.argmax(-1)[rows]
        logprobs = probs[rows, tokens].log().tolist()
        for i, token, logprob in zip(members, tokens.tolist(), logprobs, strict=True):
            results[i] = (token, logprob)
    return results


def top_logprobs(logits: Tensor, sampling: SamplingParams) -> tuple[Tensor, Tensor]:
    """Each row's likeliest tokens and their log-probs, under the distribution that is sampled."""
    count = min(sampling.top_logprobs, logits.shape[1])
    top = process_logits(logits, sampling).log_softmax(-1).topk(count)
    return top.indices, top.values


def drop_impossible(tokens: Sequence[int], logprobs: Sequence[float]) -> list[tuple[int, float]]:
    """One row of `top_logprobs` as pairs, without those that have been ruled out."""
    return [pair for pair in zip(tokens, logprobs, strict=True) if pair[1] > -math.inf]


def truncates(sampling: SamplingParams) -> bool:
    """Whether top-k or top-p applies. A greedy request has neither."""
    return sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)


def process_logits(logits: Tensor, sampling: SamplingParams) -> Tensor:
    """Apply temperature, top-k and top-p."""
    if truncates(sampling):
        kept, tokens = _truncate(logits, sampling)
        return torch.full_like(logits, -torch.inf).scatter_(-1, tokens, kept)
    return logits if sampling.temperature in (0, 1) else logits / sampling.temperature


def candidates(logits: Tensor, sampling: SamplingParams) -> Tensor:
    """Each row's tokens that top-k and top-p leave, and then -1. With neither, there are none."""
    if not truncates(sampling):
        return logits.new_empty(len(logits), 0, dtype=torch.int32)
    kept, tokens = _truncate(logits, sampling)
    return tokens.int().masked_fill(kept == -torch.inf, -1)


def _truncate(logits: Tensor, sampling: SamplingParams) -> tuple[Tensor, Tensor]:
    """The top-k logits and their tokens, largest first. Those outside top-p are minus infinity."""
    size = logits.shape[-1]
    kept, tokens = logits.topk(sampling.top_k if 0 < sampling.top_k < size else size)
    kept = kept / sampling.temperature
    if sampling.top_p < 1:
        probs = kept.softmax(-1)
        likelier = probs.cumsum(-1) - probs
        kept = kept.masked_fill((likelier >= sampling.top_p) & (likelier > 0), -torch.inf)
    return kept, tokens


def _inverse_cdf(probs: Tensor, rows: list[int], uniforms: list[float]) -> Tensor:
    """Pick a chunk of the vocabulary and then a token in it: one cumulative sum of all is slow."""
    size = probs.shape[1]
    if size % VOCABULARY_CHUNK:
        probs = pad(probs, (0, -size % VOCABULARY_CHUNK))
    chunks = probs.unflatten(1, (-1, VOCABULARY_CHUNK))
    dtype = devices.widest_float(probs.device)
    quantiles = torch.tensor(uniforms, dtype=dtype, device=probs.device)[:, None]
    chunk, quantiles = _find_quantile(chunks.sum(-1)[rows].to(dtype), quantiles)
    token, _ = _find_quantile(chunks[rows, chunk].to(dtype), quantiles)
    return (chunk * VOCABULARY_CHUNK + token).clamp(max=size - 1)


def _find_quantile(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the entry in which the quantile falls, and how far into that entry."""
    cdf = weights.cumsum(-1)
    # Strictly below the total, so that a token of probability 0 is never reached.
    points = quantiles.clamp(0, 1 - torch.finfo(cdf.dtype).eps) * cdf[:, -1:]
    index = torch.searchsorted(cdf, points, right=True).clamp(max=cdf.shape[1] - 1)
    return index[:, 0], 1 - (cdf.gather(1, index) - points) / weights.gather(1, index)
