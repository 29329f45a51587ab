"""Top-k, top-p and alternatives, which run after each step and only for the requests that ask.

They need a sort of the vocabulary, which every other request would pay for inside the graph. They
still stay on the device, so the burst goes on without the host.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from etude.core.engines import SamplingParams
from etude.model.language_model import LanguageModel
from etude.sampler.paged.decoder import Decoder
from etude.sampler.sampling import likeliest, possible, shaped


class EagerDraws:
    """For one burst, whose batch has these sampling parameters."""

    def __init__(
        self, model: LanguageModel, decoder: Decoder, batch: Sequence[SamplingParams]
    ) -> None:
        self._model, self._decoder = model, decoder
        self._rows: dict[SamplingParams, list[int]] = defaultdict(list)
        for row, one in enumerate(batch):
            if _truncates(one) or one.top_logprobs:
                shape = SamplingParams(
                    temperature=one.temperature,
                    top_k=one.top_k,
                    top_p=one.top_p,
                    top_logprobs=one.top_logprobs,
                )
                self._rows[shape].append(row)
        self._indices = {shape: model.tensor(rows) for shape, rows in self._rows.items()}
        self._tops: dict[SamplingParams, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def after(self, step: int) -> None:
        for shape, rows in self._indices.items():
            logits = self._model.logits(self._decoder.states.index_select(0, rows))
            if shape.top_logprobs:
                self._tops[shape].append(likeliest(logits, shape))
            if _truncates(shape):
                self._decoder.redraw(step, rows, shaped(logits, shape))

    def top_logprobs(self) -> dict[int, list[list[tuple[int, float]]]]:
        """By row, for each step."""
        found = {}
        for shape, steps in self._tops.items():
            tokens, logprobs = (torch.stack(part, 1).tolist() for part in zip(*steps, strict=True))
            for i, row in enumerate(self._rows[shape]):
                found[row] = list(map(possible, tokens[i], logprobs[i]))
        return found


def _truncates(sampling: SamplingParams) -> bool:
    return sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)
