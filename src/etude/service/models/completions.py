"""Serves the sampling requests of every API, on the event loop of a model's process.

It only passes things on: text is the text workers' to handle, and tokens the main thread's.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from etude.chat.openai_writer import Usage, count_usage
from etude.core.engines import Request, Sample
from etude.core.errors import InputError
from etude.core.formats import FormatFailed
from etude.sampler.guide import Grammars
from etude.service.models.api_calls import ApiRequest, ReplyChunk, write_reply
from etude.service.models.choices import (
    ChatChoice,
    CompletionChoice,
    TextChoice,
    count_values,
    update_choices,
)
from etude.service.models.prompts import PreparedCall, count_prompt, make_requests, read_body
from etude.service.models.requests import PromptLogprob, RequestLimits, SampleSpec
from etude.service.models.scheduling import ModelScheduler
from etude.service.models.text_pool import TextPool
from etude.service.packed import CHUNK_VALUES, Packed, chunks, pack_list

T = TypeVar("T")

STREAM_INTERVAL_SECONDS = 0.05
FOREGROUND_BYTES = 64 << 10
"""Work on more than this goes to a background worker."""


@dataclass(frozen=True)
class CompletionHandler:
    scheduler: ModelScheduler
    texts: TextPool
    limits: RequestLimits
    score_prompt: Callable[[str, Path | None, list[int], int], Awaitable[list[PromptLogprob]]]
    grammars: Grammars
    _compiling: dict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))

    async def sample(
        self, user: str, spec: SampleSpec, prompt: Sequence[int], prompt_top_k: int | None
    ) -> tuple[list[Packed[list[Sample]]], list[Packed[list[PromptLogprob]]]]:
        """Serves a Tinker request. The prompt is scored too, unless `prompt_top_k` is None."""
        adapter = spec.adapter
        requests = await self.texts.call(user, adapter, make_requests, spec, [prompt], self.limits)
        samples, done = self._submit(user, adapter, requests)
        await done
        scores = await self._score(user, adapter, prompt, prompt_top_k)
        return await pack_list(samples, count_values), scores

    async def complete(
        self,
        send: Callable[[int, ReplyChunk], Awaitable[Any]],
        user: str,
        request: Packed[ApiRequest],
        adapter: Path | None,
        stream_id: int,
    ) -> ReplyChunk:
        """Serves a request for completions. Returns what has not been streamed through `send`."""
        try:
            call = await self._run(user, adapter, request.size, read_body, request, self.limits)
            if (sampling := call.requests[0].sampling).format:
                # Here, one at a time for a user, so that the main thread finds it compiled.
                async with self._compiling[user]:
                    await asyncio.to_thread(self.grammars.prepare, sampling)
            return await self._complete(send, user, call, adapter, stream_id)
        except FormatFailed as error:
            raise InputError(str(error)) from None

    async def _complete(
        self,
        send: Callable[[int, ReplyChunk], Awaitable[Any]],
        user: str,
        call: PreparedCall,
        adapter: Path | None,
        stream_id: int,
    ) -> ReplyChunk:
        contexts = [r.context for r in call.requests[:: len(call.requests) // len(call.texts)]]
        scores = [await self._score(user, adapter, c, call.prompt_top_k) for c in contexts]
        samples, done = self._submit(user, adapter, call.requests)
        choices = _choices(call, samples, scores)
        try:
            while call.is_stream:
                await asyncio.wait([done], timeout=STREAM_INTERVAL_SECONDS)
                if done.done():
                    break
                grown = [choice for choice in choices if choice.has_news]
                if chunk := await self._write(user, adapter, call, grown, None):
                    call = call._replace(writer=chunk.writer)
                    await send(stream_id, chunk)
            await done
        finally:
            done.cancel()
        usage = count_usage(sum(map(len, contexts)), sum(len(sample.tokens) for sample in samples))
        last = await self._write(user, adapter, call, choices, usage)
        assert last
        return last

    async def count_tokens(
        self, user: str, request: Packed[ApiRequest], adapter: Path | None
    ) -> bytes:
        return await self._run(user, adapter, request.size, count_prompt, request, self.limits)

    async def _run(
        self,
        user: str,
        adapter: Path | None,
        size: int,
        function: Callable[..., T],
        *arguments: Any,
    ) -> T:
        """Has a text worker call a function that works on `size` bytes."""
        is_large = size > FOREGROUND_BYTES
        return await self.texts.call(user, adapter, function, *arguments, in_background=is_large)

    async def _score(
        self, user: str, adapter: Path | None, prompt: Sequence[int], top_k: int | None
    ) -> list[Packed[list[PromptLogprob]]]:
        if top_k is None:
            return []
        scores = await self.score_prompt(user, adapter, list(prompt), top_k)
        return await pack_list(scores, lambda score: 4 + 4 * len(score[1]))

    async def _write(
        self,
        user: str,
        adapter: Path | None,
        call: PreparedCall,
        choices: Sequence[CompletionChoice],
        usage: Usage | None,
    ) -> ReplyChunk | None:
        """Writes what is new in the choices, if anything. Only the last call gives the usage."""
        parts = list(chunks(choices, lambda choice: choice.values))
        size = call.body.size + CHUNK_VALUES * 4 * (len(parts) - 1)
        updates = []
        for part in parts:
            new, progress = await self._run(user, adapter, size, update_choices, part, bool(usage))
            for choice, made in zip(part, progress, strict=True):
                choice.progress = made
            if new:
                updates.append(new)
        if not updates:
            return None
        size = call.writer.size + sum(update.size for update in updates)
        arguments = call.writer, updates, usage, call.is_stream
        return await self._run(user, adapter, size, write_reply, *arguments)

    def _submit(
        self, user: str, adapter: Path | None, requests: Sequence[Request]
    ) -> tuple[list[Sample], asyncio.Future[None]]:
        if not requests[0].sampling.max_tokens:
            return [Sample() for _ in requests], asyncio.ensure_future(asyncio.sleep(0))
        samples, done = self.scheduler.sample(user, adapter, requests)
        return samples, asyncio.wrap_future(done)


def _choices(
    call: PreparedCall, samples: list[Sample], scores: list[list[Packed[list[PromptLogprob]]]]
) -> list[CompletionChoice]:
    body: Any = call.body
    choices: list[CompletionChoice] = []
    for i, (request, sample) in enumerate(zip(call.requests, samples, strict=True)):
        prompt = i * len(call.texts) // len(samples)
        sampling = replace(request.sampling, format=None)  # or each update would carry it
        shared = i, sampling, sample, call.texts[prompt], body
        if call.is_chat:
            choices.append(ChatChoice(*shared))
        else:
            scored = request.context if scores[prompt] else ()
            choices.append(TextChoice(*shared, scored, scores[prompt]))
    return choices
