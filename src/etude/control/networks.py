"""The actor's and the critic's networks, and the normaliser before each."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from etude.core.errors import InputError, locate
from etude.optim.devices import onednn_is_faster
from etude.optim.torch_private import onednn_linear

NetworkFactory = Callable[[int, int], nn.Module]
MAX_DEVIATIONS = 10.0
ZERO, MINUS_ONE, LOG2_E = torch.tensor([0, -1, math.log2(math.e)], device="cpu")
ONEDNN_MIN_WORK = 1 << 20
"""In multiplications. A run has few shapes, so oneDNN soon repays the code it writes for each."""
WIDE_WORK, ONEDNN_WIDE_WORK = 1 << 28, 1 << 24
"""From this many multiplications in one layer, the cost of a call no longer counts."""
CHUNK_ROWS = 1536
"""About this many rows a thread go through a network at once. Fewer would not repay the calls."""
CACHED_NUMBERS = 1 << 17
"""An activation passes several times over this many a thread, which stay in a CPU's cache."""


def chunks_for(rows: Tensor) -> int:
    """How many parts to cut a batch into. A GPU takes it whole, since each part costs launches."""
    return max(len(rows) // (CHUNK_ROWS * torch.get_num_threads()), 1) if rows.is_cpu else 1


def suits_onednn(rows: int, weight: Tensor) -> bool:
    return rows * weight.numel() >= ONEDNN_MIN_WORK and onednn_is_faster(weight.device)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear`, through the faster library where nothing is recorded or traced."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return functional.linear(rows, weight, bias)
    multiply = onednn_linear if suits_onednn(len(rows), weight) else functional.linear
    return multiply(rows, weight, bias)


def _tanh_(x: Tensor) -> Tensor:
    """tanh in place. A CPU's sigmoid is four times as fast, which repays two more passes."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not x.is_cpu or x.numel() < 8192:
        return x.tanh_()
    return torch.add(MINUS_ONE, x.add_(x).sigmoid_(), alpha=2, out=x)


def _elu_(x: Tensor) -> Tensor:
    """ELU in place: the median of 0, x and exp(x) - 1. A CPU's exp2 repays three more passes."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not x.is_cpu:
        return functional.elu_(x)
    if x.numel() < 1 << 15:  # too few to repay the calls
        return functional.elu_(x)
    for block in x.view(-1).split(CACHED_NUMBERS * torch.get_num_threads()):
        torch.clamp(ZERO, block, (block * LOG2_E).exp2_().add_(MINUS_ONE), out=block)
    return x


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": _tanh_,
    "relu": torch.relu_,
    "elu": _elu_,
}


class Normaliser(nn.Module):
    """Standardises rows by a running mean and variance."""

    mean: Tensor
    variance: Tensor
    scale: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) * self.scale).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def update(self, rows: Tensor) -> None:
        """Chan's merge of two samples, which stays accurate when the mean dwarfs the spread."""
        self.count += len(rows)
        share = len(rows) / self.count
        offsets = rows - rows[0]
        centre = offsets.mean(0)
        moved = rows[0] - self.mean + centre
        variance = (offsets - centre).square().mean(0)
        self.variance.lerp_(variance, share).add_(moved.square() * share * (1 - share))
        self.mean += share * moved
        self.scale.copy_((self.variance + 1e-8).rsqrt())


class MLP(nn.Module):
    def __init__(self, widths: Sequence[int], activation: str, gain: float | None) -> None:
        """Orthogonal weights, with `gain` for the last layer. Without a gain, torch's default."""
        super().__init__()
        self.activate_ = ACTIVATIONS[activation]
        layers = [nn.Linear(*pair) for pair in pairwise(widths)]
        self.layers = nn.ModuleList(layers)
        self.pairs: list[tuple[Tensor, Tensor]] = [(layer.weight, layer.bias) for layer in layers]
        if gain is None:
            return
        for layer in layers:
            nn.init.orthogonal_(layer.weight, gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)

    def is_wide(self, rows: int) -> bool:
        """Whether a batch of this many rows gains more by quick products than by fewer calls."""
        weight = max((weight for weight, _ in self.pairs), key=torch.numel)
        least = ONEDNN_WIDE_WORK if onednn_is_faster(weight.device) else WIDE_WORK
        return rows * weight.numel() >= least

    def forward(self, rows: Tensor) -> Tensor:
        for weight, bias in self.pairs[:-1]:
            rows = self.activate_(linear(rows, weight, bias))
        return linear(rows, *self.pairs[-1])


def custom_network(make: NetworkFactory, inputs: int, outputs: int, key: str) -> nn.Module:
    """Build a user's network, in evaluation mode: with dropout, it would differ from itself."""
    try:
        module = make(inputs, outputs).eval()
        shape = tuple(module(torch.zeros(2, inputs)).shape)
    except Exception as error:
        raise InputError(f"{key}({inputs}, {outputs}) failed: {locate(error)}") from error
    if shape != (2, outputs):
        raise InputError(f"{key} turns the shape {(2, inputs)} into {shape}, not {(2, outputs)}.")
    return module


def for_acting(actor: nn.Module, rows: int) -> Callable[[Tensor, Tensor], Tensor]:
    """A function that gives the actor's outputs plus noise, valid until the weights change.

    For a few rows the calls cost more than their arithmetic, so an MLP's are made few and cheap:
    tanh(x) is 2 sigmoid(2x) - 1, whose constants go into the weights on either side.
    """
    if not isinstance(actor, MLP) or actor.is_wide(rows):
        return lambda rows, noise: actor(rows) + noise
    folds = actor.activate_ is _tanh_
    pairs = []
    for i, (weight, bias) in enumerate(actor.pairs):
        if folds and i:
            weight, bias = 2 * weight, bias - weight.sum(1)
        if folds and i + 1 < len(actor.pairs):
            weight, bias = 2 * weight, 2 * bias
        pairs.append((weight.t().contiguous(), bias))
    *hidden, (last, offset) = pairs
    activate_ = torch.sigmoid_ if folds else actor.activate_

    def act(rows: Tensor, noise: Tensor) -> Tensor:
        for weight, bias in hidden:
            rows = activate_(torch.addmm(bias, rows, weight))
        return (noise + offset).addmm_(rows, last)

    return act
