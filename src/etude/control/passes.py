"""Forward through the actor and the critic, to their losses, and back to their parameters' `grad`.

A pass takes a minibatch and the two losses, and returns the statistics of both in one list.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from etude.control.networks import MLP, chunks_for, linear
from etude.control.rollout import RolloutStorage

Loss = Callable[[Tensor, RolloutStorage], tuple[Tensor, ...]]
"""From a network's outputs: a mean loss's gradient by them, then statistics with a row each."""

aten = torch.ops.aten
ACTIVATION_BACKWARDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "tanh": lambda g, y: aten.tanh_backward.grad_input(g, y, grad_input=g),
    "relu": lambda g, y: aten.threshold_backward.grad_input(g, y, 0, grad_input=g),
    "elu": lambda g, y: aten.elu_backward.grad_input(g, 1, 1, 1, True, y, grad_input=g),
}
"""Each activation's backward pass, in place and from its output."""


class AutogradPass:
    """The forward and backward pass of any actor and critic, by autograd."""

    def __init__(self, actor: nn.Module, critic: nn.Module) -> None:
        self._networks = actor, critic

    def __call__(self, batch: RolloutStorage, losses: Sequence[Loss]) -> list[Tensor]:
        found = []
        for network in self._networks:
            network.zero_grad(set_to_none=False)
        for network, rows, loss in zip(self._networks, batch.inputs, losses, strict=True):
            with torch.enable_grad():
                outputs = network(rows)
            grad, *stats = loss(outputs.detach(), batch)
            if outputs.requires_grad:
                outputs.backward(grad)
            found += stats
        return found


class WideMlpPass:
    """Two MLPs, each by itself, with a hand-written backward. A CPU takes a chunk at a time."""

    def __init__(
        self, actor: MLP, critic: MLP, activation: str, gradients: Sequence[Tensor]
    ) -> None:
        """`gradients` has a flat tensor for each network, with all that it and its loss write."""
        self._networks, self._gradients = (actor, critic), gradients
        self._activation_backward = ACTIVATION_BACKWARDS[activation]

    def __call__(self, batch: RolloutStorage, losses: Sequence[Loss]) -> list[Tensor]:
        return [*self._in_chunks(0, batch, losses[0]), *self._in_chunks(1, batch, losses[1])]

    def _in_chunks(self, side: int, batch: RolloutStorage, loss: Loss) -> list[Tensor]:
        network, gradient = self._networks[side], self._gradients[side]
        count = chunks_for(batch.actor)
        if count == 1:
            return self._differentiate(network, batch.inputs[side], batch, loss)
        total, stats = torch.zeros_like(gradient), []
        split: list[Any] = [[None] * count if x is None else x.tensor_split(count) for x in batch]
        for chunk in map(RolloutStorage._make, zip(*split, strict=True)):
            stats.append(self._differentiate(network, chunk.inputs[side], chunk, loss))
            total.add_(gradient, alpha=len(chunk.actor) / len(batch.actor))
        gradient.copy_(total)
        return [torch.cat(parts) for parts in zip(*stats, strict=True)]

    def _differentiate(
        self, network: MLP, rows: Tensor, batch: RolloutStorage, loss: Loss
    ) -> list[Tensor]:
        layers = [rows]  # what each layer reads
        for pair in network.pairs[:-1]:
            layers.append(network.activate_(linear(layers[-1], *pair)))
        grad, *stats = loss(linear(layers[-1], *network.pairs[-1]), batch)
        for weight, bias in reversed(network.pairs):
            rows = layers.pop()
            assert weight.grad is not None
            torch.sum(grad, 0, out=bias.grad)
            weight.grad.copy_(_outer_sum(grad, rows))
            if layers:
                grad = self._activation_backward(linear(grad, weight.t()), rows)
        return stats


class PairedMlpPass:
    """Two MLPs with the same hidden layers as one batch of two, with a hand-written backward.

    At these sizes a call costs as much as its arithmetic, and a lone matmul keeps to one core. The
    parameters must be views of one tensor, and so must their gradients.
    """

    def __init__(self, actor: MLP, critic: MLP, activation: str) -> None:
        self._activate_ = actor.activate_
        self._activation_backward = ACTIVATION_BACKWARDS[activation]
        self._first, *middle, self._last = zip(actor.pairs, critic.pairs, strict=True)
        self._middle = [
            (
                _stacked(w, v),
                _stacked(b, c).unsqueeze(1),
                _stacked(w.grad, v.grad),
                _stacked(b.grad, c.grad),
            )
            for (w, b), (v, c) in middle
        ]

    def __call__(self, batch: RolloutStorage, losses: Sequence[Loss]) -> list[Tensor]:
        hidden = batch.actor.new_empty(2, len(batch.actor), len(self._first[0][1]))
        for rows, pair, out in zip(batch.inputs, self._first, hidden.unbind(), strict=True):
            torch.addmm(pair[1], rows, pair[0].t(), out=out)
        layers = [self._activate_(hidden)]  # each (2, batch, width)
        for weights, biases, _, _ in self._middle:
            layers.append(self._activate_(torch.baddbmm(biases, layers[-1], weights.mT)))

        found, grad = [], torch.empty_like(layers[-1])
        for loss, rows, pair, out in zip(
            losses, layers[-1].unbind(), self._last, grad.unbind(), strict=True
        ):
            output_grad, *stats = loss(linear(rows, *pair), batch)
            _set_gradients(*pair, rows, output_grad)
            torch.mm(output_grad, pair[0], out=out)
            found += stats

        for weights, _, weight_grads, bias_grads in reversed(self._middle):
            grad = self._activation_backward(grad, layers.pop())
            weight_grads.copy_(torch.bmm(grad.mT, layers[-1]))
            torch.sum(grad, 1, out=bias_grads)
            grad = torch.bmm(grad, weights)
        firsts = self._activation_backward(grad, layers.pop()).unbind()
        for first_grad, rows, pair in zip(firsts, batch.inputs, self._first, strict=True):
            _set_gradients(*pair, rows, first_grad)
        return found


def _outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`. oneDNN needs one of the two transposed in memory: let it be the smaller."""
    if left.shape[1] <= right.shape[1]:
        return linear(left.t(), right.t())
    return linear(right.t(), left.t()).t()


def _stacked(first: Tensor | None, second: Tensor | None) -> Tensor:
    """Two views of one storage as a stack, with no copy."""
    assert first is not None and second is not None
    apart = second.storage_offset() - first.storage_offset()
    return first.detach().as_strided((2, *first.shape), (int(apart), *first.stride()))


def _set_gradients(weight: Tensor, bias: Tensor, rows: Tensor, grad: Tensor) -> None:
    assert weight.grad is not None
    torch.sum(grad, 0, out=bias.grad)
    if rows.shape[1] < 16:  # BLAS is slow to write short rows
        weight.grad.copy_(rows.t().mm(grad).t())
    else:
        torch.mm(grad.t(), rows, out=weight.grad)
