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
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, states: Tensor) -> Tensor:
        weight = self.weight.float()
        return rms_norm(states.float(), weight.shape) @ weight / len(weight) + self.bias
