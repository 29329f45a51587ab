"""Guides, which say what each next token may be under an output format or a thinking budget.

A guide follows one reply on the host, and knows nothing of the model, so it outlasts preemption and
weight updates. Any thread may call `Grammars.guide` and `prepare`. The rest is for the thread that
steps the engine.
"""

import os
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from xxhash import xxh3_128_intdigest

from etude.core.engines import Sample, SamplingParams, TokenMask
from etude.core.formats import FormatFailed, OutputFormat, ReplyMarkup
from etude.sampler import budget
from etude.sampler.format_check import check_format
from etude.sampler.grammar import compile_grammar, explain, reply_grammar

CACHED_GRAMMARS, CACHED_MASKS = 256, 1024
MASK_THREADS = 8
USUAL_MASK_SECONDS = 0.002
"""Time beyond this counts against `Grammars.patience`."""


@dataclass(eq=False)
class Allowed:
    """A set of tokens, as a bit for each. Equal sets are mostly one object."""

    bits: bytes

    def __contains__(self, token: int) -> bool:
        return token < 8 * len(self.bits) and bool(self.bits[token // 8] >> token % 8 & 1)

    @cached_property
    def mask(self) -> TokenMask:
        return zlib.compress(self.bits, 1)


@dataclass(eq=False)
class _CompiledGrammar:
    start: LLMatcher
    words: int
    """The size of a mask, in words of 32 bits."""
    overrun: float = 0.0
    """How many seconds its recent masks have taken beyond the usual."""


class Guide:
    """One reply's place in its grammar and its budget."""

    def __init__(self, source: "Grammars", sampling: SamplingParams) -> None:
        self.source = source
        self.grammar = grammar = source.prepare(sampling)
        self.matcher = grammar.start.deep_copy() if grammar else None
        self._tokens: list[int] = []
        self._masks: list[TokenMask] = []
        """For each token so far, if they are to be reported."""
        self._forced: tuple[int, int] | None = None
        self.error: FormatFailed | None = None
        self._sampling, self._decode = sampling, source.decode
        self._due = budget.first_due(sampling)
        """After how many tokens to look for an open thought, until that is settled."""
        if self.matcher and not self.matcher.consume_tokens(list(sampling.markup.begun.tokens)):
            raise FormatFailed("The start that the reply was given does not fit its format.")

    @property
    def has_ended(self) -> bool:
        tokens, sampling = self._tokens, self._sampling
        has_stopped = bool(tokens) and tokens[-1] in sampling.stop_ids
        return has_stopped or len(tokens) >= sampling.max_tokens or self.error is not None

    def acts_within(self, steps: int) -> bool:
        """Whether any of the next `steps` tokens may be restricted."""
        length = len(self._tokens)
        is_forcing = self._forced is not None and length < self._forced[1]
        is_due = self._due is not None and self._due < length + steps
        return self.matcher is not None or is_forcing or is_due

    def add(self, token: int) -> None:
        if self.has_ended:  # a burst goes on past a reply's end
            return
        self._tokens.append(token)
        if self.matcher and not self.has_ended and not self.matcher.consume_token(token):
            self.fail(explain(self.matcher))

    def catch_up(self, tokens: Sequence[int], start: int) -> None:
        """Take the reply's tokens from `start` on, of which a burst may have given it some."""
        for token in tokens[len(self._tokens) - start :]:
            self.add(token)

    def report(self, sample: Sample, count: int) -> None:
        """Give a sample what is known of the `count` tokens that are about to join it."""
        start, end = len(sample.tokens), len(sample.tokens) + count
        sample.masks += self._masks[start:end]
        if self._forced and self._forced[0] < end:
            sample.forced = self._forced[0], min(self._forced[1], end)

    def fail(self, cause: str) -> None:
        self.error = FormatFailed(f"The reply's format could not be followed: {cause}.")

    def forced_token(self) -> int | None:
        """The next token, if it is part of closing a thought."""
        length, closing = len(self._tokens), self._sampling.markup.forced
        if self._due is not None and length >= self._due:
            if not budget.is_overdue(self._sampling, self._tokens, self._decode):
                if not budget.may_open(self._sampling, self._tokens, self._decode):
                    self._due = None
            # A grammar first wants the rest of a character that has been begun.
            elif not self.matcher or self.matcher.validate_tokens(list(closing)) == len(closing):
                self._due, self._forced = None, (length, length + len(closing))
        if self._forced and length < self._forced[1]:
            return closing[length - self._forced[0]]
        return None

    def note(self, allowed: Allowed | None) -> None:
        """Record what the next token is drawn from."""
        if self.matcher and self._sampling.reports_masks:
            self._masks[len(self._tokens) :] = [allowed.mask if allowed else b""]


class Grammars:
    """Compiles the formats of one engine's requests, and computes their masks."""

    patience: float | None = None
    """Where users share an engine: the seconds that a slow grammar may cost before it fails."""

    def __init__(
        self, definition: Callable[[], str] | None, vocabulary: int, decode: budget.Decode
    ) -> None:
        """`definition` gives the text of a `tokenizer.json`. `vocabulary` is the logits' width."""
        self.decode = decode
        self._definition, self._vocabulary = definition, vocabulary
        self._tokenizer = lru_cache(4)(self._load_tokenizer)
        self._compiled = lru_cache(CACHED_GRAMMARS)(self._compile)
        self._loading = threading.Lock()
        self._known: dict[int, Allowed] = {}

    def prepare(self, sampling: SamplingParams) -> _CompiledGrammar | None:
        """Compile a request's format ahead of time. Most of that lets go of the GIL."""
        if sampling.format is None:
            return None
        try:
            return self._compiled(sampling.format, sampling.markup, sampling.stop_ids)
        except ValueError as error:
            raise FormatFailed(f"The reply's format cannot be used: {error}.") from None

    def guide(self, sampling: SamplingParams) -> Guide | None:
        if sampling.format is None and budget.first_due(sampling) is None:
            return None
        return Guide(self, sampling)

    def is_complete(self, sampling: SamplingParams, reply: Sequence[int]) -> bool:
        """Whether a reply could end here."""
        matcher = Guide(self, sampling).matcher
        return not matcher or (matcher.consume_tokens(list(reply)) and matcher.is_accepting())

    def is_broken_off(self, sampling: SamplingParams, reply: Sequence[int]) -> bool:
        """Whether a stop string has ended a reply in mid-format. It then counts as cut."""
        if sampling.format is None or reply[-1] in sampling.stop_ids:
            return False
        return not self.is_complete(sampling, reply)

    def for_server(self, sampling: SamplingParams, in_thought: bool) -> str:
        """A request's format as a grammar that allows the same tokens on a server."""
        assert sampling.format
        self.prepare(sampling)
        tokenizer = self._tokenizer(sampling.stop_ids)
        stops = [stop for stop in sampling.stop_ids if stop < self._vocabulary]
        return reply_grammar(tokenizer, sampling.format, sampling.markup, stops, in_thought)

    def allowed(self, guides: Sequence[Guide | None]) -> list[Allowed | None]:
        found: dict[Guide | None, Allowed] = {}
        by_grammar: dict[_CompiledGrammar, list[Guide]] = defaultdict(list)
        going = [guide for guide in guides if guide and not guide.has_ended]
        for guide in going:
            if (token := guide.forced_token()) is not None:
                found[guide] = self._intern(bytes(token // 8) + bytes([1 << token % 8]))
            elif guide.grammar:
                by_grammar[guide.grammar].append(guide)
        for grammar, own in by_grammar.items():
            found |= zip(own, self._compute(grammar, own), strict=True)
        for guide in going:
            guide.note(found.get(guide))
        return [found.get(guide) for guide in guides]

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(min(os.cpu_count() or 1, MASK_THREADS))

    def _compute(self, grammar: _CompiledGrammar, guides: Sequence[Guide]) -> list[Allowed]:
        matchers = [(guide.matcher, i) for i, guide in enumerate(guides) if guide.matcher]
        table = np.empty((len(guides), grammar.words), "<u4")
        wall, busy = time.perf_counter(), time.process_time()
        self._executor.unsafe_compute_mask_ptr(
            matchers, table.ctypes.data, table[0].nbytes, len(table)
        )
        # The lesser of the two, so that a busy machine is not held against the grammar.
        seconds = min(time.perf_counter() - wall, time.process_time() - busy)
        grammar.overrun = max(grammar.overrun + seconds - USUAL_MASK_SECONDS * len(guides), 0)
        is_slow = self.patience is not None and grammar.overrun > self.patience
        for matcher, i in matchers:
            if matcher.is_error():
                guides[i].fail(explain(matcher))
            elif is_slow:
                guides[i].fail("it is too slow for a shared model. Simplify it")
        if is_slow:
            grammar.overrun = 0.0
        return [self._intern(row.data) for row in table]

    def _intern(self, bits: bytes | memoryview) -> Allowed:
        key = xxh3_128_intdigest(bits)
        if key not in self._known:
            if len(self._known) >= CACHED_MASKS:
                self._known.clear()
            self._known[key] = Allowed(bytes(bits))
        return self._known[key]

    def _compile(
        self, output_format: OutputFormat, markup: ReplyMarkup, stop_ids: frozenset[int]
    ) -> _CompiledGrammar:
        check_format(output_format)
        with self._loading:
            tokenizer = self._tokenizer(stop_ids)
        matcher = compile_grammar(tokenizer, output_format, markup)
        return _CompiledGrammar(matcher, -(-tokenizer.vocab_size // 32))

    def _load_tokenizer(self, stop_ids: frozenset[int]) -> LLTokenizer:
        """Ids that only the model has, as padding, count as special tokens."""
        stops = sorted(stop for stop in stop_ids if stop < self._vocabulary)
        if self._definition is None or not stops:
            raise ValueError("the model has no tokenizer, or no token that ends a reply")
        definition = self._definition()
        try:
            return LLTokenizer(definition, self._vocabulary, stops)
        except ValueError:  # the tokenizer may have added tokens that the model lacks
            return LLTokenizer(definition, None, stops)


def allowed_next(guides: Sequence[Guide | None]) -> list[Allowed | None]:
    """What each of one engine's guides allows next. None is every token."""
    first = next(filter(None, guides), None)
    return first.source.allowed(guides) if first else [None] * len(guides)
