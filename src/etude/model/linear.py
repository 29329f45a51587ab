"""A linear layer that is quick for the few rows of a decode step."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

FEW_ROWS = range(2, 129)


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. For a few rows on a CPU, BLAS is up to twice as fast with the weight first."""
    if not x.is_cpu or x.numel() // x.shape[-1] not in FEW_ROWS:
        return linear(x, weight, bias)
    output = torch.mm(weight, x.reshape(-1, x.shape[-1]).T).T.contiguous()
    if bias is not None:
        output += bias
    return output.view(*x.shape[:-1], -1)


class DecodeLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return project(input, self.weight, self.bias)


def tune_for_decoding(module: nn.Module) -> None:
    """Put a DecodeLinear with the same parameters in place of each plain linear layer."""
    for name, layer in list(module.named_modules()):
        if type(layer) is nn.Linear:
            tuned = DecodeLinear(layer.in_features, layer.out_features, device="meta")
            tuned.weight, tuned.bias = layer.weight, layer.bias
            module.set_submodule(name, tuned)
