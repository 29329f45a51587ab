"""A Tinker request for samples, and its response."""

import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from etude.core.engines import Branch, Sample, SamplingParams
from etude.core.errors import InputError
from etude.model.source import Source
from etude.service.models.manager import ModelManager
from etude.service.models.requests import Draws, clamp_temperature
from etude.service.tinker import bodies, protobuf

NO_TOKEN = (0, -99999.0)
"""How the client knows a place with fewer alternatives than were asked for."""


async def sample(
    fleet: ModelManager, user: str, base: Source, adapter: Path | None, body: bodies.SampleBody
) -> bytes:
    asked = body.sampling_params
    stops: Sequence[str | int] = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
    sampling = SamplingParams(
        asked.max_tokens or -1,
        clamp_temperature(asked.temperature),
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
        sequences=[_sequence(own, sampling.top_logprobs) for own in samples],
        prompt_logprobs=np.array([logprob for logprob, _ in scores], np.float32).tobytes(),
        topk_prompt_logprobs=_top([top for _, top in scores], k),
    )
    if targets := body.target_prompt_logprobs:
        ids, rows = np.array(targets.data, np.int64), _rows(targets, len(prompt))
        logprobs, wanted = np.zeros(len(ids), np.float32), ids >= 0
        if wanted.any():
            branch = Branch(prompt, (rows[wanted] + 1).tolist(), labels=ids[wanted].tolist())
            logprobs[wanted] = await fleet.call(base, user, "score_labels", adapter, branch)
        response.MergeFrom(protobuf.SampleResponse(target_prompt_logprobs=_like(targets, logprobs)))
    return bytes(response.SerializeToString())


def _rows(targets: bodies.Targets, prompt_length: int) -> NDArray[np.int64]:
    """The row of each of the tensor's listed values."""
    (height, width), count = targets.shape, len(targets.data)
    if height != prompt_length - 1:
        raise InputError(f"target_prompt_logprobs must have {prompt_length - 1} rows.")
    starts, columns = targets.sparse_crow_indices, targets.sparse_col_indices or []
    if starts is None:
        if count != height * width:
            raise InputError("target_prompt_logprobs does not fill its shape.")
        return np.arange(height).repeat(width)
    ascends = len(starts) == height + 1 and starts == sorted(starts) and starts[0] == 0
    if not ascends or not starts[-1] == count == len(columns):
        raise InputError("The sparse rows of target_prompt_logprobs do not add up.")
    return np.arange(height).repeat(np.diff(starts))


def _like(targets: bodies.Targets, logprobs: NDArray[np.float32]) -> dict[str, object]:
    """A tensor of log-probs with the targets' shape and layout."""
    tensor = {"dtype": protobuf.FLOAT32, "shape": targets.shape}
    if targets.sparse_crow_indices is None:
        return {**tensor, "dense": logprobs.tobytes()}
    sparse = {
        "values": logprobs.tobytes(),
        "crow_indices": np.array(targets.sparse_crow_indices, np.int64).tobytes(),
        "col_indices": np.array(targets.sparse_col_indices or [], np.int64).tobytes(),
    }
    return {**tensor, "sparse_csr": sparse}


def _sequence(sample: Sample, k: int) -> dict[str, object]:
    own = {
        "stop_reason": int(sample.finish == "length"),
        "topk_sampled_logprobs": _top(sample.top_logprobs, k),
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
