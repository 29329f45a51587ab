"""Moving a pass's inputs and results in bulk, so the host waits for the device only at its end."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from etude.core.engines import Datum, ForwardOutput, Scores
from etude.model.language_model import Scored
from etude.optim import devices


def split_scores(scored: Scored, data: Sequence[Datum]) -> list[Scores]:
    sizes = list(map(_targets_in, data))
    values = [None] * len(sizes) if scored.values is None else scored.values.split(sizes)
    return list(map(Scores, scored.logprobs.split(sizes), scored.entropy.split(sizes), values))


def upload_inputs(data: Sequence[Datum], device: torch.device) -> list[dict[str, Tensor]]:
    """Each episode's inputs on the device, with one transfer for all those of a dtype."""
    places = defaultdict(list)
    for i, datum in enumerate(data):
        for name, array in datum.inputs.items():
            places[array.dtype].append((i, name, array))
    inputs: list[dict[str, Tensor]] = [{} for _ in data]
    for alike in places.values():
        joined = devices.upload(np.concatenate([array.ravel() for *_, array in alike]), device)
        # Copies and not views, so that a loss may change one in place.
        parts = torch.ops.aten.split_with_sizes_copy(joined, [array.size for *_, array in alike])
        for (i, name, array), part in zip(alike, parts, strict=True):
            inputs[i][name] = part.view(array.shape)
    return inputs


@dataclass
class PassResults:
    """What the micro-batches have given, still on the device."""

    data: Sequence[Datum]
    has_values: bool
    _members: list[int] = field(default_factory=list)
    _logprobs: list[Tensor] = field(default_factory=list)
    _values: list[Tensor] = field(default_factory=list)
    _losses: list[Tensor] = field(default_factory=list)
    _expert_tokens: list[Tensor] = field(default_factory=list)
    _computed: int = 0

    def add(
        self, members: Sequence[int], scored: Scored, loss: Tensor | None, counts: Sequence[Tensor]
    ) -> None:
        self._members += members
        self._computed += scored.computed
        self._logprobs.append(scored.logprobs.detach())
        if scored.values is not None:
            self._values.append(scored.values.detach())
        if loss is not None:
            self._losses.append(loss.detach())
        if counts:
            self._expert_tokens.append(torch.stack(list(counts)))

    def fetch(self) -> ForwardOutput:
        result = ForwardOutput.of(len(self.data), self.has_values)
        result.tokens_computed = self._computed
        ends = np.cumsum([_targets_in(self.data[i]) for i in self._members])
        for parts, arrays in ((self._logprobs, result.logprobs), (self._values, result.values)):
            if parts:
                episodes = np.split(torch.cat(parts).cpu().numpy(), ends[:-1])
                for i, episode in zip(self._members, episodes, strict=True):
                    arrays[i] = episode
        if self._losses:
            result.loss = sum(torch.stack(self._losses).tolist())
        if self._expert_tokens:
            result.expert_tokens = torch.stack(self._expert_tokens).sum(0).cpu().numpy()
        return result


def _targets_in(datum: Datum) -> int:
    return sum(len(branch.targets) for branch in datum.branches)
