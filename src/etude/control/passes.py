"""Forward through the actor and the critic, and back to their parameters' `grad`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from etude.control.networks import MLP, linear

Backward = Callable[[Tensor, Tensor], None]
"""Takes the gradients of the actor's outputs and of the critic's."""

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
        self._actor, self._critic = actor, critic

    def __call__(self, actor_rows: Tensor, critic_rows: Tensor) -> tuple[Tensor, Tensor, Backward]:
        with torch.enable_grad():
            ends = self._actor(actor_rows), self._critic(critic_rows)

        def backward(*grads: Tensor) -> None:
            for network in (self._actor, self._critic):
                network.zero_grad(set_to_none=False)
            for end, grad in zip(ends, grads, strict=True):
                if end.requires_grad:
                    end.backward(grad)

        return ends[0].detach(), ends[1].detach(), backward


class WideMlpPass:
    """Two MLPs, one after the other, with a hand-written backward whose products oneDNN makes."""

    def __init__(self, actor: MLP, critic: MLP, activation: str) -> None:
        self._networks = actor, critic
        self._activation_backward = ACTIVATION_BACKWARDS[activation]

    def __call__(self, actor_rows: Tensor, critic_rows: Tensor) -> tuple[Tensor, Tensor, Backward]:
        inputs, ends = ([actor_rows], [critic_rows]), []  # of each network, what each layer reads
        for network, layers in zip(self._networks, inputs, strict=True):
            for pair in network.pairs[:-1]:
                layers.append(network.activate_(linear(layers[-1], *pair)))
            ends.append(linear(layers[-1], *network.pairs[-1]))

        def backward(*grads: Tensor) -> None:
            for network, layers, grad in zip(self._networks, inputs, grads, strict=True):
                for weight, bias in reversed(network.pairs):
                    rows = layers.pop()
                    assert weight.grad is not None
                    torch.sum(grad, 0, out=bias.grad)
                    weight.grad.copy_(_outer_sum(grad, rows))
                    if layers:
                        grad = self._activation_backward(linear(grad, weight.t()), rows)

        return ends[0], ends[1], backward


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

    def __call__(self, actor_rows: Tensor, critic_rows: Tensor) -> tuple[Tensor, Tensor, Backward]:
        hidden = actor_rows.new_empty(2, len(actor_rows), len(self._first[0][1]))
        for rows, (weight, bias), out in zip(
            (actor_rows, critic_rows), self._first, hidden.unbind(), strict=True
        ):
            torch.addmm(bias, rows, weight.t(), out=out)
        layers = [self._activate_(hidden)]  # each (2, batch, width)
        for weights, biases, _, _ in self._middle:
            layers.append(self._activate_(torch.baddbmm(biases, layers[-1], weights.mT)))
        ends = layers[-1].unbind()

        def backward(*grads: Tensor) -> None:
            grad = torch.empty_like(layers[-1])
            for local_grad, rows, pair, out in zip(
                grads, ends, self._last, grad.unbind(), strict=True
            ):
                _set_gradients(*pair, rows, local_grad)
                torch.mm(local_grad, pair[0], out=out)
            for weights, _, weight_grads, bias_grads in reversed(self._middle):
                grad = self._activation_backward(grad, layers.pop())
                weight_grads.copy_(torch.bmm(grad.mT, layers[-1]))
                torch.sum(grad, 1, out=bias_grads)
                grad = torch.bmm(grad, weights)
            firsts = self._activation_backward(grad, layers.pop()).unbind()
            for local_grad, rows, pair in zip(
                firsts, (actor_rows, critic_rows), self._first, strict=True
            ):
                _set_gradients(*pair, rows, local_grad)

        return linear(ends[0], *self._last[0]), linear(ends[1], *self._last[1]), backward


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
