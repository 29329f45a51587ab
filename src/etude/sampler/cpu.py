"""The sampler's runner on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.core.tree import Ints
from etude.model.attention.blocked import (
    QueryBlock,
    attend,
    fits_sdpa,
)
from etude.model.attention.interface import Options
from etude.model.cpu.backend import DECODE_COSTS, PAIR_COST, SparseAttention, grouped_attention
from etude.sampler.runners import CachedAttention, TreeRunner

INITIAL_CPU_SLOTS = 2048


class CpuRunner(TreeRunner):
    """Uses small prefill chunks, a KV cache that grows, and sparse decoding."""

    costs = DECODE_COSTS
    prefill_tokens = 1024

    def attention(
        self, blocks: Sequence[QueryBlock], paths: Sequence[Ints] | None
    ) -> CachedAttention:
        sparse = None
        if paths and PAIR_COST * len(paths) * max(map(len, paths)) < self.costs.of(blocks):
            sparse = SparseAttention(paths)

        def attention(query: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
            if sparse and fits_sdpa(options) and keys.dtype == torch.float32:
                return sparse(query, keys, values, options)
            return attend(query, keys, values, blocks, options, grouped_attention)

        return attention

    def grown_size(self, size: int, needed: int) -> int:
        return min(max(2 * size, needed, INITIAL_CPU_SLOTS), self.capacity)
