"""Muon: momentum, made orthogonal before it is applied.

torch's own takes only 2-D weights and iterates in bfloat16, which most CPUs emulate very slowly.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from etude.optim import devices
from etude.optim.shards import Shards

QUINTIC = (3.4445, -4.7750, 2.0315)
"""Keller Jordan's coefficients: five rounds bring each singular value to between 0.7 and 1.2."""
ROUNDS = 5
MOMENTUM = 0.95
ADAMW_RMS = 0.2
"""Updates are scaled to the size of AdamW's (Liu et al., 2025), so that one `lr` serves both."""


def orthogonalised(matrices: Tensor) -> Tensor:
    """Newton-Schulz, on each matrix of a stack alone."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)
    x = x.reshape(-1, *x.shape[-2:]).to(devices.fast_dtype(x))
    a, b, c = QUINTIC
    for _ in range(ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if tall else x).reshape(matrices.shape).to(matrices.dtype)


class Muon:
    def __init__(
        self, weights: Mapping[str, Tensor], weight_decay: float, shards: Shards | None = None
    ) -> None:
        self.state = {w: {"momentum": torch.zeros_like(w)} for w in weights.values()}
        self._weights, self._weight_decay, self._shards = weights, weight_decay, shards or Shards()

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for name, weight in self._weights.items():
            if weight.grad is not None:
                momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
                whole = self._shards.whole(name, weight.grad.lerp(momentum, MOMENTUM))  # Nesterov's
                update = self._shards.part(name, orthogonalised(whole))
                scale = ADAMW_RMS * math.sqrt(max(whole.shape[-2:]))
                weight.mul_(1 - lr * self._weight_decay).sub_(update, alpha=lr * scale)
