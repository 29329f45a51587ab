"""A Tinker request for samples, and its response."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from etude.core.engines import Sample, Sampling
from etude.model.source import Source
from etude.service.models.fleet import Fleet
from etude.service.models.orders import Draws, warmth
from etude.service.tinker import bodies, protobuf

NO_TOKEN = (0, -99999.0)
"""How the client knows a place with fewer alternatives than were asked for."""


async def sample(
    fleet: Fleet, user: str, base: Source, adapter: Path | None, body: bodies.Sample
) -> bytes:
    asked = body.sampling_params
    stops: Sequence[str | int] = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
    sampling = Sampling(
        asked.max_tokens or -1,
        warmth(asked.temperature),
        max(asked.top_k, 0),
        asked.top_p,
        tuple(stop for stop in stops if isinstance(stop, str)),
        frozenset(stop for stop in stops if isinstance(stop, int)),
        body.topk_sample_logprobs,
    )
    seed = secrets.randbits(62) if asked.seed is None else asked.seed
    draws = Draws(adapter, body.num_samples, sampling, seed)
    prompt = [token for chunk in body.prompt.chunks for token in chunk.tokens]
    k = body.topk_prompt_logprobs
    scoring = k if k or body.prompt_logprobs else None
    samples, scores = await fleet.call(base, user, "sample", draws, prompt, scoring)
    skipped = max(len(scores) - (body.prompt_logprobs_last_n or len(prompt)), 0)
    scores[:skipped] = [(None, [])] * skipped
    response = protobuf.SampleResponse(
        sequences=[_sequence(own, sampling.alternatives) for own in samples],
        prompt_logprobs=np.array([logprob for logprob, _ in scores], np.float32).tobytes(),
        topk_prompt_logprobs=_top([top for _, top in scores], k),
    )
    return bytes(response.SerializeToString())


def _sequence(sample: Sample, k: int) -> dict[str, object]:
    own = {
        "stop_reason": int(sample.finish == "length"),
        "topk_sampled_logprobs": _top(sample.alternatives, k),
    }
    return _packed(sample.tokens, sample.logprobs, "tokens") | own


def _top(places: Sequence[list[tuple[int, float]]], k: int) -> dict[str, object] | None:
    pairs = [pair for top in places for pair in (top + [NO_TOKEN] * k)[:k]]
    top = _packed([token for token, _ in pairs], [logprob for _, logprob in pairs], "token_ids")
    return top | {"k": k, "length": len(places)} if k else None


def _packed(tokens: list[int], logprobs: list[float], name: str) -> dict[str, object]:
    return {
        name: np.array(tokens, np.int32).tobytes(),
        "logprobs": np.array(logprobs, np.float32).tobytes(),
    }
