"""Activation offload: what the backward pass needs waits outside the device's memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from etude.runs.files import writing

LEAST_BYTES = 1 << 16


class _OnDisk:
    """In a file with no name, which the system frees however the process ends."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._dtype = tensor.shape, tensor.dtype
        with writing(Path(tempfile.gettempdir())):
            self._file: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def fetch(self) -> Tensor:
        tensor = torch.empty(self._shape, dtype=self._dtype)
        self._file.seek(0)
        self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return tensor


class _OnHost:
    def __init__(self, tensor: Tensor) -> None:
        self._device = tensor.device
        self._copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        self._copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)

    def fetch(self) -> Tensor:
        return self._copy.to(self._device, non_blocking=True)


def _pack(tensor: Tensor) -> Tensor | _OnDisk | _OnHost:
    weight = (tensor._base if tensor._is_view() else tensor).is_leaf  # type: ignore[union-attr]
    if weight or tensor.nbytes < LEAST_BYTES:
        return tensor.detach()
    return _OnDisk(tensor) if tensor.is_cpu else _OnHost(tensor)


@contextmanager
def offloading() -> Iterator[None]:
    """An accelerator's activations go to the host's memory, and a CPU's to a temporary file."""
    with saved_tensors_hooks(
        _pack, lambda kept: kept if isinstance(kept, Tensor) else kept.fetch()
    ):
        yield
