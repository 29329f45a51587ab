"""Output formats on vLLM, which samples under Etude's grammar and does not report its masks.

They are computed again here, from the sampled tokens. The server always starts a grammar at its
beginning, so a reply must be sampled in one piece.
"""

import asyncio
import threading
from collections.abc import Callable

from etude.core.engines import Sample, SamplingParams
from etude.core.formats import FormatFailed
from etude.sampler import budget
from etude.sampler.guide import Grammars, Guide


class ServerFormats:
    def __init__(
        self, tokenizer_json: Callable[[], str] | None, vocabulary: int, decode: budget.Decode
    ) -> None:
        self._grammars = Grammars(tokenizer_json, vocabulary, decode)
        self._masking = threading.Lock()

    async def grammar(self, sampling: SamplingParams) -> str:
        """What the server is sent. Raises FormatFailed for a reply that is not of one piece."""
        markup = sampling.markup
        in_thought = bool(markup.opening.text) and markup.begun.text.strip() == markup.opening.text
        has_budget = budget.first_due(sampling) is not None
        if has_budget or (markup.begun.text and not in_thought):
            other = "a thinking budget" if has_budget else "a prefill"
            raise FormatFailed(
                f"vLLM cannot go on in mid-format, so an output format with {other} needs "
                "sampler.backend = 'builtin'."
            )
        return await asyncio.to_thread(self._grammars.for_server, sampling, in_thought)

    async def follow(self, sampling: SamplingParams, sample: Sample) -> None:
        """Give a reply its masks. Raises FormatFailed if the server did not keep to the format."""
        if sample.finish != "stop" and len(sample.tokens) < sampling.max_tokens:
            raise FormatFailed("vLLM broke off a reply, and cannot go on in mid-format.")
        await asyncio.to_thread(self._follow, sampling, sample)

    def _follow(self, sampling: SamplingParams, sample: Sample) -> None:
        guide = Guide(self._grammars, sampling)
        for token in sample.tokens:
            with self._masking:
                (allowed,) = self._grammars.allowed([guide])
            if allowed is None or token not in allowed or guide.error:
                raise guide.error or FormatFailed("vLLM did not keep to the reply's format.")
            if sampling.reports_masks:
                sample.masks.append(allowed.mask)
            guide.add(token)
        if self._grammars.is_broken_off(sampling, sample.tokens):
            sample.finish = "length"
