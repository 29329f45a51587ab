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
    samples, scores = await fleet.call(
        base, user, "sample", draws, prompt, bool(body.prompt_logprobs)
    )
    logprobs = np.array(scores, np.float32)
    logprobs[: -(body.prompt_logprobs_last_n or len(prompt))] = np.nan
    sequences = [_sequence(own, sampling.alternatives) for own in samples]
    response = protobuf.SampleResponse(sequences=sequences, prompt_logprobs=logprobs.tobytes())
    return bytes(response.SerializeToString())


def _sequence(sample: Sample, k: int) -> dict[str, object]:
    sequence = {
        "stop_reason": int(sample.finish == "length"),
        **_packed(sample.tokens, sample.logprobs, "tokens"),
    }
    if k:
        pairs = [pair for top in sample.alternatives for pair in (top + [NO_TOKEN] * k)[:k]]
        top = _packed([token for token, _ in pairs], [logprob for _, logprob in pairs], "token_ids")
        sequence["topk_sampled_logprobs"] = top | {"k": k, "length": len(sample.tokens)}
    return sequence


def _packed(tokens: list[int], logprobs: list[float], name: str) -> dict[str, object]:
    return {
        name: np.array(tokens, np.int32).tobytes(),
        "logprobs": np.array(logprobs, np.float32).tobytes(),
    }
