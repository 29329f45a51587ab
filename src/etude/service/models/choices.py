"""Turns a sample into a choice of an OpenAI response, a little at a time as the sample grows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from etude.chat.openai import ChatRequest, TextRequest, cut_at_stop
from etude.chat.openai_writer import Choice, chat_choice
from etude.chat.template import ChatTemplate
from etude.core.engines import Sample, SamplingParams
from etude.service.models.requests import PromptLogprob
from etude.service.packed import Packed, unpack_list

HOLD_BACK = 16
"""How many characters wait for what follows, since they may turn out to begin a tag."""
TOOL_CALL = re.compile(r"[<\[{`].*", re.S)
"""Matches from where any format's tool call could begin."""

TokenLogprob = tuple[int, float | None, list[tuple[int, float]]]
"""A token, its log-prob, and the likeliest tokens in its place."""


@dataclass
class ChoiceProgress:
    """How much of a choice has been sent."""

    text: dict[str, str] = field(default_factory=dict)
    tokens: int = 0
    tokens_read: int = -1
    """The sample's length at the last update, which may have held its end back."""


@dataclass
class CompletionChoice(ABC):
    """One choice. A copy of it is updated in a text worker, which returns its new `progress`."""

    index: int
    sampling: SamplingParams
    sample: Sample
    prompt: str
    progress: ChoiceProgress = field(default_factory=ChoiceProgress, init=False)
    template: ChatTemplate = field(init=False, repr=False)

    @property
    def values(self) -> int:
        """About how many numbers an update reads, or their worth in text."""
        return count_values(self.sample) + len(self.prompt) // 16

    @property
    def has_news(self) -> bool:
        return len(self.sample.tokens) > self.progress.tokens_read

    def update(self, last: bool) -> Choice:
        """Returns what is new, or nothing. If the first update is the last, it is the whole."""
        # The sampler extends this list last, and pickle reads it first, so no other is shorter.
        count = self.progress.tokens_read = len(self.sample.tokens)
        tokens = [t for t in self.sample.tokens if t not in self.sampling.stop_ids]
        first = not self.progress.text
        update = self._new_content(self.template.tokenizer.decode(tokens), first, last)
        if not update:
            return {}
        logprobs = self._new_logprobs(range(self.progress.tokens, count), first)
        self.progress.tokens = count
        return {"index": self.index, "logprobs": logprobs, "finish_reason": None, **update}

    @abstractmethod
    def _new_content(self, text: str, first: bool, last: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _new_logprobs(self, positions: range, first: bool) -> dict[str, Any] | None: ...

    def _take_unsent(self, key: str, text: str, last: bool) -> str:
        sent = self.progress.text.setdefault(key, "")
        if not last:
            hold_back = max([HOLD_BACK, *map(len, self.sampling.stop)])
            text = text[:-hold_back].rstrip("\ufffd").rstrip()
        if not text.startswith(sent):  # A format may strip the text beside a call.
            text, sent = text.lstrip(), sent.lstrip()
        unsent = text[len(sent) :]
        self.progress.text[key] += unsent
        return unsent

    def _sampled(self, positions: range) -> list[TokenLogprob]:
        sample = self.sample
        tops = sample.top_logprobs
        return [
            (sample.tokens[i], sample.logprobs[i], tops[i] if tops else [])
            for i in positions
            if sample.tokens[i] not in self.sampling.stop_ids
        ]

    def _decode(self, token: int) -> str:
        return self.template.tokenizer.decode([token])


def count_values(sample: Sample) -> int:
    """About how many numbers a sample costs as much to pickle as."""
    top = len(sample.top_logprobs[0]) if sample.top_logprobs else 0
    return 128 + len(sample.tokens) * (2 + 4 * top)


def update_choices(
    template: ChatTemplate, choices: Sequence[CompletionChoice], last: bool
) -> tuple[Packed[list[Choice]] | None, list[ChoiceProgress]]:
    """Returns what is new in the choices, if anything, and the progress of each."""
    for choice in choices:
        choice.template = template
    updates = [update for choice in choices if (update := choice.update(last))]
    return Packed(updates) if updates else None, [choice.progress for choice in choices]


@dataclass
class ChatChoice(CompletionChoice):
    body: Packed[ChatRequest]

    @property
    def request(self) -> ChatRequest:
        return self.body.value

    def _new_content(self, text: str, first: bool, last: bool) -> dict[str, Any]:
        tools = self.request.tool_schemas
        written = self.template.read(text, self.prompt, tools)
        reply, _ = self.request.visible_reply(written)
        content = TOOL_CALL.sub("", reply.text) if tools and not last else reply.text
        delta: dict[str, Any] = {"role": "assistant"} if first else {}
        delta["content"] = self._take_unsent("content", content, last)
        has_thought = last or bool(reply.text)  # Its end must not arrive after the text.
        if reasoning := self._take_unsent("reasoning_content", reply.thinking, has_thought):
            delta["reasoning_content"] = reasoning
        if not last:
            return {"delta": delta} if any(delta.values()) else {}
        message = reply.message(len(self.request.messages))
        whole = chat_choice(message, truncated=self.sample.finish == "length")
        if calls := whole["delta"].get("tool_calls"):
            delta |= {"content": delta["content"] or None, "tool_calls": calls}
        stop_reason = self.request.stop_reason(written)
        return {"delta": delta, "finish_reason": whole["finish_reason"], **stop_reason}

    def _new_logprobs(self, positions: range, first: bool) -> dict[str, Any] | None:
        if not self.request.logprobs:
            return None
        entries = [
            self._entry(token, logprob) | {"top_logprobs": [self._entry(*pair) for pair in top]}
            for token, logprob, top in self._sampled(positions)
        ]
        return {"content": entries}

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        text = self._decode(token)
        encoded = None if "\ufffd" in text else list(text.encode())  # It is part of a character.
        return {"token": text, "logprob": logprob, "bytes": encoded}


@dataclass
class TextChoice(CompletionChoice):
    body: Packed[TextRequest]
    prompt_tokens: Sequence[int]
    prompt_logprobs: list[Packed[list[PromptLogprob]]]

    @property
    def request(self) -> TextRequest:
        return self.body.value

    @property
    def values(self) -> int:
        return super().values + sum(part.size for part in self.prompt_logprobs) // 8

    def _new_content(self, text: str, first: bool, last: bool) -> dict[str, Any]:
        echo = self.prompt if self.request.echo else ""
        unsent = self._take_unsent("text", echo + cut_at_stop(text, self.sampling.stop), last)
        if last:
            return {"text": unsent, "finish_reason": self.sample.finish}
        return {"text": unsent} if first or unsent else {}

    def _new_logprobs(self, positions: range, first: bool) -> dict[str, Any] | None:
        if self.request.logprobs is None:
            return None
        rows = self._sampled(positions)
        earlier = self.sample.tokens[: positions.start]
        offset = len(self.prompt) + sum(len(self._decode(token)) for token in earlier)
        if first and self.request.echo:
            pairs = zip(self.prompt_tokens, unpack_list(self.prompt_logprobs), strict=True)
            rows = [(token, *scores) for token, scores in pairs] + rows
            offset = 0
        texts = [self._decode(token) for token, _, _ in rows]
        return {
            "tokens": texts,
            "token_logprobs": [logprob for _, logprob, _ in rows],
            # Of two tokens with the same text, the likelier is kept.
            "top_logprobs": [{self._decode(t): p for t, p in reversed(top)} for _, _, top in rows],
            "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
        }
