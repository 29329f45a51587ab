"""A model as a policy: from a conversation to the exact tokens that it is sampled after.

Each turn's prompt is the chat template's own text for the conversation so far, as it is behind a
stock server. Where that text goes on from the last turn's, the sampled ids are kept, and the
episode stays one sequence. Where the template rewrites anything (Qwen3 drops old thinking, and most
templates write a tool call in their own way), the prompt is encoded afresh, and the episode forks.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from etude.chat import prefill
from etude.chat.markup import with_markup
from etude.chat.template import ChatTemplate
from etude.chat.tokenizer import text_after
from etude.core.engines import Request, SamplingParams, TokenGenerator
from etude.core.images import Image
from etude.core.policy import ContextFull, Reply, ToolSchema
from etude.core.task import Message, images_in
from etude.core.tree import common_prefix

LONG_TEXT, CHARACTERS_PER_TOKEN = 20_000, 6
"""A message of more characters than either allows for is unlikely to fit."""
CUT_TOKENS = 16
"""Cutting a text in the middle of a word adds fewer tokens than this."""


@dataclass(frozen=True)
class ModelPolicy:
    template: ChatTemplate
    sampler: TokenGenerator
    max_context: int
    keeps_sampled_ids: bool = True
    """If not, every prompt is encoded afresh, and so is a stock server's token for token."""

    def chat(self, tools: Sequence[ToolSchema]) -> "ModelSession":
        return ModelSession(self, tools)

    async def count(self, text: str) -> int:
        tokenizer = self.template.tokenizer
        return len(tokenizer.encode(tokenizer.escape(text)))


@dataclass(frozen=True)
class _LastTurn:
    prompt: str
    images: int
    """How many the prompt shows."""
    context: list[int]
    reply: list[int]
    """Without its stop token."""
    reply_text: str


class ModelSession:
    def __init__(self, policy: ModelPolicy, tools: Sequence[ToolSchema]) -> None:
        self._policy, self._template, self._tools = policy, policy.template, tools
        self._last: _LastTurn | None = None
        self._sampled: frozenset[int] = frozenset()
        """The places in the conversation of the replies that were sampled here."""
        self._prefix_key: int | None = None

    async def reply(
        self, messages: Sequence[Message], sampling: SamplingParams, seed: int
    ) -> Reply:
        template, limit = self._template, self._policy.max_context
        longest = max(limit * CHARACTERS_PER_TOKEN, LONG_TEXT)
        for message in messages:
            is_long = len(message["content"]) > longest
            if is_long and message["role"] != "assistant":  # whose thinking may be dropped
                await asyncio.to_thread(self._check_fits, message["content"])
        is_prefill = bool(messages[-1].get("prefix"))
        if is_prefill:
            prompt, start = prefill.prefill_prompt(template, messages, self._tools, self._sampled)
        else:
            prompt, start = template.render(messages, self._tools, sampled=self._sampled), ""
        images = images_in(messages)
        context = self._encode(prompt, images)
        if len(context) >= limit:
            raise ContextFull(
                f"the prompt is too long: {len(context)} tokens, and rollout.max_context is {limit}"
            )
        if sampling.needs_room and len(context) + min(sampling.max_tokens, limit // 2) > limit:
            raise ContextFull(f"a reply would have only {limit - len(context)} tokens")
        sampling = replace(
            sampling,
            max_tokens=min(sampling.max_tokens, limit - len(context)),
            stop_ids=template.stop_ids,
        )
        sampling = with_markup(template, sampling, prompt, start, bool(self._tools))
        self._prefix_key = self._prefix_key or hash(tuple(context))
        request = Request(context, sampling, seed, images, prefix_key=self._prefix_key)
        if sampling.reports_routes:
            request = replace(request, routes_from=self._routed(context))
        (sample,) = await self._policy.sampler.sample([request])
        turn = self._remember(prompt, images, context, sample.tokens)
        text = turn.reply_text
        if is_prefill:
            self._sampled |= {len(messages) - 1}
            reply = template.read(start + text, "", self._tools)
        else:
            self._sampled |= {len(messages)}
            if template.tokenizer.adds_space:  # which is not part of the reply
                text = template.tokenizer.decode(turn.reply)
            reply = template.read(text, prompt, self._tools)
        return replace(reply, context=context, sample=sample)

    def count_context(self, messages: Sequence[Message]) -> int:
        """How many tokens a reply to `messages` would be sampled after."""
        prompt = self._template.render(messages, self._tools, sampled=self._sampled)
        return len(self._encode(prompt, images_in(messages)))

    def teacher_force(
        self, messages: Sequence[Message], reply: Message
    ) -> tuple[list[int], list[int]]:
        """The context and the tokens with which the model would have given `reply`."""
        limit = self._policy.max_context
        prompt, tokens = prefill.teacher_force(self._template, messages, reply, self._tools)
        images = images_in(messages)
        context = self._encode(prompt, images)
        if (length := len(context) + len(tokens)) > limit:
            raise ContextFull(f"the example is too long: {length} tokens, and the limit is {limit}")
        if not context or not tokens:
            raise ValueError("the chat template writes nothing for a reply, or before it")
        self._remember(prompt, images, context, tokens)
        return context, tokens

    def _routed(self, context: list[int]) -> int:
        """How many of a context's tokens had their routes reported in earlier turns."""
        if self._last is None:
            return 0
        computed = [*self._last.context, *self._last.reply][:-1]
        return common_prefix(np.array(computed), np.array(context[:-1]))

    def _check_fits(self, text: str) -> None:
        """Tokenises only as much of a long text as it takes to fill the context."""
        limit, tokenizer = self._policy.max_context, self._template.tokenizer
        length = limit * CHARACTERS_PER_TOKEN
        while length < len(text):
            if len(tokenizer.encode(tokenizer.escape(text[:length]))) > limit + CUT_TOKENS:
                raise ContextFull(
                    f"the prompt is too long: a message has {len(text):,} characters, and "
                    f"rollout.max_context is {limit}"
                )
            length *= 2

    def _remember(
        self, prompt: str, images: Sequence[Image], context: list[int], reply: list[int]
    ) -> _LastTurn:
        body = reply[:-1] if reply[-1] in self._template.stop_ids else reply
        text = self._template.tokenizer.decode(body, continues=True)
        turn = _LastTurn(prompt, len(images), context, body, text)
        if self._policy.keeps_sampled_ids:
            self._last = turn
        return turn

    def _encode(self, prompt: str, images: Sequence[Image]) -> list[int]:
        """The prompt's tokens, which begin with the last turn's if its text does."""
        last, template = self._last, self._template
        if last and prompt.startswith(last.prompt):
            added = text_after(last.reply_text, prompt[len(last.prompt) :])
            if added is not None:
                tokens = template.encode(added, images[last.images :], continues=True)
                return last.context + last.reply + tokens
        return template.encode(prompt, images)
