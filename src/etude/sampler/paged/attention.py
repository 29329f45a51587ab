"""Paged attention as one opaque operator, so that a compiled layer serves prefill and decoding.

The operator finds the pass's batch in a context variable, and each call takes the next layer's
cache. Under a CUDA graph that happens once, at capture.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from etude.model.attention.interface import Attention, Options
from etude.sampler.paged.kernels import PagedBatch, paged_attention

_pass: ContextVar[tuple[PagedBatch, Iterator[int]]] = ContextVar("paged_pass")


@torch.library.custom_op("etude::paged_attention", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    batch, layers = _pass.get()
    options = Options(scale, window, softcap, sinks)
    return paged_attention(query, key, value, options, batch, next(layers))


@_attend.register_fake
def _shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(*query.shape[:2], value.shape[2])


class _PagedAttention:
    """An `Attention` that calls the paged operator, which torch.compile does not look into."""

    traceable = True

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        output: Tensor = _attend(
            query, key, value, options.scale, options.window, options.softcap, options.sinks
        )
        return output


@contextmanager
def attending(batch: PagedBatch) -> Iterator[Attention]:
    """Yield the attention for one forward pass over `batch`."""
    token = _pass.set((batch, itertools.count()))
    try:
        yield _PagedAttention()
    finally:
        _pass.reset(token)
