"""The CPU's runner: small prefill chunks, a cache that grows with use, and sparse decoding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from etude.core.tree import Ints
from etude.model.attention.blocked import attend
from etude.model.attention.blocks import Block
from etude.model.attention.interface import Options
from etude.model.cpu.attention import DECODE_COSTS, grouped_attention
from etude.model.cpu.sparse_attention import PAIR_COST, SparseAttention
from etude.sampler.runners import CachedAttention, TreeRunner

FIRST_SLOTS = 2048


class CpuRunner(TreeRunner):
    costs = DECODE_COSTS
    prefill_tokens = 1024

    def attention(self, blocks: Sequence[Block], paths: Sequence[Ints] | None) -> CachedAttention:
        sparse = None
        if paths and PAIR_COST * len(paths) * max(map(len, paths)) < self.costs.of(blocks):
            sparse = SparseAttention(paths)

        def attention(query: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
            if sparse and options.fused and keys.dtype == torch.float32:
                return sparse(query, keys, values, options)
            return attend(query, keys, values, blocks, options, grouped_attention)

        return attention

    def store_size(self, size: int, needed: int) -> int:
        return min(max(2 * size, needed, FIRST_SLOTS), self.capacity)
