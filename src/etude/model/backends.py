"""Which back end serves which device."""

import torch

from etude.model.backend import Backend
from etude.model.cpu.backend import CpuBackend
from etude.model.cuda.backend import CudaBackend

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def backend_class(device: torch.device) -> type[Backend]:
    return BACKENDS.get(device.type, Backend)


def backend_for(device: torch.device, compiles: bool = True) -> Backend:
    return backend_class(device)(device, compiles)
