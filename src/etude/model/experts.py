"""Counting the tokens that a mixture of experts sends to each expert."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def counting(model: nn.Module) -> Iterator[list[Tensor]]:
    """One tensor [experts] for each layer of experts, filled by the forward passes inside."""
    counts: list[Tensor] = []
    with ExitStack() as hooks:
        for layer in model.modules():
            size = getattr(layer, "num_experts", None)
            if size and type(layer).__name__.endswith("Experts"):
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
            counts += torch.bincount(value.flatten(), minlength=len(counts))
            return
