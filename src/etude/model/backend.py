"""The learner's back-end interface, and its plain implementation, which runs on any device.

`model.cpu` and `model.cuda` override what they do better. The sampler's interface is
`sampler.scheduler.Runner`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from etude.core.tree import TokenTree
from etude.model.attention.blocked import BlockedAttention
from etude.model.attention.interface import Attention
from etude.model.head import HeadKernels
from etude.model.mlp import fuse_mlps
from etude.optim import devices


class Backend:
    """How one model runs on its device: which layers, attention and output head it uses.

    Each model has its own, since what passes the start-up checks depends on the model. The
    `model` that the methods take is the `LanguageModel` that holds this back end.
    """

    name = "plain"
    uses_threads = False
    """Whether the host's threads do the work, so that a sampler and a learner must divide them."""
    workspace_bytes = 0
    """What a pass needs for a moment, however many tokens it has."""
    recompute_keeps: tuple[Any, ...] = ()
    """Operators whose output is kept when a layer is recomputed."""
    mixer_call_cost: float = 1024
    """What one more call of a hybrid's mixer costs, in tokens. Launching its kernels takes long."""
    takes_mixer_kernels = False
    """Whether packages of kernels exist for mixers here, so that a missing one is worth a word."""
    has_mixer_kernels = False
    """Whether one is installed. A scan in plain torch keeps far more for its backward pass."""

    def __init__(self, device: torch.device, compiles: bool = True) -> None:
        self.device, self.compiles = device, compiles
        self.head = HeadKernels()
        self.kernels = {"attention": "blocked", "head": "plain", "layers": "eager"}
        """Which path each part takes, for the run's record."""

    def prepare(self, model: Any, sharded: bool) -> None:
        """Fit a model that has just been loaded to the device."""
        fuse_mlps(model.net)

    def choose_kernels(self, model: Any, dtype: torch.dtype) -> None:
        """Choose attention and the head. Only shapes are read, so the model may be sharded."""

    def prepare_training(self, model: Any) -> None:
        """Fit an unsharded model for passes with a gradient."""

    @staticmethod
    def copies_for_decoding(weight_bytes: float) -> bool:
        """Whether `prepare_decoding` gives a model this large a copy of its linear layers."""
        return False

    def prepare_decoding(self, model: Any, packed_layers: dict[Any, Any]) -> Callable[[], None]:
        """Fit a sampler's inference model. Call the result whenever its weights change.

        Models over one storage keep the layers that they have in common in `packed_layers`.
        """
        return lambda: None

    def tree_attention(self, tree: TokenTree) -> Attention:
        """Differentiable attention in which each node sees itself and its ancestors."""
        return BlockedAttention(tree, self.device)

    def free_memory(self) -> int | None:
        """The device's free bytes, or None if it has no memory of its own to budget."""
        return devices.free_memory(self.device)

    def offload(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Copy an activation out of the device's memory. Call the result to have it back."""
        copy = tensor.detach().cpu()
        return lambda: copy.to(self.device)
