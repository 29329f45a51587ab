"""Decoding attention for a CPU that reads keys where they lie.

Once replies have parted, a dense block gathers keys that only one of its queries can see. Here
scores are a product sampled at the visible pairs, and the output is a weighted sum of stored rows.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from etude.core.tree import Ints
from etude.model.attention import Options

PAIR_COST = 4
"""One query meeting one key here, in the units of `blocks.Costs`."""


@dataclass(frozen=True)
class _Pattern:
    visible: Tensor
    """Sparse [queries * heads, slots * key heads]."""
    places: Tensor
    """Where each of its entries goes in `padded`."""
    padded: Tensor
    """[queries * heads, longest path], for the softmax. Its padding stays at minus infinity."""


class SparseAttention:
    def __init__(self, paths: Sequence[Ints]) -> None:
        """`paths` holds the slots that each query sees, oldest first."""
        self._paths = paths
        self._patterns: dict[tuple[int | None, ...], _Pattern] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        shape = (query.shape[1], *keys.shape[:2])
        if (pattern := self._patterns.get((options.window, *shape))) is None:
            pattern = self._patterns[options.window, *shape] = self._pattern(options.window, *shape)
        visible, places, padded = pattern.visible, pattern.places, pattern.padded
        scores = torch.sparse.sampled_addmm(
            visible, query.flatten(0, 1), keys.flatten(0, 1).T, alpha=options.scale
        )
        padded.view(-1).scatter_(0, places, scores.values())
        output: Tensor = embedding_bag(
            visible.col_indices(),
            values.flatten(0, 1),
            visible.crow_indices(),
            mode="sum",
            per_sample_weights=padded.softmax(-1).view(-1).gather(0, places),
            include_last_offset=True,
        )
        return output.view(*query.shape[:2], -1)

    def _pattern(self, window: int | None, heads: int, slots: int, key_heads: int) -> _Pattern:
        seen = [np.sort(path[-window:] if window else path) for path in self._paths]
        shared = np.arange(heads)[:, None] // (heads // key_heads)
        columns = np.concatenate([(path * key_heads + shared).ravel() for path in seen])
        lengths = np.repeat([len(path) for path in seen], heads)
        starts = np.concatenate([[0], lengths.cumsum()])
        gaps = np.arange(len(lengths)) * lengths.max() - starts[:-1]
        with warnings.catch_warnings(action="ignore"):  # torch says that sparse tensors are in beta
            visible = torch.sparse_csr_tensor(
                torch.from_numpy(starts),
                torch.from_numpy(columns),
                torch.zeros(len(columns)),
                (len(lengths), slots * key_heads),
                check_invariants=False,
            )
        places = torch.from_numpy(np.arange(len(columns)) + gaps.repeat(lengths))
        return _Pattern(visible, places, torch.full((len(lengths), lengths.max()), -torch.inf))
