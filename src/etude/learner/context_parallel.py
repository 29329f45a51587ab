"""Context parallelism: each rank computes a run of a tree's nodes.

For attention the ranks trade their own nodes' heads for their own heads' nodes. Each then has the
whole tree for a few heads, so tree attention is used as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from etude.core.images import Image
from etude.core.tree import Ints, TokenTree
from etude.learner.mesh import SumForward
from etude.model.attention.interface import Attention, Options
from etude.model.language_model import LanguageModel, Scored


@dataclass(frozen=True)
class ContextSplit:
    group: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __call__(
        self,
        model: LanguageModel,
        tree: TokenTree,
        nodes: Ints,
        targets: Ints,
        images: Sequence[Image],
        temperature: float,
    ) -> Scored:
        """Every rank gets every score, since a loss reads a whole episode."""
        length = -(-len(tree) // self.group.size())
        first = length * self.group.rank()
        own = np.minimum(np.arange(first, first + length), len(tree) - 1)  # the last is padded
        attention = _UlyssesAttention(model.backend.tree_attention(tree), len(tree), self.group)
        states = model.hidden(tree.tokens[own], tree.positions[own], attention, images)
        mine = np.flatnonzero((nodes >= first) & (nodes < first + length))
        # A spare target, which is dropped: a rank with none must still go back through each layer.
        read = np.append(nodes[mine] - first, 0), np.append(targets[mine], targets[0])
        scored = model.read(states, *read, temperature, len(tree))

        def spread(values: Tensor) -> Tensor:
            placed = values.new_zeros(len(nodes)).index_put((model.tensor(mine),), values[:-1])
            total: Tensor = SumForward.apply(placed, self.group)
            return total

        values = None if scored.values is None else spread(scored.values)
        return Scored(spread(scored.logprobs), spread(scored.entropy), len(tree), values)


@dataclass(frozen=True)
class _UlyssesAttention:
    attention: Attention
    nodes: int
    group: Any

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        size, rank, (length, heads, _) = self.group.size(), self.group.rank(), query.shape
        if key.shape[1] % size:
            key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.tensor_split(size)[rank])
        query, key, value = map(self._by_heads, (query, key, value))
        output = self.attention(query, key, value, options)
        output = pad(output, (0, 0, 0, 0, 0, size * length - self.nodes))  # [size * n, own, D]
        sent = output.unflatten(0, (size, length)).transpose(1, 2).flatten(0, 1)
        counts = _counts(heads, size)
        traded: Tensor = _AllToAll.apply(sent, [counts[rank]] * size, counts, self.group)
        return traded.transpose(0, 1)

    def _by_heads(self, x: Tensor) -> Tensor:
        """From [n, H, D] to [N, own heads, D]."""
        size = self.group.size()
        own = (counts := _counts(x.shape[1], size))[self.group.rank()]
        traded: Tensor = _AllToAll.apply(x.transpose(0, 1), counts, [own] * size, self.group)
        return traded.view(size, own, *traded.shape[1:]).transpose(1, 2).flatten(0, 1)[: self.nodes]


def _counts(heads: int, size: int) -> list[int]:
    return [heads // size + (rank < heads % size) for rank in range(size)]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], taken: list[int], group: Any) -> Tensor:
        ctx.back = taken, sent, group
        output = x.new_empty(sum(taken), *x.shape[1:])
        dist.all_to_all_single(output, x.contiguous(), taken, sent, group=group)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(grad, *ctx.back), None, None, None
