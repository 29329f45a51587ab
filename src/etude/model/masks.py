"""Applying token masks to logits, alike in the sampler and the learner."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from etude.core.engines import TokenMask
from etude.core.tree import Ints
from etude.optim import devices

FORBIDDEN = -1e9
"""The learner's logit for a token that is not allowed. Infinity would make the entropy NaN."""


def forbidden(bitsets: Sequence[bytes], rows: Ints, logits: Tensor) -> Tensor:
    """Like `logits`: True where `bitsets[rows[i]]` lacks a token's bit. An empty one lacks none.

    Only the distinct sets go to the device, as bits. A set may be of a vocabulary that is padded
    otherwise, as a teacher's can be.
    """
    vocabulary, device = logits.shape[1], logits.device
    table = np.zeros((len(bitsets), -(-vocabulary // 8)), np.uint8)
    for row, bits in zip(table, bitsets, strict=True):
        known = np.frombuffer(bits, np.uint8)[: len(row)]
        row[: len(known) or None] = known if bits else 255
    places = torch.arange(8, dtype=torch.uint8, device=device)
    lacking = (devices.upload(table, device)[..., None] >> places) & 1 == 0
    return lacking.flatten(1)[:, :vocabulary].index_select(0, devices.upload(rows, device))


@dataclass(frozen=True)
class RowMasks:
    """A mask for each row of logits. They stay compressed until their rows' chunk is scored."""

    distinct: Sequence[TokenMask]
    """The first is empty."""
    rows: Ints
    """Each row's index in `distinct`."""

    @classmethod
    def of(cls, masks: Sequence[TokenMask]) -> Self:
        numbers = {b"": 0}
        rows = [numbers.setdefault(mask, len(numbers)) for mask in masks]
        return cls(list(numbers), np.array(rows, np.int64))

    def __getitem__(self, rows: slice | Ints) -> Self:
        return replace(self, rows=self.rows[rows])

    def apply(self, logits: Tensor) -> Tensor:
        """Rule out the tokens that are not allowed, in place."""
        if not self.rows.any():
            return logits
        used, rows = np.unique(self.rows, return_inverse=True)
        bitsets = [zlib.decompress(self.distinct[i]) if i else b"" for i in used]
        return logits.masked_fill_(forbidden(bitsets, rows, logits), FORBIDDEN)


def distinct_rows(nodes: Ints, masks: RowMasks | None) -> tuple[Ints, Ints, RowMasks | None]:
    """The rows of logits that targets need: their nodes, each target's row, and their masks.

    Targets share a row if they have the same node and the same mask.
    """
    keys = nodes if masks is None else nodes * len(masks.distinct) + masks.rows
    _, first, rows = np.unique(keys, return_index=True, return_inverse=True)
    return nodes[first], rows, None if masks is None else masks[first]
