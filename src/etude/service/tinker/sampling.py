"""Serves a Tinker request for samples, and encodes its response."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from etude.core.engines import Branch, Sample, SamplingParams
from etude.core.errors import InputError
from etude.model.source import Source
from etude.service.models.manager import ModelManager
from etude.service.models.requests import SampleSpec
from etude.service.tinker import bodies
from etude.service.tinker import messages_pb2 as proto

NO_TOKEN = (0, -99999.0)
"""Pads a position that has fewer top log-probs than were asked for."""


async def sample(
    models: ModelManager, user: str, base: Source, adapter: Path | None, body: bodies.SampleBody
) -> bytes:
    params = body.sampling_params
    stops: Sequence[Any] = [params.stop] if isinstance(params.stop, str) else params.stop or []
    sampling = SamplingParams(
        params.max_tokens or -1,
        params.temperature,
        params.top_k,
        params.top_p,
        tuple(stop for stop in stops if isinstance(stop, str)),
        frozenset(stop for stop in stops if isinstance(stop, int)),
        body.topk_sample_logprobs,
    )
    spec = SampleSpec(adapter, body.num_samples, sampling, params.seed)
    prompt = [token for chunk in body.prompt.chunks for token in chunk.tokens]
    top_k = body.topk_prompt_logprobs
    prompt_top_k = top_k if top_k or body.prompt_logprobs else None
    samples, scores = await models.call(base, user, "sample", spec, prompt, prompt_top_k)
    skipped = max(len(scores) - (body.prompt_logprobs_last_n or len(prompt)), 0)
    scores[:skipped] = [(None, [])] * skipped
    target_logprobs = None
    if targets := body.target_prompt_logprobs:
        ids = np.array(targets.data, np.int64)
        rows = _rows(targets, len(prompt))
        wanted = ids >= 0
        logprobs = np.zeros(len(ids), np.float32)
        if wanted.any():
            branch = Branch(prompt, (rows[wanted] + 1).tolist(), labels=ids[wanted].tolist())
            logprobs[wanted] = await models.call(base, user, "score_labels", adapter, branch)
        target_logprobs = _tensor_like(targets, logprobs)
    response = proto.SampleResponse(
        sequences=[_sequence(sample, sampling.top_logprobs) for sample in samples],
        prompt_logprobs=_pack([logprob for logprob, _ in scores], np.float32),
        topk_prompt_logprobs=_top_logprobs([top for _, top in scores], top_k),
        target_prompt_logprobs=target_logprobs,
    )
    return bytes(response.SerializeToString())


def _rows(targets: bodies.TargetTensor, prompt_length: int) -> NDArray[np.int64]:
    """The row of each of the tensor's listed values."""
    height, width = targets.shape
    count = len(targets.data)
    if height != prompt_length - 1:
        raise InputError(f"target_prompt_logprobs must have {prompt_length - 1} rows.")
    starts = targets.sparse_crow_indices
    if starts is None:
        if count != height * width:
            raise InputError("target_prompt_logprobs does not fill its shape.")
        return np.arange(height).repeat(width)
    ascends = len(starts) == height + 1 and starts == sorted(starts) and starts[0] == 0
    if not ascends or not starts[-1] == count == len(targets.sparse_col_indices or []):
        raise InputError("The sparse rows of target_prompt_logprobs do not add up.")
    return np.arange(height).repeat(np.diff(starts))


def _tensor_like(targets: bodies.TargetTensor, logprobs: NDArray[np.float32]) -> dict[str, Any]:
    """A tensor of log-probs with the targets' shape and layout."""
    tensor = {"dtype": proto.FLOAT32, "shape": targets.shape}
    if targets.sparse_crow_indices is None:
        return {**tensor, "dense": logprobs.tobytes()}
    sparse = {
        "values": logprobs.tobytes(),
        "crow_indices": _pack(targets.sparse_crow_indices, np.int64),
        "col_indices": _pack(targets.sparse_col_indices or [], np.int64),
    }
    return {**tensor, "sparse_csr": sparse}


def _sequence(sample: Sample, top_k: int) -> dict[str, Any]:
    return {
        "stop_reason": "LENGTH" if sample.finish == "length" else "STOP",
        "tokens": _pack(sample.tokens, np.int32),
        "logprobs": _pack(sample.logprobs, np.float32),
        "topk_sampled_logprobs": _top_logprobs(sample.top_logprobs, top_k),
    }


def _top_logprobs(positions: Sequence[list[tuple[int, float]]], k: int) -> dict[str, Any] | None:
    if not k:
        return None
    pairs = [pair for top in positions for pair in (top + [NO_TOKEN] * k)[:k]]
    return {
        "token_ids": _pack([token for token, _ in pairs], np.int32),
        "logprobs": _pack([logprob for _, logprob in pairs], np.float32),
        "k": k,
        "length": len(positions),
    }


def _pack(values: Sequence[Any], dtype: Any) -> bytes:
    return np.array(values, dtype).tobytes()
