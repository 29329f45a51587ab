"""Context parallelism, as in Ulysses: each rank computes a run of a tree's nodes.

Around attention, an all-to-all turns token shards into head shards and back. Each rank then has the
whole tree for a few heads, so tree attention is used as it is. A hybrid's mixers cannot be split
by heads from outside, so every rank runs them on the whole tree.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from etude.learner.mesh import SumBackward, SumForward
from etude.model.attention.interface import Attention, Options
from etude.model.language_model import BatchScores, LanguageModel
from etude.model.scan import Mix, Scan
from etude.model.tree_batch import TreeBatch


@dataclass(frozen=True)
class ContextParallel:
    """Scores a token tree together with the other ranks of `group`."""

    group: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __call__(self, model: LanguageModel, batch: TreeBatch, temperature: float) -> BatchScores:
        """Score the targets. Every rank gets every score, since a loss reads a whole episode."""
        tree, nodes, targets = batch.tree, batch.nodes, batch.targets
        length = -(-len(tree) // self.group.size())
        first = length * self.group.rank()
        # The last rank's share is padded.
        local_nodes = np.minimum(np.arange(first, first + length), len(tree) - 1)
        attention = _UlyssesAttention(model.backend.tree_attention(tree), len(tree), self.group)
        scan = model.tree_scan(tree)
        if scan is not None:
            scan = _GatheredScan(scan, len(tree), self.group)
        positions = model.rope_positions(tree, batch.images)[..., local_nodes]
        with model.replaying(None if batch.routes is None else batch.routes[local_nodes]):
            states = model.hidden_states(
                tree.tokens[local_nodes], positions, attention, batch.images, scan
            )
        local_targets = np.flatnonzero((nodes >= first) & (nodes < first + length))
        # A spare target, which is dropped: a rank with none must still go back through each layer.
        to_score = (
            np.append(nodes[local_targets] - first, 0),
            np.append(targets[local_targets], targets[0]),
        )
        masks = None if batch.masks is None else batch.masks[np.append(local_targets, 0)]
        scored = model.score_targets(states, *to_score, temperature, len(tree), masks, batch.top_k)

        def all_gather(values: Tensor) -> Tensor:
            by_target = values.view(len(local_targets) + 1, -1)
            placed = values.new_zeros(len(nodes), by_target.shape[1]).index_put(
                (model.tensor(local_targets),), by_target[:-1]
            )
            total: Tensor = SumForward.apply(placed.flatten(), self.group)
            return total

        optional = scored.values, scored.top_logprobs, scored.top_ids
        values, top_logprobs, top_ids = (x if x is None else all_gather(x) for x in optional)
        logprobs, entropy = all_gather(scored.logprobs), all_gather(scored.entropy)
        return BatchScores(logprobs, entropy, len(tree), values, top_logprobs, top_ids)


@dataclass(frozen=True)
class _UlyssesAttention:
    """Runs `attention` on this rank's heads of all nodes, between two all-to-alls."""

    attention: Attention
    nodes: int
    group: Any

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        size, rank = self.group.size(), self.group.rank()
        length, heads, _ = query.shape
        if key.shape[1] % size:
            key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.tensor_split(size)[rank])
        query, key, value = map(self._by_heads, (query, key, value))
        output = self.attention(query, key, value, options)
        output = pad(output, (0, 0, 0, 0, 0, size * length - self.nodes))  # [size * n, h, D]
        sent = output.unflatten(0, (size, length)).transpose(1, 2).flatten(0, 1)
        counts = _head_counts(heads, size)
        received: Tensor = _AllToAll.apply(sent, [counts[rank]] * size, counts, self.group)
        return received.transpose(0, 1)

    def _by_heads(self, x: Tensor) -> Tensor:
        """Exchange this rank's nodes [n, H, D] for all nodes of its heads [N, h, D]."""
        size = self.group.size()
        counts = _head_counts(x.shape[1], size)
        local_heads = counts[self.group.rank()]
        received: Tensor = _AllToAll.apply(
            x.transpose(0, 1), counts, [local_heads] * size, self.group
        )
        return (
            received.view(size, local_heads, *received.shape[1:])
            .transpose(1, 2)
            .flatten(0, 1)[: self.nodes]
        )


@dataclass(frozen=True)
class _GatheredScan:
    """Runs `scan` on all ranks' nodes, and keeps the output for this rank's."""

    scan: Scan
    nodes: int
    group: Any

    def __call__(self, layer: int, hidden: Tensor, mix: Mix) -> Tensor:
        length, size = len(hidden), self.group.size()
        first = length * self.group.rank()
        placed = pad(hidden, (0, 0, first, (size - 1) * length - first))
        gathered = SumBackward.apply(SumForward.apply(placed, self.group), self.group)
        output = self.scan(layer, gathered[: self.nodes], mix)
        return pad(output, (0, 0, 0, size * length - self.nodes))[first : first + length]


def _head_counts(heads: int, size: int) -> list[int]:
    """How many heads each rank has."""
    each, spare = divmod(heads, size)
    return [each + 1] * spare + [each] * (size - spare)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.back = received, sent, group
        output = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(output, x.contiguous(), received, sent, group=group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.back), None, None, None
