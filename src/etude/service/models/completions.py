"""Requests for samples, from either API, on a model's event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from etude.chat.openai import ChatRequest
from etude.chat.template import ChatTemplate
from etude.core.engines import Request, Sample, SamplingParams
from etude.core.errors import InputError
from etude.core.seeds import derive_seed
from etude.service.models.batches import Limits
from etude.service.models.choices import CompletionChoice
from etude.service.models.multi_lora import MultiLoraScheduler
from etude.service.models.requests import Completion, Draws, Scored

PIECE_SECONDS = 0.05
CHARACTERS_A_TOKEN = 64
"""A text longer than this allows is refused before it is tokenised."""

Score = Callable[[Path | None, list[int], int], Awaitable[list[Scored]]]


class CompletionHandler:
    def __init__(
        self,
        lanes: MultiLoraScheduler,
        limits: Limits,
        template_of: Callable[[Path | None], ChatTemplate],
        score: Score,
        wake: Callable[[], None],
    ) -> None:
        self._lanes, self._limits, self._score, self._wake = lanes, limits, score, wake
        self._template_of = lru_cache(8)(template_of)

    async def sample(
        self, draws: Draws, prompt: list[int], top_logprobs: int | None
    ) -> tuple[list[Sample], list[Scored]]:
        """Unless `alternatives` is None, the prompt is scored too."""
        requests = self._requests(draws, [prompt], self._template(draws.adapter))
        samples, done = self._submit(draws.adapter, requests)
        await done
        if top_logprobs is None:
            return samples, []
        return samples, await self._score(draws.adapter, prompt, top_logprobs)

    async def complete(
        self, send: Callable[..., Awaitable[Any]], order: Completion
    ) -> tuple[list[dict[str, Any]], dict[str, int]]:
        """Each choice's last piece, and the usage."""
        draws, template = order.draws, self._template(order.draws.adapter)
        chat = order.prompts if isinstance(order.prompts, ChatRequest) else None
        texts, contexts = zip(*self._prompts(order, template), strict=True)
        requests = self._requests(draws, contexts, template)
        echoes: list[Any] = [[] if order.echo else None] * len(contexts)
        if order.echo and order.logprobs:
            self._limits.check_total(
                sum(map(len, contexts)) * (count := draws.sampling.top_logprobs)
            )
            echoes = [await self._score(draws.adapter, context, count) for context in contexts]
        samples, done = self._submit(draws.adapter, requests)
        choices = [
            CompletionChoice(
                i,
                template,
                r.sampling,
                contexts[k],
                sample,
                order.logprobs,
                chat,
                texts[k],
                echoes[k],
            )
            for i, (r, sample) in enumerate(zip(requests, samples, strict=True))
            for k in [i // draws.count]
        ]
        try:
            while (
                order.stream is not None
                and not (await asyncio.wait([done], timeout=PIECE_SECONDS))[0]
            ):
                if pieces := [piece for c in choices if (piece := c.piece(last=False))]:
                    await send("pieces", order.stream, pieces)
            await done
        finally:
            done.cancel()
        read, written = sum(map(len, contexts)), sum(len(sample.tokens) for sample in samples)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        return [choice.piece(last=True) or {} for choice in choices], usage

    def _template(self, adapter: Path | None) -> ChatTemplate:
        """A job's checkpoint has the one that it was trained with."""
        own = adapter is not None and (adapter / "tokenizer_config.json").exists()
        return self._template_of(adapter if own else None)

    def _prompts(self, order: Completion, template: ChatTemplate) -> list[tuple[str, list[int]]]:
        if isinstance(chat := order.prompts, ChatRequest):
            if any(message.get("images") for message in chat.messages):
                raise InputError("Images are not taken here.")
            try:
                text = template.render(chat.messages, chat.tools)
            except Exception as error:  # a template is a program, and can raise anything
                raise InputError(
                    f"The model's chat template refuses these messages: {error}"
                ) from error
            return [(text, template.encode(self._short(text), ()))]
        found = []
        for prompt in chat:
            tokens = (
                template.tokenizer.encode_plain(self._short(prompt))
                if isinstance(prompt, str)
                else prompt
            )
            found.append(
                (prompt if isinstance(prompt, str) else template.tokenizer.decode(tokens), tokens)
            )
        return found

    def _short(self, text: str) -> str:
        if len(text) > CHARACTERS_A_TOKEN * self._limits.context:
            raise InputError(f"The prompt is over the limit of {self._limits.context:,} tokens.")
        return text

    def _requests(
        self, draws: Draws, prompts: Sequence[list[int]], template: ChatTemplate
    ) -> list[Request]:
        requests: list[Request] = []
        for prompt in prompts:
            asked = draws.sampling.max_tokens
            most = max(self._limits.context - len(prompt), 1) if asked < 0 else asked
            self._limits.check(prompt, most)
            stop_ids = draws.sampling.stop_ids | template.stop_ids
            sampling: SamplingParams = replace(draws.sampling, max_tokens=most, stop_ids=stop_ids)
            places = range(len(requests), len(requests) + draws.count)
            requests += [Request(prompt, sampling, derive_seed(draws.seed, i)) for i in places]
        written = sum(request.sampling.max_tokens for request in requests)
        self._limits.check_total(
            sum(map(len, prompts)) + written * (1 + draws.sampling.top_logprobs)
        )
        return requests

    def _submit(
        self, adapter: Path | None, requests: Sequence[Request]
    ) -> tuple[list[Sample], asyncio.Future[None]]:
        if not requests[0].sampling.max_tokens:
            return [Sample() for _ in requests], asyncio.ensure_future(asyncio.sleep(0))
        samples, done = self._lanes.submit(adapter, requests)
        self._wake()
        return samples, asyncio.wrap_future(done)
