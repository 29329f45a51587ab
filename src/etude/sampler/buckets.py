"""Packing a stream of weights into flat buckets, so that one transfer carries many tensors."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

BUCKET_BYTES = 256 << 20
ALIGNMENT = 16

Weights = Iterable[tuple[str, Tensor]]


class Bucket(NamedTuple):
    """Whole tensors, end to end, each starting at a multiple of `ALIGNMENT` bytes.

    There is never any padding, so this is also vLLM's packed format, which has padding only in
    its later releases.
    """

    contents: dict[str, list[Any]]
    """The tensors' `names`, `dtype_names` and `shapes`."""
    parts: list[Tensor]
    """The bytes, in pieces that need not be joined to be copied."""

    def joined(self) -> Tensor:
        return self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts)

    def unpack(self) -> Iterator[tuple[str, Tensor]]:
        data, start = self.joined(), 0
        for name, dtype_name, shape in zip(*self.contents.values(), strict=True):
            dtype = getattr(torch, dtype_name)
            end = start + math.prod(shape) * dtype.itemsize
            yield name, data[start:end].view(dtype).view(shape)
            start = end


def pack_buckets(weights: Weights, max_bytes: int | None = None) -> Iterator[Bucket]:
    """A bucket holds at most `max_bytes`, by default `BUCKET_BYTES`, or else one tensor."""
    limit = max_bytes or BUCKET_BYTES
    pending: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if pending and (size + tensor.nbytes > limit or size % ALIGNMENT):
            yield _take(pending)
            size = 0
        pending[name] = tensor
        size += tensor.nbytes
    if pending:
        yield _take(pending)


def _take(pending: dict[str, Tensor]) -> Bucket:
    """Make a bucket of these tensors, and empty `pending`."""
    contents: dict[str, list[Any]] = {
        "names": list(pending),
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in pending.values()],
        "shapes": [list(tensor.shape) for tensor in pending.values()],
    }
    parts = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in pending.values()]
    pending.clear()
    return Bucket(contents, parts)
