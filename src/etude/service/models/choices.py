"""One choice of an OpenAI completion, as its sample grows: what is new to send, and the whole."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from etude.chat.openai import ChatRequest, completion
from etude.chat.template import ChatTemplate
from etude.core.engines import Sample, SamplingParams
from etude.core.policy import Reply
from etude.service.models.requests import Scored

HELD = 16
"""Characters that wait for what follows, since they may turn out to begin a tag."""
CALL = re.compile(r"[<\[{`].*", re.S)
"""How any format's tool call begins."""


@dataclass
class CompletionChoice:
    index: int
    template: ChatTemplate
    sampling: SamplingParams
    context: list[int]
    sample: Sample
    logprobs: bool
    chat: ChatRequest | None = None
    prompt: str = ""
    echoed: list[Scored] | None = None
    """The prompt's log-probs, if it is to be repeated."""
    _sent: dict[str, str] = field(default_factory=dict)
    _tokens_sent: int = 0

    def piece(self, last: bool) -> dict[str, Any] | None:
        """None if nothing is new. The only piece, if it is the last, is the whole."""
        count, first = len(self.sample.versions), not self._sent
        tokens, finish = self.sample.tokens[:count], None
        raw = self.template.tokenizer.decode([t for t in tokens if t not in self.sampling.stop_ids])
        if self.chat:
            reply = self.chat.shown(self.template.read(raw, self.prompt, self.chat.tools))[0]
            text = reply.text if last or not self.chat.tools else CALL.sub("", reply.text)
            texts = {"content": text, "reasoning_content": reply.thinking}
        else:
            ends = [raw.index(stop) for stop in self.sampling.stop if stop in raw]
            texts = {
                "text": self.prompt * (self.echoed is not None) + raw[: min(ends, default=None)]
            }
        new = {key: self._unsent(key, text, last) for key, text in texts.items()}
        if not (last or first or any(new.values())):
            return None
        if self.chat:
            delta: dict[str, Any] = {"role": "assistant"} if first else {}
            delta |= {key: text for key, text in new.items() if text or key == "content"}
            if last:
                delta, finish = self._with_calls(delta, replace(reply, sample=self.sample))
            body: dict[str, Any] = {"delta": delta}
        else:
            body, finish = dict(new), self.sample.finish if last else None
        start, self._tokens_sent = self._tokens_sent, count
        logprobs = self._logprobs(start, count, first) if self.logprobs else None
        return {"index": self.index, **body, "logprobs": logprobs, "finish_reason": finish}

    def _unsent(self, key: str, text: str, last: bool) -> str:
        held, sent = max([HELD, *map(len, self.sampling.stop)]), self._sent.setdefault(key, "")
        text = text if last else text[:-held].rstrip("\ufffd").rstrip()
        if not text.startswith(sent):  # a format may strip the text beside a call
            text, sent = text.lstrip(), sent.lstrip()
        self._sent[key] += (new := text[len(sent) :])
        return new

    def _with_calls(self, delta: dict[str, Any], reply: Reply) -> tuple[dict[str, Any], str]:
        assert self.chat
        (whole,) = completion("", reply.message(len(self.chat.messages)), reply)["choices"]
        if calls := whole["message"].get("tool_calls"):
            numbered = [{"index": i, **call} for i, call in enumerate(calls)]
            delta = delta | {"content": delta["content"] or None, "tool_calls": numbered}
        return delta, whole["finish_reason"]

    def _logprobs(self, start: int, stop: int, first: bool) -> dict[str, Any]:
        sample, name = self.sample, self._name
        rows: list[tuple[int, float | None, list[tuple[int, float]]]] = [
            (
                sample.tokens[i],
                sample.logprobs[i],
                sample.top_logprobs[i] if sample.top_logprobs else [],
            )
            for i in range(start, stop)
            if sample.tokens[i] not in self.sampling.stop_ids
        ]
        if self.chat:
            entries = (
                _entry(name, t, p) | {"top_logprobs": [_entry(name, *o) for o in top]}
                for t, p, top in rows
            )
            return {"content": list(entries)}
        offset = len(self.prompt) + sum(len(name(token)) for token in sample.tokens[:start])
        if first and self.echoed is not None:
            rows, offset = (
                [(t, *p) for t, p in zip(self.context, self.echoed, strict=True)] + rows,
                0,
            )
        names = [name(row[0]) for row in rows]
        return {
            "tokens": names,
            "token_logprobs": [row[1] for row in rows],
            "top_logprobs": [{name(t): p for t, p in reversed(row[2])} for row in rows],
            "text_offset": list(accumulate(map(len, names), initial=offset))[:-1],
        }

    def _name(self, token: int) -> str:
        return self.template.tokenizer.decode([token])


def _entry(name: Callable[[int], str], token: int, logprob: float | None) -> dict[str, Any]:
    """Part of a character has no bytes of its own."""
    text = name(token)
    return {
        "token": text,
        "logprob": logprob,
        "bytes": None if "\ufffd" in text else list(text.encode()),
    }
