"""What follows each decode step, outside its graph: masks, top-k, top-p and top log-probs.

Inside the graph every other request would pay for them. A step copies out the logits of the rows
that ask, and their tokens are drawn again.

A mask depends on the token before, which the host must see. It reads that token only once the next
step has been queued, so the device runs the layers while the host computes the masks.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from etude.core.engines import SamplingParams
from etude.model.language_model import LanguageModel
from etude.sampler.guide import Guide, allowed_next
from etude.sampler.paged.decoder import Decoder
from etude.sampler.sampling import (
    candidates,
    drop_impossible,
    process_logits,
    restrict,
    top_logprobs,
    truncates,
)
from etude.sampler.scheduler import RunningRequest


@dataclass
class _AlikeRows:
    """Rows of the batch that are sampled with the same settings."""

    settings: SamplingParams
    is_guided: bool
    rows: list[int]
    indices: Tensor
    logits: Tensor
    tops: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    candidates: list[Tensor] = field(default_factory=list)


class EagerSampling:
    """For one burst. Unless a row is guided, the host never waits for the device."""

    def __init__(
        self,
        model: LanguageModel,
        decoder: Decoder,
        batch: Sequence[RunningRequest],
        steps: Sequence[int],
    ) -> None:
        self._decoder = decoder
        guides = {
            row: running.guide
            for row, running in enumerate(batch)
            if running.guide and running.guide.acts_within(steps[row])
        }
        alike: dict[tuple[SamplingParams, bool], list[int]] = defaultdict(list)
        for row in sorted(range(len(batch)), key=lambda row: row not in guides):
            sampling = batch[row].request.sampling
            reports = sampling.top_logprobs or sampling.reports_candidates
            if row in guides or truncates(sampling) or reports:
                settings = SamplingParams(
                    temperature=sampling.temperature,
                    top_k=sampling.top_k,
                    top_p=sampling.top_p,
                    top_logprobs=sampling.top_logprobs,
                    reports_candidates=sampling.reports_candidates,
                )
                alike[settings, row in guides].append(row)
        order = [row for rows in alike.values() for row in rows]  # the guided ones first
        vocabulary = len(model.head.weight)
        self._logits = logits = torch.empty(
            len(order), vocabulary, dtype=torch.float32, device=model.device
        )
        self.addresses = np.zeros(len(batch), np.int64)
        """Where each row's logits are wanted, or 0."""
        self.addresses[order] = logits.data_ptr() + np.arange(len(order)) * logits[:1].nbytes
        parts = logits.split(list(map(len, alike.values())))
        self._groups = [
            _AlikeRows(*key, rows, model.tensor(rows), part)
            for (key, rows), part in zip(alike.items(), parts, strict=True)
        ]
        self._guides: list[Guide] = [guides[row] for row in order[: len(guides)]]
        self._guided_rows = model.tensor(order[: len(guides)])
        self._read_tokens: Callable[[], list[int]] | None = None

    def after(self, step: int) -> None:
        """Call it as soon as the step has been queued."""
        if self._read_tokens:
            for guide, token in zip(self._guides, self._read_tokens(), strict=True):
                guide.add(token)
        if self._guides:
            restrict(self._logits[: len(self._guides)], allowed_next(self._guides))
        for group in self._groups:
            settings, logits = group.settings, group.logits
            if settings.top_logprobs:
                group.tops.append(top_logprobs(logits, settings))
            if settings.reports_candidates:
                group.candidates.append(candidates(logits, settings))
            if truncates(settings):
                self._decoder.redraw(step, group.indices, process_logits(logits, settings), 1.0)
            elif group.is_guided:
                self._decoder.redraw(step, group.indices, logits, settings.temperature)
        if self._guides:
            self._read_tokens = self._decoder.newest(self._guided_rows)

    def top_logprobs(self) -> dict[int, list[list[tuple[int, float]]]]:
        """Each row's top log-probs at each step."""
        found = {}
        for group in (group for group in self._groups if group.tops):
            by_step = zip(*group.tops, strict=True)
            tokens, logprobs = (torch.stack(part, 1).tolist() for part in by_step)
            for i, row in enumerate(group.rows):
                found[row] = list(map(drop_impossible, tokens[i], logprobs[i]))
        return found

    def candidates(self) -> dict[int, Sequence[Sequence[int]]]:
        """Each row's candidates at each step."""
        found: dict[int, Sequence[Sequence[int]]] = {}
        for group in (group for group in self._groups if group.candidates):
            tokens = torch.stack(group.candidates, 1).cpu().numpy()
            for row, of_row in zip(group.rows, tokens, strict=True):
                found[row] = [array("i", ids[ids >= 0].tobytes()) for ids in of_row]
        return found
