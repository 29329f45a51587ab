"""How many tokens one backward pass may hold, and recomputing layers when it holds more."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from etude.core.engines import Branch
from etude.model.language_model import LanguageModel
from etude.model.mlp import GatedMLP

HOST_ACTIVATION_BYTES = 1.05e9
MIN_TOKENS, MAX_TOKENS = 256, 16_384
MAX_DEVICE_TOKENS = 65_536
"""Where a device's memory is budgeted, so that layers are not recomputed while there is room."""
TRANSIENT_LAYERS = 3
"""The backward pass's gradients and scratch space, in layers' worth of activations."""


def tokens_in(room: float, token_bytes: float, most: int) -> int:
    return min(max(int(room / token_bytes), MIN_TOKENS), most)


def estimate_token_bytes(model: LanguageModel, dtype: torch.dtype) -> float:
    """What a pass keeps for one token, from the model's configuration."""
    return float(model.config.num_hidden_layers * _kept_by_a_layer(model) * dtype.itemsize)


@torch.enable_grad()
def measure_token_bytes(model: LanguageModel) -> float:
    """What a pass needs for one token at its peak, from what two small ones save for backward.

    No formula knows what the compiler keeps, or an architecture that it was not written for.
    """

    def saved(sequences: int) -> int:
        storages = {}

        def note(tensor: Tensor) -> None:
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage

        with saved_tensors_hooks(note, lambda _: torch.empty(0)):
            model([Branch([i] * 65, [64]) for i in range(sequences)], 1.0)
        return sum(storage.nbytes() for storage in storages.values())

    kept = (saved(6) - saved(3)) / (3 * 64)
    return kept * (1 + TRANSIENT_LAYERS / max(len(model.layers), 1))


def recompute_factor(model: LanguageModel) -> float:
    """How many times more tokens fit when layers are recomputed.

    Then each layer's input is kept, with whatever the back end keeps, and one layer's activations,
    gradients and scratch space.
    """
    layers, kept = len(model.layers), _kept_by_a_layer(model)
    still = model.config.hidden_size * (1 + len(model.backend.recompute_keeps))
    return max(float(layers * kept / (layers * still + TRANSIENT_LAYERS * kept)), 1.0)


def _kept_by_a_layer(model: LanguageModel) -> int:
    """Values a token, counted on a Llama layer's two norms, attention and gated MLP."""
    width: int = model.config.hidden_size
    inner = getattr(model.config, "intermediate_size", None)
    copies = 2 if any(isinstance(module, GatedMLP) for module in model.modules()) else 4
    return 7 * width + copies * (inner if isinstance(inner, int) else 4 * width)


@contextmanager
def checkpointing(model: LanguageModel, keep_attention: bool) -> Iterator[None]:
    """Keep only each layer's input. transformers' own switch needs train mode, and so dropout."""
    contexts = noop_context_fn
    if keep_attention and model.backend.recompute_keeps:
        contexts = partial(create_selective_checkpoint_contexts, [*model.backend.recompute_keeps])
    replaced = {layer: vars(layer).get("forward") for layer in model.layers}
    for layer in replaced:
        vars(layer)["forward"] = partial(
            checkpoint, layer.forward, use_reentrant=False, context_fn=contexts
        )
    try:
        yield
    finally:
        for layer, forward in replaced.items():
            del vars(layer)["forward"]
            if forward is not None:
                vars(layer)["forward"] = forward
