"""PPO's value head, on the same hidden states as the output head."""

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

PREFIX = "value_head."


class ValueHead(nn.Module):
    """A mean over normalised states, so that one learning rate suits models of every width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, states: Tensor) -> Tensor:
        return (
            rms_norm(states.float(), self.weight.shape) @ self.weight / len(self.weight) + self.bias
        )
