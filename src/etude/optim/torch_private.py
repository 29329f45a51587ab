"""Every use of torch's private interfaces, none of which a torch release promises to keep.

No other module names one. `tests/optim/test_torch_private.py` checks each against the installed
torch. They are looked up when called, so a missing one breaks only the path that needs it.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from etude.core.paths import cache_folder

COMPILER = "inductor"
INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False, "shape_padding": False}
"""Both are chosen by size, so the layers would be compiled again for other numbers of tokens."""
MAX_GRAPHS = 64
"""Every model and kind of layer in a process has its graphs under one function."""

# oneDNN's linear operators, which torch's compiler uses on a CPU.


def has_onednn() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_pack(weight: Tensor) -> Tensor:
    """Rearrange a weight into the layout that oneDNN multiplies fastest."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, 32)
    return packed


def onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
) -> Tensor:
    """A linear layer over a plain or packed weight. The activation "swish" is SiLU."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        _contiguous(x), weight, bias, activation, [], ""
    )
    return output


def _contiguous(x: Tensor) -> Tensor:
    """Shuffling channels transposes with vector instructions, three times as fast as a copy."""
    if x.ndim != 2 or x.is_contiguous() or not x.T.is_contiguous():
        return x.contiguous()
    channels_last = x.T.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return torch.channel_shuffle(channels_last, x.shape[1]).view(x.shape)


def onednn_linear_mul(x: Tensor, weight: Tensor, bias: Tensor | None, factor: Tensor) -> Tensor:
    """A linear layer's output times `factor`, in one pass."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise.binary(
        x.contiguous(), factor, weight, bias, "mul"
    )
    return output


# FlashAttention's operators. Unlike the public functions, they expose each query's log-sum-exp,
# so a caller can gather keys again in the backward pass and need not keep them.


def cpu_flash_forward_op() -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


def cpu_flash_backward_op() -> Any:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


# One kernel launch for a list of tensors.


def foreach_norm(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(list(tensors)))


def foreach_scale(tensors: Sequence[Tensor], factor: float) -> None:
    torch._foreach_mul_(list(tensors), factor)


def foreach_copy(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(destinations), list(sources))


# Tensors and CUDA.


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


# Device meshes and DTensors.


def unflatten_mesh(mesh: Any, sizes: Mapping[str, int]) -> Any:
    """A flat mesh's ranks as a grid with these dimensions. One size may be -1."""
    rest = mesh.size() // abs(math.prod(sizes.values()))
    return mesh._unflatten(0, tuple(rest if n < 0 else n for n in sizes.values()), tuple(sizes))


def local_box(tensor: Any) -> tuple[slice, ...]:
    """Where this rank's shard of a DTensor lies in the whole, as torch's checkpoints find it."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


def like(parameter: Any, local: Tensor) -> Any:
    """A DTensor with a parameter's layout. `from_local` would move `local` to the mesh's device."""
    mesh, shape, stride = parameter.device_mesh, parameter.shape, parameter.stride()
    kind, on_meta = type(parameter.detach()), local.detach().to("meta")
    spec = kind.from_local(on_meta, mesh, parameter.placements, shape=shape, stride=stride)._spec
    return kind(local.detach(), spec, requires_grad=False)


# torch.compile's settings.


def call_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, compiled as one graph that serves all sizes of its tensors."""
    from torch.fx.experimental import _config as shapes

    compiled = _compile(function, COMPILER)
    # Floats are a layer's constants. Two sizes that happen to be equal stay two sizes.
    with (
        torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS, specialize_float=True),
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return compiled(*args)


def compile_errors() -> tuple[type[Exception], ...]:
    """The errors that `call_compiled` raises if the function cannot be compiled."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    return TorchDynamoException, FailOnRecompileLimitHit


@cache
def _compile(function: Callable[..., Any], compiler: str) -> Callable[..., Any]:
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch's default cache is a temporary folder, whose name it writes into the variable itself.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")
    options = INDUCTOR_OPTIONS if compiler == "inductor" else None
    return torch.compile(function, dynamic=True, fullgraph=True, backend=compiler, options=options)
