"""torch.compile as Etude uses it. This is the only module that touches the compiler's settings."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from etude.core.paths import cache_folder

COMPILER = "inductor"
INDUCTOR_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}
"""That fusion is chosen by size, so the layers would be compiled again at a few thousand tokens."""
MAX_GRAPHS = 64
"""Every model and kind of layer in a process has its graphs under one function."""


def call_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """`function` is compiled whole, once for all sizes of its tensors."""
    from torch.fx.experimental import _config as shapes

    compiled = _compile(function, COMPILER)
    # Floats are a layer's constants. Two sizes that happen to be equal stay two sizes.
    with (
        torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS, specialize_float=True),
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        return compiled(*args)


@cache
def _compile(function: Callable[..., Any], compiler: str) -> Callable[..., Any]:
    _keep_compiled_code()
    options = INDUCTOR_OPTIONS if compiler == "inductor" else None
    return torch.compile(function, dynamic=True, fullgraph=True, backend=compiler, options=options)


def compile_errors() -> tuple[type[Exception], ...]:
    """What `call_compiled` raises if the function could not be compiled."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    return TorchDynamoException, FailOnRecompileLimitHit


def keep_static(tensor: Tensor) -> Tensor:
    """Its shape is a constant of any graph that reads it."""
    torch._dynamo.mark_static(tensor)
    return tensor


def _keep_compiled_code() -> None:
    """torch's own cache is a temporary folder, whose name it writes into the variable itself."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "compiled")
