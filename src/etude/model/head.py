"""The output head: log-probs and entropy from hidden states, a chunk of logits at a time.

Shapes: R rows of hidden states, T targets (a row where the tree forks has several), V vocabulary.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from etude.model.products import linear

CHUNK_LOGITS = 1 << 23
"""Logits computed at once on a CPU (32 MB); an accelerator takes sixteen times as many."""
CACHED_LOGITS = 400_000
KEPT_CHUNKS = 4
"""This many chunks are kept for the backward pass. The rest are computed again."""


@dataclass(frozen=True)
class Head:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, raw: Tensor, temperature: float) -> Tensor:
        """From the linear layer's output to fp32 logits, in place where it can."""
        logits = raw.float()
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)

    def score(
        self,
        hidden: Tensor,
        rows: Tensor,
        targets: Tensor,
        temperature: float,
        adapter: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The log-prob of `targets[t]` after `hidden[rows[t]]` [T], and each row's entropy [R].

        An `adapter` is two factors, [R, rank] and [V, rank], whose product joins the logits.
        """
        keep = KEPT_CHUNKS if torch.is_grad_enabled() else 0
        scores: tuple[Tensor, Tensor] = _Score.apply(
            hidden,
            self.weight,
            self.bias,
            *(adapter or (None, None)),
            rows,
            targets,
            self,
            temperature,
            keep,
        )
        return scores


def _chunks(hidden: Tensor, rows: Tensor, head: Head) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's rows, and which targets read them."""
    most = max(CHUNK_LOGITS * (1 if hidden.is_cpu else 16) // len(head.weight), 1)
    size = -(-len(hidden) // -(-len(hidden) // most))  # even chunks: a thin last one is slow
    for start in range(0, len(hidden), size):
        yield slice(start, start + size), torch.where((rows >= start) & (rows < start + size))[0]


def _raw(chunk: slice, hidden: Tensor, weight: Tensor, bias: Any, low: Any, up: Any) -> Tensor:
    raw = linear(hidden[chunk], weight, bias)
    return raw if low is None else raw.addmm_(low[chunk], up.T)


def _normalisers(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp and entropy. A CPU takes a few rows at a time, within its cache."""
    totals, entropies = [], []
    for part in logits.split(
        max(CACHED_LOGITS // logits.shape[1], 2) if logits.is_cpu else 1 << 30
    ):
        logp = part.log_softmax(-1)
        totals.append(part[:, 0] - logp[:, 0])
        entropies.append(-logp.mul_(part.softmax(-1)).sum(-1))
    return torch.cat(totals), torch.cat(entropies)


class _Score(torch.autograd.Function):
    """Chunking under plain autograd would keep every chunk until the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        head: Head,
        temperature: float,
        keep: int,
    ) -> tuple[Tensor, Tensor]:
        logprobs = hidden.new_empty(len(targets), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        ctx.kept = {}
        for chunk, mine in _chunks(hidden, rows, head):
            logits = head.finish(_raw(chunk, hidden, weight, bias, low, up), temperature)
            totals, entropy[chunk] = _normalisers(logits)
            local = rows[mine] - chunk.start
            logprobs[mine] = logits[local, targets[mine]] - totals[local]
            if len(ctx.kept) < keep:
                ctx.kept[chunk.start] = logits
            del logits
        ctx.save_for_backward(hidden, weight, bias, low, up, rows, targets, entropy)
        ctx.head, ctx.temperature = head, temperature
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        d_logprobs, d_entropy = grads
        hidden, weight, bias, low, up, rows, targets, entropy = ctx.saved_tensors
        head, temperature = ctx.head, ctx.temperature
        if d_logprobs is None:
            d_logprobs = entropy.new_zeros(len(targets))
        d_rows = torch.zeros_like(entropy).index_add_(0, rows, d_logprobs)
        d_hidden = torch.empty_like(hidden)
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        # After the first micro-batch, add to what is gathered: a second copy is the largest
        # block that a step would ask for.
        gathered = head.weight.grad if trains_weight and type(head.weight) is Parameter else None
        d_weight = gathered if weight.dtype == torch.float32 else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if trains_bias else None
        d_low = None if low is None else torch.zeros_like(low)
        d_up = None if up is None else torch.zeros_like(up, dtype=torch.float32)
        for chunk, mine in _chunks(hidden, rows, head):
            logits = ctx.kept.pop(chunk.start, None)
            if logits is None:
                logits = head.finish(_raw(chunk, hidden, weight, bias, low, up), temperature)
            pull = d_rows[chunk, None]
            if d_entropy is not None:
                surprise = logits.log_softmax(-1).add_(entropy[chunk, None])
                pull = surprise.mul_(d_entropy[chunk, None]).add_(pull)
            spare = logits if head.softcap is None else None
            d = torch.softmax(logits, -1, out=spare).mul_(-pull)  # [chunk, V]
            where = (rows[mine] - chunk.start, targets[mine])
            d.index_put_(where, d_logprobs[mine], accumulate=True)
            if head.softcap is not None:
                d.mul_(1 - logits.mul_(temperature / head.softcap).square_())
            if head.scale != temperature:
                d.mul_(head.scale / temperature)
            if d_bias is not None:
                d_bias += d.sum(0)
            d = d.to(weight.dtype)
            d_hidden[chunk] = linear(d, weight.T)
            if d_low is not None and d_up is not None:
                d_low[chunk] = d @ up
                d_up += d.T @ low[chunk]
            if trains_weight and d_weight is None:
                d_weight = (d.T @ hidden[chunk]).float()
            elif d_weight is not None and d.dtype == torch.float32:
                d_weight.addmm_(d.T, hidden[chunk])
            elif d_weight is not None:
                d_weight += d.T @ hidden[chunk]
            del d, logits, spare
        return (
            d_hidden,
            None if d_weight is gathered else d_weight,
            d_bias,
            d_low,
            d_up,
            *[None] * 5,
        )
