"""The actor's outputs as a distribution: a Gaussian's means, then the logits of every branch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

FORBIDDEN = -1e30
"""Finite, so that a forbidden choice adds 0 x -1e30 to the entropy, and not NaN."""
HALF_LOG_TAU = 0.5 * math.log(math.tau)


class SampledActions(NamedTuple):
    numbers: Tensor | None  # (batch, continuous dimensions), not yet clipped
    choices: Tensor | None  # (batch, branches), each from 0


class ActionScores(NamedTuple):
    logprobs: Tensor
    entropy: Tensor  # the batch's mean
    backward: Callable[[Tensor, float], Tensor]
    """`backward(w, b)` is the outputs' gradient of `w . logprobs + b entropy`. Sets log_std's."""


class Branches(nn.Module):
    """Choices of any sizes, side by side in one row. The cost is that of the row, unpadded."""

    branch: Tensor
    first: Tensor
    place: Tensor

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.count, self.total = len(sizes), sum(sizes)
        self._even = (self.count, sizes[0]) if len(set(sizes)) == 1 else None
        lengths = torch.tensor(sizes, dtype=torch.long)
        branch = torch.repeat_interleave(lengths)
        first = lengths.cumsum(0) - lengths
        self.register_buffer("branch", branch, persistent=False)
        self.register_buffer("first", first, persistent=False)
        self.register_buffer("place", torch.arange(self.total) - first[branch], persistent=False)

    def score(self, logits: Tensor, choices: Tensor) -> ActionScores:
        logprobs, picks = self._log_softmax(logits), choices + self.first
        probs = logprobs.exp()
        terms = probs * logprobs

        def backward(weights: Tensor, bonus: float) -> Tensor:
            column = weights.unsqueeze(1)
            grad = (probs * -column).scatter_add_(1, picks, column.expand_as(picks))
            if bonus:
                grad.add_(
                    probs * self._spread(self._sums(terms)) - terms, alpha=bonus / len(logprobs)
                )
            return grad

        return ActionScores(
            logprobs.gather(1, picks).sum(1), terms.sum() / -len(logprobs), backward
        )

    def argmax(self, scores: Tensor) -> Tensor:
        if self.count == 1:
            return scores.argmax(1, keepdim=True)
        if self._even:
            return scores.reshape(-1, *self._even).argmax(2)
        is_best = scores == self._spread(self.reduce(scores, "amax", -math.inf))
        return self.reduce(torch.where(is_best, self.place, 0), "amax", 0)

    def reduce(self, row: Tensor, how: str, neutral: float) -> Tensor:
        """From (batch, total) to (batch, branches)."""
        start = row.new_full((row.shape[0], self.count), neutral)
        return start.scatter_reduce(1, self.branch.expand_as(row), row, how)

    def _log_softmax(self, logits: Tensor) -> Tensor:
        if self._even and self._even[1] < 16:  # a CPU vectorises along the last axis
            columns = logits.t().reshape(*self._even, -1)
            return columns.log_softmax(1).reshape(self.total, -1).t().contiguous()
        if self._even:
            return logits.reshape(-1, *self._even).log_softmax(2).flatten(1)
        shifted = logits - self._spread(self.reduce(logits, "amax", -math.inf))
        return shifted - self._spread(self._sums(shifted.exp()).log())

    def _sums(self, row: Tensor) -> Tensor:
        return row.reshape(-1, *self._even).sum(2) if self._even else self.reduce(row, "sum", 0)

    def _spread(self, each: Tensor) -> Tensor:
        return each if self.count == 1 else each.index_select(1, self.branch)


class Distribution(nn.Module):
    """A diagonal Gaussian over the numbers, and a categorical for each discrete branch."""

    def __init__(self, numbers: int, sizes: list[int], initial_std: float) -> None:
        super().__init__()
        self.numbers, self.outputs = numbers, numbers + sum(sizes)
        self.branches = Branches(sizes) if sizes else None
        std = torch.full((numbers,), math.log(initial_std))
        self.log_std = nn.Parameter(std) if numbers else None

    def noise(self, *shape: int) -> Tensor:
        """The mode of outputs plus this is a sample: Gaussian for numbers, Gumbel for choices."""
        parts = []
        if (log_std := self.log_std) is not None:
            parts.append(torch.randn(*shape, self.numbers, device=log_std.device) * log_std.exp())
        if branches := self.branches:
            uniform = torch.rand(*shape, branches.total, device=branches.first.device)
            parts.append(uniform.clamp_min_(1e-30).log_().neg_().log_().neg_())
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> SampledActions:
        means, logits = self._split(outputs)
        choices = self.branches.argmax(_masked(logits, mask)) if self.branches else None
        return SampledActions(means if self.numbers else None, choices)

    def score(self, outputs: Tensor, mask: Tensor | None, actions: SampledActions) -> ActionScores:
        means, logits = self._split(outputs)
        scores = []
        if self.log_std is not None and actions.numbers is not None:
            scores.append(_gaussian(means, self.log_std, actions.numbers))
        if self.branches and actions.choices is not None:
            scores.append(self.branches.score(_masked(logits, mask), actions.choices))
        if len(scores) == 1:
            return scores[0]
        continuous, discrete = scores
        return ActionScores(
            continuous.logprobs + discrete.logprobs,
            continuous.entropy + discrete.entropy,
            lambda *weights: torch.cat(
                [continuous.backward(*weights), discrete.backward(*weights)], 1
            ),
        )

    def _split(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if 0 < self.numbers < self.outputs:
            return outputs[:, : self.numbers], outputs[:, self.numbers :]
        return outputs, outputs


def _gaussian(means: Tensor, log_std: Tensor, numbers: Tensor) -> ActionScores:
    precision = (-log_std).exp()
    z = (numbers - means) * precision
    squares, spread = z * z, log_std.sum() + len(log_std) * HALF_LOG_TAU

    def backward(weights: Tensor, bonus: float) -> Tensor:
        torch.sub(weights @ squares, weights.sum() - bonus, out=log_std.grad)
        return z * precision * weights.unsqueeze(1)

    return ActionScores(
        torch.sub(-spread, squares.sum(1), alpha=0.5), spread + 0.5 * len(log_std), backward
    )


def gaussian_kl(old_means: Tensor, old_log_std: Tensor, means: Tensor, log_std: Tensor) -> Tensor:
    """The mean over a batch of KL(old, new)."""
    wider = 2 * (old_log_std - log_std)
    shifts = (old_means - means).square().mean(0) * (-2 * log_std).exp()
    return (wider.expm1() - wider + shifts).sum() / 2


def _masked(logits: Tensor, mask: Tensor | None) -> Tensor:
    return logits if mask is None else torch.where(mask, logits, FORBIDDEN)
