"""Decoding attention for a CPU that reads keys where they lie.

Once replies have parted, a dense block gathers keys that only one of its queries can see. Here
scores are a product sampled at the visible pairs, and the output is a weighted sum of stored rows.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from etude.core.tree import Ints
from etude.model.attention.interface import Options

PAIR_COST = 4
"""One query meeting one key here, in the units of `blocks.Costs`."""


class SparseAttention:
    def __init__(self, paths: Sequence[Ints]) -> None:
        """`paths` holds the slots that each query sees, oldest first."""
        self._paths = paths
        self._patterns: dict[tuple[int | None, ...], Tensor] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        shape = (query.shape[1], *keys.shape[:2])
        if (visible := self._patterns.get((options.window, *shape))) is None:
            visible = self._patterns[options.window, *shape] = self._pattern(options.window, *shape)
        scores = torch.sparse.sampled_addmm(
            visible, query.flatten(0, 1), keys.flatten(0, 1).T, alpha=options.scale
        )
        output: Tensor = torch.embedding_bag(
            values.flatten(0, 1),
            visible.col_indices(),
            visible.crow_indices(),
            per_sample_weights=scores.values().view(visible.shape[0], -1).softmax(-1).view(-1),
            include_last_offset=True,
        )[0]
        return output.view(*query.shape[:2], -1)

    def _pattern(self, window: int | None, heads: int, slots: int, key_heads: int) -> Tensor:
        """Sparse [queries * heads, slots * key heads], with rows of one length for the softmax.

        A shorter path is padded with its last slot, at minus infinity.
        """
        seen = [path[-window:] if window else path for path in self._paths]
        longest = max(map(len, seen))
        places = np.empty((len(seen), 1, longest), dtype=np.int32)
        mask = np.zeros((len(seen), heads, longest), dtype=np.float32)
        for row, path in enumerate(seen):
            places[row, 0, : len(path)], places[row, 0, len(path) :] = path, path[-1]
            mask[row, :, len(path) :] = -np.inf
        shared = np.arange(heads, dtype=np.int32)[:, None] // (heads // key_heads)
        with warnings.catch_warnings(action="ignore"):  # torch says that sparse tensors are in beta
            return torch.sparse_csr_tensor(
                torch.arange(0, mask.size + 1, longest, dtype=torch.int32),
                torch.from_numpy((places * key_heads + shared).ravel()),
                torch.from_numpy(mask.ravel()),
                (len(seen) * heads, slots * key_heads),
                check_invariants=False,
            )
