"""Counting the tokens that a mixture of experts sends to each expert."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def expert_count(layer: nn.Module) -> int:
    """0 unless it is a layer of experts."""
    return getattr(layer, "num_experts", 0) if type(layer).__name__.endswith("Experts") else 0


@contextmanager
def counting(model: nn.Module) -> Iterator[list[Tensor]]:
    """One tensor [experts] for each layer of experts, filled by the forward passes inside."""
    counts: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in model.modules():
            if size := expert_count(layer):
                device = next(layer.parameters()).device
                counts.append(torch.zeros(size, dtype=torch.int64, device=device))
                hook = layer.register_forward_pre_hook(
                    partial(_count, counts[-1]), with_kwargs=True
                )
                hooks.enter_context(hook)
        yield counts


def _count(counts: Tensor, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The chosen experts are the layer's one argument of integers."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.dtype == torch.int64:
            chosen = value.flatten()  # bincount would wait for the device, to learn the largest
            counts.index_add_(0, chosen, torch.ones_like(chosen))
            return
