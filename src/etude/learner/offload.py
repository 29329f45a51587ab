"""Activation offload: what the backward pass needs waits outside the device's memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from etude.model.backend import Backend

LEAST_BYTES = 1 << 16


@contextmanager
def offloading(backend: Backend) -> Iterator[None]:
    """An accelerator's activations go to the host's memory, and a CPU's to a temporary file."""

    def pack(tensor: Tensor) -> Tensor | Callable[[], Tensor]:
        weight = (tensor._base if tensor._is_view() else tensor).is_leaf  # type: ignore[union-attr]
        if weight or tensor.nbytes < LEAST_BYTES:
            return tensor.detach()
        return backend.offload(tensor)

    with saved_tensors_hooks(pack, lambda kept: kept if isinstance(kept, Tensor) else kept()):
        yield
