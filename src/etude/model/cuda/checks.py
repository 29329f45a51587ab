"""Start-up checks: a fast path is trusted only once it has given the plain path's numbers."""

import logging
import textwrap
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from etude.core.errors import describe
from etude.core.tree import TokenTree
from etude.model.attention.interface import AttentionLayer, Options

log = logging.getLogger(__name__)

TRIAL_PREFIX = 300
"""Several blocks of keys, and enough for the sampler to split them."""

_reported: set[str] = set()


class Mismatch(Exception):
    """A fast path gave other numbers than the plain one."""


def passes(what: str, check: Callable[[], object]) -> bool:
    """Whether `check` returns. If it raises, the user is told that `what` is not used."""
    try:
        check()
    except Exception as error:  # a compiler or a driver can fail in any way
        report(what, error)
        return False
    return True


def report(what: str, error: Exception) -> None:
    """Warn, once in a process, that the fast path `what` is left out."""
    cause = str(error) if isinstance(error, Mismatch) else describe(error)
    log.debug("%s failed.", what, exc_info=error)
    if what not in _reported:
        _reported.add(what)
        summary = textwrap.shorten(cause.strip().split("\n\n")[0], 300)
        log.warning(
            "Running without %s, which failed a check (%s). The plain path is slower.",
            what,
            summary,
        )


def require_close(
    found: Iterable[Tensor], expected: Iterable[Tensor], dtype: torch.dtype, slack: float = 1.0
) -> None:
    """Raise `Mismatch` unless each pair agrees as two correct kernels do in `dtype`."""
    tolerance = slack * (1e-4 if dtype == torch.float32 else 3e-2)
    for fast, plain in zip(found, expected, strict=True):
        error, size = (fast.float() - plain.float()).norm(), plain.float().norm()
        if not error <= tolerance * size:
            raise Mismatch(f"its results differ from the plain ones by {error / size:.2%}")


def with_gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, and the inputs' gradients under a fixed random loss."""
    upstream = [noise(output.shape, output.dtype, output.device) for output in outputs]
    gradients = torch.autograd.grad(outputs, inputs, upstream, materialize_grads=True)
    return [*(output.detach() for output in outputs), *gradients]


def noise(shape: Sequence[int], dtype: torch.dtype, device: torch.device, seed: int = 0) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(tuple(shape), generator=generator, dtype=dtype, device=device)


def trial_inputs(
    shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device
) -> list[Tensor]:
    return [noise(shape, dtype, device, i).requires_grad_() for i, shape in enumerate(shapes, 1)]


def attention_inputs(
    kind: AttentionLayer, tokens: int, dtype: torch.dtype, device: torch.device
) -> tuple[list[Tensor], Options]:
    """Random queries, keys, values and any sinks for such a layer, and its options."""
    shapes: list[tuple[int, ...]] = [
        (tokens, kind.heads, kind.key_dim),
        (tokens, kind.kv_heads, kind.key_dim),
        (tokens, kind.kv_heads, kind.value_dim),
    ]
    inputs = trial_inputs([*shapes, (kind.heads,)] if kind.has_sinks else shapes, dtype, device)
    sinks = inputs[3] if kind.has_sinks else None
    return inputs, Options(kind.key_dim**-0.5, kind.window, kind.softcap, sinks)


def long_trial_tree(kind: AttentionLayer) -> TokenTree:
    """Four sequences in depth-first order. Three fork past the layer's window, so that it binds."""
    prefix = [0] * (min(kind.window or 0, 4096) + TRIAL_PREFIX)
    return TokenTree.of([prefix + [0] * 9, prefix + [1] * 5, prefix[:-7] + [2] * 5, [3] * 3])


def trial_tree(sequences: int, vocabulary: int) -> TokenTree:
    """Sequences of 64 tokens in groups of four, with a prefix that all share."""
    tokens = np.random.default_rng(0).integers(0, vocabulary, (sequences, 64))
    tokens[:, :13] = tokens[np.arange(sequences) // 4 * 4, :13]
    tokens[:, :5] = tokens[0, :5]
    return TokenTree.of(list(tokens))
