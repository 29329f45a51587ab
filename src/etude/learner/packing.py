"""Packing a batch into ranks' shares and micro-batches, and unpacking their results.

Cuts fall where the token tree loses least by them. Inputs and results move in bulk, so the host
waits for the device only at the end of a pass.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.engines import Datum, ForwardOutput, Loss, Scores
from etude.core.tree import Ints, TokenTree, common_prefix, prefix_order
from etude.model.language_model import BatchScores
from etude.model.tree_batch import sharing_keys
from etude.optim import devices

PASS_COST = 64
"""What one more pass costs, in tokens."""
RECOMPUTED_COST = 4 / 3
"""What a token costs where its forward pass is made twice."""


@dataclass(frozen=True)
class MicroBatch:
    """The episodes of one forward and backward pass, by their indices in the batch."""

    members: list[int]
    tokens: int
    """At most this many are computed. Over the limit only for a single episode."""


def pack(
    data: Sequence[Datum],
    budget: int,
    shares_prefixes: bool = True,
    recompute_factor: float = 1.0,
    branch_tokens: int = 0,
) -> list[MicroBatch]:
    """Cut a batch into the micro-batches that cost least in all.

    One of over `budget` tokens recomputes its layers, and may then hold `recompute_factor` times as
    many. That pays where episodes share a long prefix, which every pass has to compute anew.
    Each branch counts as `branch_tokens` more than it has.
    """
    order, added, shared = _ordered(data, shares_prefixes)
    added += branch_tokens * np.cumsum([0, *(len(data[i].branches) for i in order)])
    limit = int(budget * recompute_factor) if shares_prefixes else budget

    # best[j] is the least cost of packing the first j episodes; its last pass begins at begins[j].
    best = np.zeros(len(order) + 1)
    begins = np.zeros(len(order) + 1, dtype=np.int64)
    for end in range(1, len(order) + 1):
        first = min(int(np.searchsorted(added, added[end] - limit)), end - 1)
        sizes = added[end] - added[first:end] + shared[first:end]
        allowed = sizes <= limit
        allowed[-1] = True
        work = np.where(sizes > budget, RECOMPUTED_COST * sizes, sizes)
        costs = np.where(allowed, best[first:end] + work + PASS_COST, np.inf)
        best[end] = costs.min()
        begins[end] = first + costs.argmin()

    batches = []
    end = len(order)
    while end:
        begin = int(begins[end])
        batches.append(MicroBatch(order[begin:end], int(added[end] - added[begin] + shared[begin])))
        end = begin
    return batches[::-1]


def partition(data: Sequence[Datum], dp_size: int) -> list[list[int]]:
    """Split a batch between data-parallel ranks, as runs of neighbours in the tree.

    The largest share is as small as it can be.
    """
    if dp_size == 1:
        return [list(range(len(data)))]
    order, added, shared = _ordered(data, True)

    def cuts(max_tokens: int) -> list[int]:
        ends = [0]
        while len(ends) <= dp_size and ends[-1] < len(order):
            room = added[ends[-1]] - shared[ends[-1]] + max_tokens
            ends.append(max(int(np.searchsorted(added, room, "right")) - 1, ends[-1]))
        return ends

    def fits_all(max_tokens: int) -> bool:
        return cuts(max_tokens)[-1] == len(order)

    ends = cuts(bisect_left(range(added[-1] + 1), True, key=fits_all))
    return [order[a:b] for a, b in pairwise(ends)] + [[]] * (dp_size + 1 - len(ends))


def _ordered(data: Sequence[Datum], shares_prefixes: bool) -> tuple[list[int], Ints, Ints]:
    """The episodes' order in the tree, the running total of tokens, and what each shares."""
    sequences = [[sharing_keys(branch) for branch in datum.branches] for datum in data]
    order = prefix_order([branches[0] for branches in sequences])
    lengths = np.array(
        [
            len(TokenTree.of(sequences[i])) if shares_prefixes else sum(map(len, sequences[i]))
            for i in order
        ]
    )
    shared = np.zeros(len(order), dtype=np.int64)  # with the episode before
    if shares_prefixes:
        for i in range(1, len(order)):
            shared[i] = common_prefix(sequences[order[i - 1]][0], sequences[order[i]][0])
    added = np.concatenate([[0], np.cumsum(lengths - shared)]).astype(np.int64)
    return order, added, shared


def summed_loss(loss: Loss, scored: BatchScores, data: Sequence[Datum]) -> Tensor:
    """The sum of a micro-batch's episodes' losses."""
    inputs = upload_inputs(data, scored.logprobs.device)
    return torch.stack(list(map(loss, split_scores(scored, data), inputs))).sum()


def split_scores(scored: BatchScores, data: Sequence[Datum]) -> list[Scores]:
    """Each episode's part of a micro-batch's scores."""
    sizes = list(map(_targets_in, data))
    values = [None] * len(sizes) if scored.values is None else scored.values.split(sizes)
    tops = _split_tops(scored.top_logprobs, data)
    logprobs, entropy = scored.logprobs.split(sizes), scored.entropy.split(sizes)
    return list(map(Scores, logprobs, entropy, values, tops))


def _split_tops(flat: Tensor | None, data: Sequence[Datum]) -> list[Tensor | None]:
    """Each episode's [targets, k], or None for one that asked for none."""
    if flat is None:
        return [None] * len(data)
    shapes = [(_targets_in(datum), datum.branches[0].top_count) for datum in data]
    parts = flat.split([targets * k for targets, k in shapes])
    return [p.view(shape) if shape[1] else None for p, shape in zip(parts, shapes, strict=True)]


def upload_inputs(data: Sequence[Datum], device: torch.device) -> list[dict[str, Tensor]]:
    """Each episode's inputs on the device, with one transfer for all those of a dtype."""
    by_dtype = defaultdict(list)
    for i, datum in enumerate(data):
        for name, array in datum.inputs.items():
            by_dtype[array.dtype].append((i, name, array))
    inputs: list[dict[str, Tensor]] = [{} for _ in data]
    for arrays_of_dtype in by_dtype.values():
        joined = devices.upload(
            np.concatenate([array.ravel() for *_, array in arrays_of_dtype]), device
        )
        # Copies and not views, so that a loss may change one in place.
        parts = torch.ops.aten.split_with_sizes_copy(
            joined, [array.size for *_, array in arrays_of_dtype]
        )
        for (i, name, array), part in zip(arrays_of_dtype, parts, strict=True):
            inputs[i][name] = part.view(array.shape)
    return inputs


@dataclass
class PassResults:
    """The results of a pass's micro-batches, which stay on the device until `fetch`."""

    data: Sequence[Datum]
    has_values: bool
    _members: list[int] = field(default_factory=list)
    _logprobs: list[Tensor] = field(default_factory=list)
    _values: list[Tensor] = field(default_factory=list)
    _losses: list[Tensor] = field(default_factory=list)
    _expert_tokens: list[Tensor] = field(default_factory=list)
    _tops: list[tuple[Sequence[int], Tensor, Tensor | None]] = field(default_factory=list)
    _computed: int = 0

    def add(
        self,
        members: Sequence[int],
        scored: BatchScores,
        loss: Tensor | None,
        counts: Sequence[Tensor],
    ) -> None:
        self._members += members
        self._computed += scored.computed
        self._logprobs.append(scored.logprobs.detach())
        if scored.values is not None:
            self._values.append(scored.values.detach())
        if loss is not None:
            self._losses.append(loss.detach())
        elif scored.top_logprobs is not None:
            self._tops.append((members, scored.top_logprobs, scored.top_ids))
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
        for members, logprobs, ids in self._tops:
            result.top_logprobs |= self._fetch_tops(members, logprobs)
            if ids is not None:
                result.top_ids |= self._fetch_tops(members, ids.int())
        if self._losses:
            result.loss = sum(torch.stack(self._losses).tolist())
        if self._expert_tokens:
            result.expert_tokens = torch.stack(self._expert_tokens).sum(0).cpu().numpy()
        return result

    def _fetch_tops(self, members: Sequence[int], flat: Tensor) -> dict[int, Any]:
        parts = _split_tops(flat.cpu(), [self.data[i] for i in members])
        return {i: part.numpy() for i, part in zip(members, parts, strict=True) if part is not None}


def _targets_in(datum: Datum) -> int:
    return sum(len(branch.targets) for branch in datum.branches)
