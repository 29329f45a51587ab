"""Forward through the actor and the critic, and back to their parameters' `grad`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from etude.control.networks import MLP

Back = Callable[[Tensor, Tensor], None]
"""Takes the gradients of the actor's outputs and of the critic's."""

aten = torch.ops.aten
SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "tanh": lambda g, y: aten.tanh_backward.grad_input(g, y, grad_input=g),
    "relu": lambda g, y: aten.threshold_backward.grad_input(g, y, 0, grad_input=g),
    "elu": lambda g, y: aten.elu_backward.grad_input(g, 1, 1, 1, True, y, grad_input=g),
}
"""Each activation's backward pass, in place and from its output."""


class Autograd:
    """For any two networks."""

    def __init__(self, actor: nn.Module, critic: nn.Module) -> None:
        self._actor, self._critic = actor, critic

    def __call__(self, seen: Tensor, known: Tensor) -> tuple[Tensor, Tensor, Back]:
        with torch.enable_grad():
            ends = self._actor(seen), self._critic(known)

        def back(*grads: Tensor) -> None:
            for network in (self._actor, self._critic):
                network.zero_grad(set_to_none=False)
            for end, grad in zip(ends, grads, strict=True):
                if end.requires_grad:
                    end.backward(grad)

        return ends[0].detach(), ends[1].detach(), back


class Twins:
    """Two MLPs with the same hidden layers as one batch of two, with the way back written out.

    At these sizes a call costs as much as its arithmetic, and a lone matmul keeps to one core. The
    parameters must be views of one tensor, and so must their gradients.
    """

    def __init__(self, actor: MLP, critic: MLP, activation: str) -> None:
        self._activate_, self._slope = actor.activate_, SLOPES[activation]
        self._first, *between, self._last = zip(actor.pairs, critic.pairs, strict=True)
        self._between = [
            (_both(w, v), _both(b, c).unsqueeze(1), _both(w.grad, v.grad), _both(b.grad, c.grad))
            for (w, b), (v, c) in between
        ]

    def __call__(self, seen: Tensor, known: Tensor) -> tuple[Tensor, Tensor, Back]:
        hidden = seen.new_empty(2, len(seen), len(self._first[0][1]))
        for rows, (weight, bias), out in zip(
            (seen, known), self._first, hidden.unbind(), strict=True
        ):
            torch.addmm(bias, rows, weight.t(), out=out)
        layers = [self._activate_(hidden)]  # each (2, batch, width)
        for weights, biases, _, _ in self._between:
            layers.append(self._activate_(torch.baddbmm(biases, layers[-1], weights.mT)))
        ends = layers[-1].unbind()

        def back(*grads: Tensor) -> None:
            grad = torch.empty_like(layers[-1])
            for own, rows, pair, out in zip(grads, ends, self._last, grad.unbind(), strict=True):
                _set_gradients(*pair, rows, own)
                torch.mm(own, pair[0], out=out)
            for weights, _, weight_grads, bias_grads in reversed(self._between):
                grad = self._slope(grad, layers.pop())
                weight_grads.copy_(torch.bmm(grad.mT, layers[-1]))
                torch.sum(grad, 1, out=bias_grads)
                grad = torch.bmm(grad, weights)
            firsts = self._slope(grad, layers.pop()).unbind()
            for own, rows, pair in zip(firsts, (seen, known), self._first, strict=True):
                _set_gradients(*pair, rows, own)

        return linear(ends[0], *self._last[0]), linear(ends[1], *self._last[1]), back


def _both(one: Tensor | None, other: Tensor | None) -> Tensor:
    """Two views of one storage as a stack, with no copy."""
    assert one is not None and other is not None
    apart = other.storage_offset() - one.storage_offset()
    return one.detach().as_strided((2, *one.shape), (int(apart), *one.stride()))


def _set_gradients(weight: Tensor, bias: Tensor, rows: Tensor, grad: Tensor) -> None:
    assert weight.grad is not None
    torch.sum(grad, 0, out=bias.grad)
    if rows.shape[1] < 16:  # BLAS is slow to write short rows
        weight.grad.copy_(rows.t().mm(grad).t())
    else:
        torch.mm(grad.t(), rows, out=weight.grad)
