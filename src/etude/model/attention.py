"""Tree attention, registered with transformers as an attention implementation.

Shapes: N tokens, H query heads, J key heads, D values a head; a block has Q queries and K keys.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from etude.model.blocks import Block

IMPLEMENTATION = "etude_tree"
CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a plan for each new shape: nearly every block has one."""
FOLDED_ROWS = 32
"""Up to this many queries, the heads that share a key head attend as one taller matrix."""


class Unshareable(Exception):
    """The model does something that tree attention would not reproduce."""


@dataclass(frozen=True)
class Options:
    """What a layer asks of attention."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    @property
    def fused(self) -> bool:
        """Whether torch's fused kernels can do it."""
        return self.softcap is None and self.sinks is None


Attention = Callable[[Tensor, Tensor, Tensor, Options], Tensor]
"""From a layer's queries [N, H, D], keys and values [N, J, D] to its output [N, H, D]."""


def _entry(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_attention: Attention | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache_position: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if tree_attention is None:
        raise Unshareable("its layers do not pass arguments on to attention")
    for name, given in {"mask": attention_mask, **others}.items():
        if isinstance(given, Tensor):
            raise Unshareable(f"its attention takes a {name} of its own")
    options = Options(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return tree_attention(query, key, value, options).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _entry)


def attend(
    query: Tensor, keys: Tensor, values: Tensor, blocks: Sequence[Block], options: Options
) -> Tensor:
    """Attention without gradients, block by block, over stores of keys and values."""
    outputs = []
    for block in blocks:
        rows = query[block.rows]
        fold = query.shape[1] // keys.shape[1] if len(rows) <= FOLDED_ROWS else 1
        index, mask = block.view(options.window, fold, query.dtype)
        key, value = keys.index_select(0, index), values.index_select(0, index)
        outputs.append(attend_block(rows, key, value, mask, options))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def attend_block(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options
) -> Tensor:
    rows, heads, _ = query.shape
    query, key, value = map(heads_first, (query, key, value))
    if len(mask) > rows:
        query = query.reshape(1, key.shape[1], len(mask), -1)
    group = query.shape[1] // key.shape[1]
    # CUDA's masked kernel needs equal head counts.
    if group > 1 and not (options.fused and query.is_cpu):
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if options.fused:
        grouped = query.shape[1] != key.shape[1]
        with sdpa_kernel(CUDA_KERNELS) if query.is_cuda else nullcontext():
            output = scaled_dot_product_attention(
                query, key, value, mask, scale=options.scale, enable_gqa=grouped
            )
    else:
        scores = (query @ key.mT).float() * options.scale
        if options.softcap is not None:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        scores = scores + mask
        total = scores.logsumexp(-1, keepdim=True)
        if options.sinks is not None:
            sinks = options.sinks.float().repeat_interleave(rows).view(total.shape)
            total = torch.logaddexp(total, sinks)
        output = (scores - total).exp().to(value.dtype) @ value
    return output.reshape(heads, rows, -1).transpose(0, 1)
