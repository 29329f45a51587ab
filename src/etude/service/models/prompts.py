"""From a user's request to the sampler's, within the limits. It runs in a text worker."""

import json
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from etude.chat.markup import with_markup
from etude.chat.openai import ChatRequest, RequestRefused, TextRequest
from etude.chat.openai_writer import ResponseWriter
from etude.chat.template import ChatTemplate
from etude.chat.translation import ReplyWriter
from etude.core.engines import Request, SamplingParams
from etude.core.errors import InputError
from etude.core.policy import ContextFull
from etude.core.seeds import derive_seed
from etude.service.models.api_calls import ApiRequest
from etude.service.models.requests import RequestLimits, SampleSpec
from etude.service.models.template_limits import template_limits
from etude.service.packed import Packed

MAX_CHARACTERS_PER_TOKEN = 64
"""A text that is too long even at this rate is refused before it is tokenised."""
MIN_TEMPERATURE = 1e-5
"""At this temperature and below, logits could overflow, so sampling is greedy."""


class PreparedCall(NamedTuple):
    """What a model's process needs to serve a request for completions."""

    texts: list[str]
    """Each prompt's, or nothing where no reply needs it."""
    requests: list[Request]
    """As many for each prompt."""
    body: Packed[ChatRequest | TextRequest]
    """Without its prompts and its format."""
    writer: Packed[ReplyWriter]
    is_chat: bool
    is_stream: bool
    prompt_top_k: int | None
    """None unless the prompts are scored too."""


def read_body(
    template: ChatTemplate, request: Packed[ApiRequest], limits: RequestLimits
) -> PreparedCall:
    body, api = request.value
    writer: ReplyWriter = ResponseWriter(body)
    prompt_top_k = None
    try:
        output_format = api.output_format(body) if api else body.output_format()
    except RequestRefused as error:
        raise InputError(str(error)) from None
    if isinstance(body, ChatRequest):
        prompts = [_encode_chat(template, body, limits)]
        max_tokens, top_k = body.token_limit or -1, body.top_logprobs
        if api:  # Agents ask for tens of thousands of tokens, whatever the model.
            count = len(prompts[0][1])
            if count >= limits.context:
                most = limits.context - 1
                raise ContextFull(f"the prompt is too long: {count} tokens > {most} maximum")
            max_tokens = min(max_tokens, limits.context - count)
            writer = api.writer(body, count)
        emptied: dict[str, object] = {"messages": [None] * len(body.messages)}
    else:
        prompts = _encode_texts(template, body, limits)
        max_tokens, top_k = body.max_tokens, body.logprobs or 0
        if body.echo and body.logprobs is not None:
            prompt_top_k = top_k
            limits.check_total(sum(len(tokens) for _, tokens in prompts) * top_k)
        emptied = {"prompt": ""}
    sampling = SamplingParams(
        max_tokens, body.temperature, body.top_k, body.top_p, body.stop_strings, top_logprobs=top_k
    )
    sampling = replace(sampling, format=output_format)
    spec = SampleSpec(None, body.n, sampling, body.seed)
    requests = make_requests(template, spec, [tokens for _, tokens in prompts], limits)
    if isinstance(body, ChatRequest):
        sampling = replace(requests[0].sampling, thinking_budget=body.thinking_token_budget)
        sampling = with_markup(template, sampling, prompts[0][0], "", bool(body.tools))
        requests = [replace(request, sampling=sampling) for request in requests]
    emptied |= {"response_format": {}, "structured_outputs": {}}
    return PreparedCall(
        [text for text, _ in prompts],
        requests,
        Packed(body.model_copy(update=emptied)),
        Packed(writer),
        isinstance(body, ChatRequest),
        body.stream,
        prompt_top_k,
    )


def count_prompt(
    template: ChatTemplate, request: Packed[ApiRequest], limits: RequestLimits
) -> bytes:
    """Returns the response to a request that only counts its prompt's tokens."""
    body, api = request.value
    assert api and isinstance(body, ChatRequest)
    return json.dumps(api.count_body(len(_encode_chat(template, body, limits)[1]))).encode()


def make_requests(
    template: ChatTemplate,
    spec: SampleSpec,
    prompts: Sequence[Sequence[int]],
    limits: RequestLimits,
) -> list[Request]:
    """Returns `spec.count` requests for each prompt, if they are all within the limits."""
    seed = secrets.randbits(62) if spec.seed is None else spec.seed
    temperature = spec.sampling.temperature
    sampling = replace(
        spec.sampling,
        temperature=temperature if temperature > MIN_TEMPERATURE else 0.0,
        top_k=max(spec.sampling.top_k, 0),
        stop_ids=spec.sampling.stop_ids | template.stop_ids,
    )
    requests: list[Request] = []
    for prompt in prompts:
        max_tokens = sampling.max_tokens
        if max_tokens < 0:
            max_tokens = max(limits.context - len(prompt), 1)
        limits.check_sequence(prompt, max_tokens)
        limited = replace(sampling, max_tokens=max_tokens)
        context = array("i", prompt)  # It is unpickled as one object.
        for _ in range(spec.count):
            requests.append(Request(context, limited, derive_seed(seed, len(requests))))
    to_sample = sum(request.sampling.max_tokens for request in requests)
    limits.check_total(sum(map(len, prompts)) + to_sample * (1 + sampling.top_logprobs))
    return requests


def _encode_chat(
    template: ChatTemplate, body: ChatRequest, limits: RequestLimits
) -> tuple[str, list[int]]:
    if any(message.get("images") for message in body.messages):
        raise InputError("Images are not taken here.")
    try:
        with template_limits():
            text = template.render(body.messages, body.tool_schemas)
    except Exception as error:  # A template is a program, and can raise anything.
        message = f"The model's chat template refuses these messages: {error!s:.2000}"
        raise InputError(message) from error
    _check_length(text, limits)
    return text, template.encode(text, ())


def _encode_texts(
    template: ChatTemplate, body: TextRequest, limits: RequestLimits
) -> list[tuple[str, list[int]]]:
    """Stops at the first prompt that passes a limit."""
    for prompt in body.prompts:
        if isinstance(prompt, str):
            _check_length(prompt, limits)
    tokenizer = template.tokenizer
    needs_text = body.echo or body.logprobs is not None
    prompts = []
    total = 0
    for prompt in body.prompts:
        is_text = isinstance(prompt, str)
        tokens = tokenizer.encode_plain(prompt) if is_text else prompt
        limits.check_sequence(tokens, body.max_tokens)
        total += len(tokens) + body.n * body.max_tokens
        limits.check_total(total)
        text = (prompt if is_text else tokenizer.decode(tokens)) if needs_text else ""
        prompts.append((text, tokens))
    return prompts


def _check_length(text: str, limits: RequestLimits) -> None:
    if len(text) > MAX_CHARACTERS_PER_TOKEN * limits.context:
        raise InputError(f"The prompt is over the limit of {limits.context:,} tokens.")
