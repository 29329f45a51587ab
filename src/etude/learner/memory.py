"""How many tokens one backward pass may hold, and recomputing layers when it holds more."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn
from transformers.modeling_layers import GradientCheckpointingLayer

from etude.model.language_model import LanguageModel, body_of
from etude.model.mlp import GatedMLP

CPU_ACTIVATION_BYTES = 1.05e9
MIN_TOKENS, MAX_TOKENS = 256, 16_384


def default_budget(model: LanguageModel, trained: Iterable[Tensor], dtype: torch.dtype) -> int:
    """`trained` is what this process holds of the parameters that are."""
    values = model.config.num_hidden_layers * _kept_by_a_layer(model)
    room = CPU_ACTIVATION_BYTES
    if model.device.type == "cuda":
        gradients = 6 * sum(p.numel() for p in trained)  # not yet allocated
        room = (torch.cuda.mem_get_info(model.device)[0] - gradients) / 3
    tokens = int(room / (values * dtype.itemsize))
    return min(max(tokens, MIN_TOKENS), MAX_TOKENS)


def stretch(model: LanguageModel) -> float:
    """How many times more tokens fit when layers are recomputed.

    Then each layer's input is kept, on a CPU its attention's output too, and one layer's
    activations, gradients and scratch space.
    """
    layers, kept = len(layers_of(model)), _kept_by_a_layer(model)
    still = model.config.hidden_size * (2 if model.device.type == "cpu" else 1)
    return max(float(layers * kept / (layers * still + 3 * kept)), 1.0)


def _kept_by_a_layer(model: LanguageModel) -> int:
    """Values a token, counted on a Llama layer's two norms, attention and gated MLP."""
    width: int = model.config.hidden_size
    inner = getattr(model.config, "intermediate_size", None)
    copies = 2 if any(isinstance(module, GatedMLP) for module in model.modules()) else 4
    return 7 * width + copies * (inner if isinstance(inner, int) else 4 * width)


def layers_of(model: LanguageModel) -> list[nn.Module]:
    return [m for m in body_of(model.net).modules() if isinstance(m, GradientCheckpointingLayer)]


@contextmanager
def checkpointing(model: LanguageModel, keep_attention: bool) -> Iterator[None]:
    """Keep only each layer's input. transformers' own switch needs train mode, and so dropout.

    Attention over a long context costs as much as the rest of a layer, and its output is small.
    """
    layers, contexts = layers_of(model), noop_context_fn
    if keep_attention and model.device.type == "cpu":
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        contexts = partial(create_selective_checkpoint_contexts, [attention])
    for layer in layers:
        vars(layer)["forward"] = partial(
            checkpoint, layer.forward, use_reentrant=False, context_fn=contexts
        )
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
