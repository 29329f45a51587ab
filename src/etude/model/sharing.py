"""The start-up check: a model shares prefixes only if the tree reproduces its own logits."""

import logging

import numpy as np
import torch
from torch import Tensor

from etude.core.errors import describe
from etude.core.tree import Ints, TokenTree
from etude.model.attention import IMPLEMENTATION, Options, Unshareable
from etude.model.language_model import LanguageModel
from etude.model.tree_attention import TreeAttention

log = logging.getLogger(__name__)

SERVED_LAYERS = {"full_attention", "sliding_attention"}


@torch.no_grad()
def enable(model: LanguageModel) -> None:
    """Switch the model to tree attention, or leave it as it is and say why."""
    net = model.net
    if getattr(model.config, "attn_logit_softcapping", None):
        net.set_attn_implementation("eager")  # transformers' fused attention ignores the cap
    ordinary = net.config._attn_implementation
    sequences = _probe(len(model.head.weight))
    inputs = model.tensor(np.stack(sequences))
    expected = net(input_ids=inputs, use_cache=False).logits
    try:
        states = net.base_model(input_ids=inputs, use_cache=False).last_hidden_state
        model.plain_head = _close(model.logits(states), expected)
        if not model.plain_head:
            raise Unshareable("its output head is not a plain linear layer")
        _check_layers(model)
        net.set_attn_implementation(IMPLEMENTATION)
        model.cache_bytes = _check_tree(model, sequences, expected)
        model.shares = True
    except Exception as error:  # a model that was not written for this can fail in any way
        net.set_attn_implementation(ordinary)
        log.warning(
            "This %s model runs unshared, one sequence at a time, because %s. "
            "The numbers are the same; it is slower.",
            model.config.model_type,
            error if isinstance(error, Unshareable) else f"the tree raised {describe(error)}",
        )


def _probe(vocabulary: int) -> list[Ints]:
    """Three sequences that part at two depths."""
    tokens = np.random.default_rng(0).integers(0, vocabulary, (3, 12))
    tokens[1, :4] = tokens[0, :4]
    tokens[2, :8] = tokens[0, :8]
    return list(tokens)


def _close(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
    return bool((found - expected.float()).norm() <= tolerance * expected.float().norm())


def _check_layers(model: LanguageModel) -> None:
    """Refuse what only shows in sequences longer than the probe."""
    if others := set(getattr(model.config, "layer_types", None) or ()) - SERVED_LAYERS:
        raise Unshareable(f"it has {', '.join(sorted(others))} layers")
    for key in ("attention_chunk_size", "attn_temperature_tuning", "index_topk"):
        if getattr(model.config, key, None):
            raise Unshareable(f"it sets {key}")


def _check_tree(model: LanguageModel, sequences: list[Ints], expected: Tensor) -> int:
    """Compare the tree's logits with the model's own. Returns the cache's bytes a token."""
    tree = TokenTree.of(sequences)
    attention = TreeAttention(tree, model.device)
    windows, sizes = [], []

    def watched(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        windows.append(options.window)
        sizes.append(key[0].nbytes + value[0].nbytes)
        return attention(query, key, value, options)

    states = model.hidden(tree.tokens, tree.positions, watched)
    if len(sizes) < model.config.num_hidden_layers:
        raise Unshareable("some of its layers do not use attention")
    kinds = getattr(model.config, "layer_types", None) or ["sliding_attention"]
    window = getattr(model.config, "sliding_window", None)
    binds = window and window < (model.context_limit or torch.inf) and "sliding_attention" in kinds
    if binds and not any(windows):
        raise Unshareable("it applies its sliding window outside attention")
    if not _close(model.logits(states)[model.tensor(np.stack(tree.paths))], expected):
        raise Unshareable("its logits on a tree differ from its own")
    return sum(sizes) + states[0].nbytes
