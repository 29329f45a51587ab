"""The learner's back-end interface, and its plain implementation, which runs on any device.

`model.cpu` and `model.cuda` override what they do better. The sampler's interface is
`sampler.runners.Runner`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from etude.core.tree import TokenTree
from etude.model.attention.blocked import BlockedAttention
from etude.model.attention.interface import Attention
from etude.model.head import HeadKernels
from etude.model.mlp import fuse_mlps
from etude.optim import devices

if TYPE_CHECKING:
    from etude.model.language_model import LanguageModel


class Backend:
    """Each model has its own, since what passes the start-up checks depends on the model."""

    name = "plain"
    uses_threads = False
    """Its work is done by the host's threads, which a sampler and a learner must divide."""
    workspace_bytes = 0
    """What a pass needs for a moment, however many tokens it has."""
    recompute_keeps: tuple[Any, ...] = ()
    """Operators whose output is kept when a layer is recomputed."""

    def __init__(self, device: torch.device, compiles: bool = True) -> None:
        self.device, self.compiles = device, compiles
        self.head = HeadKernels()
        self.kernels = {"attention": "blocked", "head": "plain", "layers": "eager"}
        """Which path each part takes, for the run's record."""

    def prepare(self, model: "LanguageModel", sharded: bool) -> None:
        """Fit a model that has just been loaded to the device."""
        fuse_mlps(model.net)

    def choose_kernels(self, model: "LanguageModel", dtype: torch.dtype) -> None:
        """Choose attention and the head. It reads only the model's shapes, so it may be sharded."""

    def prepare_training(self, model: "LanguageModel") -> None:
        """Fit an unsharded model for passes with a gradient."""

    def prepare_decoding(
        self, model: "LanguageModel", shared: dict[Any, Any]
    ) -> Callable[[], None]:
        """Fit a sampler's twin. Call the result whenever its weights change.

        Twins over one storage keep what they have in common in `shared`.
        """
        return lambda: None

    def tree_attention(self, tree: TokenTree) -> Attention:
        """Differentiable attention in which each node sees itself and its ancestors."""
        return BlockedAttention(tree, self.device)

    def free_memory(self) -> int | None:
        """Bytes, or None if the device has no memory of its own to budget."""
        return devices.free_memory(self.device)

    def offload(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Copy an activation out of the device's memory. Call the result to have it back."""
        copy = tensor.detach().cpu()
        return lambda: copy.to(self.device)
