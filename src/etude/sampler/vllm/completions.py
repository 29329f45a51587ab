"""Asking vLLM to continue a reply, and reading its tokens, candidates and routes."""

import io
import shlex
from array import array
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from etude.core.engines import Request, Sample
from etude.core.errors import InputError, RunError
from etude.sampler import budget
from etude.sampler.budget import Decode
from etude.sampler.vllm import dev_api
from etude.sampler.vllm.server import VllmServer
from etude.sampler.vllm.spec import GRAMMAR_FLAGS

CUT_LOGPROB = -9999.0
"""What vLLM gives a token that top-k or top-p has removed."""


def check_request(server: VllmServer, request: Request) -> None:
    sampling = request.sampling
    if request.images:
        raise InputError("vLLM is not given images. Set sampler.backend = 'builtin'.")
    if sampling.format and not server.takes_grammars:
        raise InputError(
            f"For an output format, start the vLLM server with {shlex.join(GRAMMAR_FLAGS)}."
        )
    if sampling.reports_routes and not server.reports_routes:
        raise InputError("This vLLM server reports no routes. Set rollout.router_replay = false.")
    if sampling.reports_candidates and not 0 < sampling.top_k <= server.spec.reports.top_k:
        raise InputError(
            f"This vLLM server was not started to report candidates at top_k = {sampling.top_k}."
        )
    request.check(server.spec.max_context, server.spec.vocabulary)


def continuation(
    server: VllmServer, model: str, request: Request, sample: Sample, grammar: str = ""
) -> tuple[str, dict[str, Any]]:
    """The route and the body that ask for the rest of a reply."""
    sampling, prompt = request.sampling, [*request.context, *sample.tokens]
    params: dict[str, Any] = {
        "max_tokens": sampling.max_tokens - len(sample.tokens),
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "stop": sampling.stop[: server.max_stops],  # the client finds the rest
        "stop_token_ids": sorted(sampling.stop_ids),
        "ignore_eos": True,
        "skip_special_tokens": False,
        "logprobs": 0,
    }
    if grammar:
        params["structured_outputs"] = {"grammar": grammar}
    if server.reports_routes:  # it reports them to every request
        start = request.routes_from + (0 if sample.routes is None else len(sample.routes))
        params["routed_experts_prompt_start"] = (
            start if sampling.reports_routes else len(prompt) - 1
        )
    if server.reports_masks:  # it then refuses a request that is greedy, or that has no top-k
        params["top_k"] = sampling.top_k or server.spec.vocabulary
        if not sampling.temperature:
            params |= {"temperature": 1.0, "top_k": 1}
        if sampling.reports_candidates:
            body = {"model": model, "token_ids": prompt, "sampling_params": params}
            return dev_api.GENERATE, body
    elif sampling.reports_candidates:
        params["logprobs"] = server.spec.logprobs_for(sampling.top_k)
    ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    return "/v1/completions", {"model": model, "prompt": prompt, **params, **ids}


def extend(server: VllmServer, request: Request, sample: Sample, choice: dict[str, Any]) -> None:
    """Add a choice's tokens to the reply. One that was aborted may have none."""
    if not (tokens := choice.get("token_ids")):
        return
    sampling, logprobs = request.sampling, choice["logprobs"]
    sample.tokens += tokens
    if "content" in logprobs:
        sample.logprobs += [entry["logprob"] for entry in logprobs["content"]]
        sample.candidates += (array("i", ids) for ids in choice["sampling_mask"] or ())
    else:
        sample.logprobs += logprobs["token_logprobs"]
        if sampling.reports_candidates:
            sample.candidates += map(_kept, logprobs["top_logprobs"])
    if sampling.reports_candidates and len(sample.candidates) != len(sample.tokens):
        raise RunError("vLLM did not report the candidates of every token that it sampled.")
    if sampling.reports_routes:
        _extend_routes(server, request, sample, choice.get("routed_experts"))


def within_budget(request: Request, sample: Sample, version: int, decode: Decode) -> Request:
    """The request, up to where its thought may have to be closed. One that is due is closed."""
    sampling, length = request.sampling, len(sample.tokens)
    due = budget.first_due(sampling)
    if due is None or sample.forced:
        return request
    if length >= due and budget.is_overdue(sampling, sample.tokens, decode):
        _close_thought(request, sample, version)
    elif length < due or budget.may_open(sampling, sample.tokens, decode):
        return replace(request, sampling=replace(sampling, max_tokens=max(due, length + 1)))
    return request


def cut_at_stop(request: Request, sample: Sample, start: int, decode: Decode) -> None:
    """End the reply at its first stop. The server would miss a string across an update."""
    sampling = request.sampling
    back = max((len(stop.encode()) + 2 for stop in sampling.stop), default=0)
    for end in range(start + 1, len(sample.tokens) + 1):
        tail = decode(sample.tokens[max(end - back, 0) : end]) if back else ""
        if sample.tokens[end - 1] in sampling.stop_ids or any(s in tail for s in sampling.stop):
            _truncate(request, sample, end)
            sample.finish = "stop"
            return


def _close_thought(request: Request, sample: Sample, version: int) -> None:
    """Add the tokens that a spent thinking budget forces."""
    forced = request.sampling.markup.forced
    sample.forced = len(sample.tokens), len(sample.tokens) + len(forced)
    sample.tokens += forced
    sample.logprobs += [0.0] * len(forced)
    sample.versions += [version] * len(forced)
    if request.sampling.reports_candidates:
        sample.candidates += (array("i", [token]) for token in forced)


def _truncate(request: Request, sample: Sample, length: int) -> None:
    for values in (sample.tokens, sample.logprobs, sample.versions, sample.candidates):
        del values[length:]
    if sample.routes is not None:
        sample.routes = sample.routes[: _routed_tokens(request, sample)]


def _kept(top_logprobs: dict[str, float]) -> Sequence[int]:
    tokens = (token for token, logprob in top_logprobs.items() if logprob > CUT_LOGPROB)
    return array("i", [int(token.removeprefix("token_id:")) for token in tokens])


def _routed_tokens(request: Request, sample: Sample) -> int:
    return len(request.context) + len(sample.tokens) - 1 - request.routes_from


def _extend_routes(server: VllmServer, request: Request, sample: Sample, text: str | None) -> None:
    layers = list(server.spec.expert_layers)
    if text:
        routes = np.load(io.BytesIO(b64decode(text)), allow_pickle=False).astype(np.int16)
        if routes.shape[1] > len(layers):  # a dense layer has a row of zeros
            routes = routes[:, layers]
        earlier = [] if sample.routes is None else [sample.routes]
        sample.routes = np.concatenate([*earlier, routes])
    wanted = _routed_tokens(request, sample), len(layers)
    if sample.routes is None or sample.routes.shape[:2] != wanted:
        raise RunError(
            "vLLM did not report a route for every token and layer of experts. Set "
            "rollout.router_replay = false."
        )
