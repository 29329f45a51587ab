"""The output head, which gives log-probs and entropy a chunk of logits at a time; the value head.

Shapes: R rows of hidden states, T targets (a row where the tree forks has several), V vocabulary.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm

from etude.core.tree import Ints
from etude.model.masks import RowMasks
from etude.optim import devices

VALUE_PREFIX = "value_head."
SAVED_CHUNKS = 4
"""This many chunks are saved for the backward pass. The rest are computed again."""


class ChunkGradients(NamedTuple):
    """The loss's gradient with respect to what was read from one chunk of logits."""

    rows: Tensor
    """[T], ascending: each target's row in the chunk."""
    targets: Tensor
    d_logprobs: Tensor
    d_entropy: Tensor | None
    """[R], or None if the loss does not read the entropy."""


class HeadKernels:
    """The work on one chunk of logits, in plain torch. A back end overrides what it does better."""

    chunk_logits = 1 << 27
    between_chunks: Callable[[], None] | None = None
    """Called while scoring, both ways, so that a shared model can serve others meanwhile."""

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, weight, bias)

    def project(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply hidden states by the head, to make logits."""
        return self.matmul(hidden, weight, bias)

    def add_weight_gradient(self, total: Tensor, d_logits: Tensor, hidden: Tensor) -> None:
        """Add one chunk's gradient of the head's weight to `total`, which is float32."""
        if d_logits.dtype == torch.float32:
            total.addmm_(d_logits.T, hidden)
        else:
            total += d_logits.T @ hidden

    def apply_layer(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        """The output of the model's own last layer, with any adapter, as `project` rounds it."""
        raw: Tensor = layer(hidden)
        return raw

    def normalise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's log-sum-exp and entropy."""
        logp = logits.log_softmax(-1)
        log_sums = logits.amax(-1) - logp.amax(-1)  # a masked column would lose every digit
        return log_sums, -logp.mul_(logits.softmax(-1)).sum(-1)

    def gradient(
        self,
        logits: Tensor,
        normalisers: tuple[Tensor, Tensor],
        upstream: ChunkGradients,
        head: "Head",
        temperature: float,
    ) -> Tensor:
        """The gradient of the last layer's output, in its dtype. `logits` may be overwritten."""
        entropy = normalisers[1]
        d_log_sum = torch.zeros_like(entropy).index_add_(0, upstream.rows, upstream.d_logprobs)
        d_log_sum = d_log_sum[:, None]
        if upstream.d_entropy is not None:
            surprise = logits.log_softmax(-1).add_(entropy[:, None])
            d_log_sum = surprise.mul_(upstream.d_entropy[:, None]).add_(d_log_sum)
        output = logits if head.softcap is None else None
        d = torch.softmax(logits, -1, out=output).mul_(-d_log_sum)
        d.index_put_((upstream.rows, upstream.targets), upstream.d_logprobs, accumulate=True)
        if head.softcap is not None:
            d.mul_(1 - logits.mul_(temperature / head.softcap).square_())
        if head.scale != temperature:
            d.mul_(head.scale / temperature)
        return d.to(head.weight.dtype)


@dataclass(frozen=True)
class Head:
    """A model's output head: a linear layer, and then any scale and soft cap."""

    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None

    def finish(self, raw: Tensor, temperature: float) -> Tensor:
        """Turn the linear layer's output into fp32 logits, in place where possible."""
        logits = raw.float()
        if self.softcap is not None:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)

    def score(
        self,
        hidden: Tensor,
        rows: Ints,
        targets: Ints,
        temperature: float,
        adapter: tuple[Tensor, Tensor] | None,
        kernels: HeadKernels,
        masks: RowMasks | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The log-prob of `targets[t]` after `hidden[rows[t]]` [T], and each row's entropy [R].

        An `adapter` is two factors, [R, rank] and [V, rank], whose product joins the logits.
        With `masks`, each row is normalised over the tokens that its own allows.
        """
        max_rows = max(kernels.chunk_logits // len(self.weight), 1)
        chunk_count = math.ceil(len(hidden) / max_rows)
        size = math.ceil(len(hidden) / chunk_count)  # even chunks: a thin last one is slow
        # Sorted on the host, so that finding a chunk's targets never waits for the device.
        order = np.argsort(rows, kind="stable")
        starts = np.arange(0, len(hidden) + size, size)
        cuts = np.searchsorted(rows[order], starts).tolist()
        chunks = [
            (slice(i * size, (i + 1) * size), slice(cuts[i], cuts[i + 1]))
            for i in range(len(cuts) - 1)
        ]
        indices = np.stack([rows[order] % size, targets[order], np.argsort(order)])
        local_rows, ordered_targets, unsort = devices.upload(indices, hidden.device)
        keep = SAVED_CHUNKS if torch.is_grad_enabled() else 0
        inputs = _HeadInputs(
            self, kernels, temperature, chunks, local_rows, ordered_targets, keep, masks
        )
        low, up = adapter or (None, None)
        logprobs, entropy = _ChunkedLogprobs.apply(hidden, self.weight, self.bias, low, up, inputs)
        return logprobs.index_select(0, unsort), entropy


@dataclass(frozen=True)
class _HeadInputs:
    """What scoring needs besides the tensors that have gradients."""

    head: Head
    kernels: HeadKernels
    temperature: float
    chunks: list[tuple[slice, slice]]
    """Each chunk's rows, and its targets."""
    rows: Tensor
    targets: Tensor
    keep: int
    """How many chunks of logits to save for the backward pass."""
    masks: RowMasks | None

    def each_chunk(self) -> Iterator[tuple[slice, slice]]:
        for chunk in self.chunks:
            if self.kernels.between_chunks:
                self.kernels.between_chunks()
            yield chunk

    def logits(self, chunk: slice, hidden: Tensor, weight: Tensor, *optional: Any) -> Tensor:
        bias, low, up = optional
        raw = self.kernels.project(hidden[chunk], weight, bias)
        if low is not None:
            raw += low[chunk] @ up.T
        logits = self.head.finish(raw, self.temperature)
        return logits if self.masks is None else self.masks[chunk].apply(logits)


class _ChunkedLogprobs(torch.autograd.Function):
    """Scores chunk by chunk. Plain autograd would keep every chunk until the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        low: Tensor | None,
        up: Tensor | None,
        inputs: _HeadInputs,
    ) -> tuple[Tensor, Tensor]:
        logprobs = hidden.new_empty(len(inputs.targets), dtype=torch.float32)
        log_sums, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        ctx.saved_logits = {}
        for chunk, chunk_targets in inputs.each_chunk():
            logits = inputs.logits(chunk, hidden, weight, bias, low, up)
            log_sums[chunk], entropy[chunk] = inputs.kernels.normalise(logits)
            rows, targets = inputs.rows[chunk_targets], inputs.targets[chunk_targets]
            logprobs[chunk_targets] = logits[rows, targets] - log_sums[chunk][rows]
            if len(ctx.saved_logits) < inputs.keep:
                ctx.saved_logits[chunk.start] = logits
            del logits
        ctx.save_for_backward(hidden, weight, bias, low, up, log_sums, entropy)
        ctx.inputs = inputs
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        d_logprobs, d_entropy = grads
        hidden, weight, bias, low, up, log_sums, entropy = ctx.saved_tensors
        inputs: _HeadInputs = ctx.inputs
        head, kernels = inputs.head, inputs.kernels
        if d_logprobs is None:
            d_logprobs = entropy.new_zeros(len(inputs.targets))
        d_hidden = torch.empty_like(hidden)
        _, trains_weight, trains_bias, *_ = ctx.needs_input_grad
        # After the first micro-batch, add to the gradient in place: a second copy is the largest
        # block that a step would ask for.
        accumulated = None
        if trains_weight and type(head.weight) is nn.Parameter:
            accumulated = head.weight.grad
        d_weight = accumulated if weight.dtype == torch.float32 else None
        d_bias = torch.zeros_like(bias, dtype=torch.float32) if trains_bias else None
        d_low = None if low is None else torch.zeros_like(low)
        d_up = None if up is None else torch.zeros_like(up, dtype=torch.float32)
        for chunk, chunk_targets in inputs.each_chunk():
            logits = ctx.saved_logits.pop(chunk.start, None)
            if logits is None:
                logits = inputs.logits(chunk, hidden, weight, bias, low, up)
            upstream = ChunkGradients(
                inputs.rows[chunk_targets],
                inputs.targets[chunk_targets],
                d_logprobs[chunk_targets],
                None if d_entropy is None else d_entropy[chunk],
            )
            normalisers = log_sums[chunk], entropy[chunk]
            d = kernels.gradient(logits, normalisers, upstream, head, inputs.temperature)
            del logits
            if d_bias is not None:
                d_bias += d.sum(0, dtype=torch.float32)
            d_hidden[chunk] = kernels.matmul(d, weight.T)
            if d_low is not None and d_up is not None:
                d_low[chunk] = d @ up
                d_up += d.T @ low[chunk]
            if trains_weight:
                if d_weight is None:
                    d_weight = torch.zeros_like(weight, dtype=torch.float32)
                kernels.add_weight_gradient(d_weight, d, hidden[chunk])
            del d
        return d_hidden, None if d_weight is accumulated else d_weight, d_bias, d_low, d_up, None


class ValueHead(nn.Module):
    """PPO's value head, on the same hidden states as the output head.

    It is a mean over normalised states, so that one learning rate suits models of every width.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, states: Tensor) -> Tensor:
        weight = self.weight.float()
        return rms_norm(states.float(), weight.shape) @ weight / len(weight) + self.bias
