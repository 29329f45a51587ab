"""Choosing and checking a device, and the few small operations that differ from one to another.

What differs in a language model's layers and attention is in `model.backend`.
"""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from etude.core.errors import describe
from etude.optim.torch_private import foreach_norm, has_onednn

log = logging.getLogger(__name__)


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def choose(device: str = "auto", dtype: str = "auto") -> tuple[torch.device, torch.dtype]:
    """The device and dtype to run on. A device that fails its check gives way to the CPU."""
    chosen = torch.device(best_device() if device == "auto" else device)
    fault = None if chosen.type == "cpu" else find_fault(chosen, dtype)
    if fault:
        log.warning("Running on the CPU: %s failed the start-up check (%s).", chosen, fault)
        chosen = torch.device("cpu")
    return chosen, _dtype_for(chosen, dtype)


def find_fault(device: torch.device, dtype: str = "auto") -> str | None:
    """Why masked attention and its gradient cannot be trusted on `device`, or None."""
    try:
        found = _attention_gradient(device, _dtype_for(device, dtype))
    except Exception as error:  # a missing driver is an AssertionError, a bad one anything at all
        return describe(error).splitlines()[0]
    expected = _attention_gradient(torch.device("cpu"), torch.float32)
    if not (found - expected).norm() <= 0.05 * expected.norm():
        return "its results differ from the CPU's"
    return None


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the kernels that CUDA has queued."""
    return torch.tensor(array).to(device, non_blocking=device.type == "cuda")


def download(tensor: Tensor) -> Callable[[], list[Any]]:
    """Begin a copy to the host. Reading it waits for no kernel that is queued after this call."""
    if tensor.device.type != "cuda":
        return tensor.clone().tolist
    host = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def read() -> list[Any]:
        copied.synchronize()
        return host.tolist()

    return read


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on its thread's current card, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def shared_memory(device: torch.device) -> int:
    """The most bytes of shared memory that one program of a kernel may have on this card."""
    card: Any = torch.cuda.get_device_properties(device)
    return int(card.shared_memory_per_block_optin)


def free_memory(device: torch.device) -> int | None:
    """The free bytes, with torch's unused cache. None for a device that uses the host's memory."""
    if device.type != "cuda":
        return None
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + idle)


def release_memory() -> None:
    """Hand back torch's unused cache, so that another process can have it."""
    torch.cuda.empty_cache()


def squared_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    if all(tensor.is_cpu for tensor in tensors):  # there a dot product is several times faster
        vectors = (tensor.reshape(-1) for tensor in tensors)
        return [torch.dot(vector, vector) for vector in vectors]
    return list(torch.stack(foreach_norm(tensors)).square())


def fast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype for work that needs little precision. Most CPUs emulate bfloat16, very slowly."""
    return torch.bfloat16 if tensor.is_cuda else tensor.dtype


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated, it is about 100 times slower than fp32 with AVX2."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@cache
def onednn_is_faster(device: torch.device) -> bool:
    """torch multiplies with Intel's MKL, which leaves an AMD processor's AVX-512 unused.

    The choice goes by the processor, never by timing, so that a run and its resume round alike.
    """
    if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        with suppress(OSError):
            return has_onednn() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _dtype_for(device: torch.device, dtype: str) -> torch.dtype:
    if dtype != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16}[dtype]
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def _attention_gradient(device: torch.device, dtype: torch.dtype) -> Tensor:
    x = torch.randn(1, 2, 16, 32, generator=torch.Generator().manual_seed(0), device="cpu")
    x = x.to(device, dtype).requires_grad_()
    mask = torch.ones(16, 16, dtype=torch.bool, device=device).tril()
    loss = scaled_dot_product_attention(x, x, x, mask).square().sum()
    return torch.autograd.grad(loss, x)[0].float().cpu()
