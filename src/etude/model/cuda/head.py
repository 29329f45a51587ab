"""The fused output head: one pass over a chunk of logits each way, in Triton.

Logits leave the matmul as float32. In bfloat16 a logit near 20 is rounded to an eighth, and the
sampler and the learner would disagree by that much whenever they rounded it apart.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from etude.model.head import ChunkGradients, Head, HeadKernels

BLOCK = 4096


@triton.jit
def _normalise(
    logits: tl.tensor,
    log_sums: tl.tensor,
    entropy: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    top = tl.full([], -1e30, tl.float32)
    total = tl.zeros([], tl.float32)  # of exp(x - top)
    moment = tl.zeros([], tl.float32)  # of exp(x - top) * (x - top)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + row * VOCABULARY + columns, columns < VOCABULARY, -1e30)
        new_top = tl.maximum(top, tl.max(x, 0))
        rescale, weights = tl.exp(top - new_top), tl.exp(x - new_top)
        moment = rescale * (moment + total * (top - new_top)) + tl.sum(weights * (x - new_top), 0)
        total = rescale * total + tl.sum(weights, 0)
        top = new_top
    tl.store(log_sums + row, top + tl.log(total))
    tl.store(entropy + row, tl.log(total) - moment / total)


@triton.jit
def _gradient(
    logits: tl.tensor,
    log_sums: tl.tensor,
    entropy: tl.tensor,
    edges: tl.tensor,
    targets: tl.tensor,
    d_logprobs: tl.tensor,
    d_entropy: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    inverse_cap: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row's targets are those from `edges[row]` to `edges[row + 1]`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * VOCABULARY + columns, columns < VOCABULARY, 0.0)
    logp = tl.minimum(x - tl.load(log_sums + row), 0.0)
    d_log_sum = tl.load(d_entropy + row) * (logp + tl.load(entropy + row))
    # A confident token's gradient is a small difference, so it is taken before any rounding.
    direct = tl.zeros([BLOCK], tl.float32)
    for i in range(tl.load(edges + row), tl.load(edges + row + 1)):
        d = tl.load(d_logprobs + i)
        direct += tl.where(columns == tl.load(targets + i), d, 0.0)
        d_log_sum += d
    capped = x * inverse_cap
    result = (direct - tl.exp(logp) * d_log_sum) * (1 - capped * capped) * scale
    tl.store(output + row * VOCABULARY + columns, result, columns < VOCABULARY)


class FusedHead(HeadKernels):
    """The output head's work on a chunk of logits, as Triton kernels."""

    def __init__(self, chunk_bytes: int) -> None:
        self.chunk_logits = chunk_bytes // torch.float32.itemsize

    def project(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.dtype == torch.float32:
            return super().project(hidden, weight, bias)
        raw = torch.mm(hidden.flatten(0, -2), weight.T, out_dtype=torch.float32)
        raw = raw.view(*hidden.shape[:-1], len(weight))
        return raw if bias is None else raw.add_(bias)

    def add_weight_gradient(self, total: Tensor, d_logits: Tensor, hidden: Tensor) -> None:
        if d_logits.dtype == torch.float32:
            super().add_weight_gradient(total, d_logits, hidden)
        else:
            torch.addmm(total, d_logits.T, hidden, torch.float32, out=total)

    def apply_layer(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        head: Any = layer
        raw = self.project(hidden, head.weight, getattr(head, "bias", None))
        if hasattr(head, "adapt"):
            raw = head.adapt(hidden, raw)
        return raw

    def normalise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        rows, vocabulary = logits.shape
        log_sums, entropy = logits.new_empty(rows), logits.new_empty(rows)
        with torch.cuda.device_of(logits):
            _normalise[(rows,)](logits, log_sums, entropy, vocabulary, _block(logits), num_warps=8)
        return log_sums, entropy

    def gradient(
        self,
        logits: Tensor,
        normalisers: tuple[Tensor, Tensor],
        upstream: ChunkGradients,
        head: Head,
        temperature: float,
    ) -> Tensor:
        (rows, vocabulary), block = logits.shape, _block(logits)
        starts = torch.arange(rows + 1, device=logits.device)
        d_entropy = logits.new_zeros(rows) if upstream.d_entropy is None else upstream.d_entropy
        output = torch.empty_like(logits, dtype=head.weight.dtype)
        # Copies begin at aligned addresses. Triton compiles again for each slice that does not.
        small = [
            x.clone() for x in (*normalisers, upstream.targets, upstream.d_logprobs, d_entropy)
        ]
        with torch.cuda.device_of(logits):
            _gradient[(rows, triton.cdiv(vocabulary, block))](
                logits,
                *small[:2],
                torch.searchsorted(upstream.rows, starts, out_int32=True),
                *small[2:],
                output,
                head.scale / temperature,
                0.0 if head.softcap is None else temperature / head.softcap,
                vocabulary,
                block,
                num_warps=8,
            )
        return output


def _block(logits: Tensor) -> int:
    return min(BLOCK, int(triton.next_power_of_2(logits.shape[1])))
