"""Adam over one flat tensor. In a small network, a call per parameter outweighs the maths."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.adam import adam

from etude.control.config import ControlOptimizerConfig
from etude.core.errors import InputError

FILE = "optimizer.safetensors"
ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0}
ADAM |= {"fused": True, "amsgrad": False, "maximize": False}
RATE_FACTOR, MIN_RATE, MAX_RATE = 1.5, 1e-5, 1e-2


class FlatAdam:
    """Adam with its learning-rate schedule, over parameters that are views of one tensor."""

    def __init__(
        self, groups: Sequence[Sequence[nn.Parameter]], config: ControlOptimizerConfig
    ) -> None:
        """Each group's gradient is clipped by itself. Parameters and gradients become views."""
        self._config = config
        parameters = [p for group in groups for p in group]
        self.weights = torch.cat([p.detach().flatten() for p in parameters])
        self.gradient = gradient = torch.zeros_like(self.weights)
        sizes = [p.numel() for p in parameters]
        for p, weights, grad in zip(
            parameters, self.weights.split(sizes), gradient.split(sizes), strict=True
        ):
            p.data, p.grad = weights.view(p.shape), grad.view(p.shape)
        self.groups = gradient.split([sum(p.numel() for p in group) for group in groups])
        self._max_norm = self.weights.new_tensor(config.max_grad_norm)
        # A tensor, so that adapting it reads nothing back from the device.
        self.rate = self.weights.new_tensor(config.lr)
        self._state = {
            "exp_avg": torch.zeros_like(gradient),
            "exp_avg_sq": torch.zeros_like(gradient),
            "step": gradient.new_zeros(()),
            "rate": self.rate,
        }

    @property
    def tensors(self) -> list[Tensor]:
        """All that a step changes."""
        return [self.weights, *self._state.values()]

    def step(self) -> Tensor:
        """Clip and apply the gradient. Returns each group's gradient norm, before clipping."""
        norms = torch.stack([torch.linalg.vector_norm(group) for group in self.groups])
        if self._config.max_grad_norm:
            factors = (norms / self._max_norm).clamp_min_(1).unbind()
            for group, factor in zip(self.groups, factors, strict=True):
                group.div_(factor)
        mean, square, count, rate = self._state.values()
        settings: dict[str, Any] = ADAM | {"lr": rate, "eps": self._config.eps}
        adam([self.weights], [self.gradient], [mean], [square], [], [count], **settings)
        return norms

    def schedule(self, step: int, steps: int) -> None:
        if self._config.schedule == "linear":
            self.rate.fill_(self._config.lr * (1 - (step - 1) / steps))

    def adapt(self, kl: Tensor) -> None:
        """Move an adaptive rate, unless the KL is within a factor of two of its target."""
        config = self._config
        if config.schedule == "adaptive":
            # Written without an `if`, which would wait for the device.
            power = (kl < config.target_kl / 2).float() - (kl > config.target_kl * 2).float()
            self.rate.mul_((power * math.log(RATE_FACTOR)).exp())
            self.rate.clamp_(min(MIN_RATE, config.lr), max(MAX_RATE, config.lr))

    def save(self, folder: Path) -> None:
        save_file({name: value.cpu() for name, value in self._state.items()}, folder / FILE)

    def load(self, folder: Path) -> None:
        try:
            state = load_file(folder / FILE)
        except (OSError, SafetensorError) as error:
            raise InputError(f"The checkpoint {folder} is damaged: {error}") from error
        for name, value in self._state.items():
            value.copy_(state[name])
