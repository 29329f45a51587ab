"""The start-up check: a model shares prefixes only if the tree reproduces its own logits."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor
from transformers.utils import logging as transformers_logging

from etude.core.errors import describe
from etude.core.images import Image
from etude.core.tree import Ints, TokenTree
from etude.model import routing
from etude.model.attention.interface import (
    IMPLEMENTATION,
    Attention,
    AttentionLayer,
    Options,
    Unshareable,
)
from etude.model.language_model import LanguageModel, decoder_of
from etude.model.mixers import wrap_mixers
from etude.model.scan import Scan, States, TreeScan
from etude.model.transformers_private import attention_implementation
from etude.model.vision import Vision
from etude.model.wrapper import unwrap

log = logging.getLogger(__name__)

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
MIXER_LAYERS = {"linear_attention", "conv", "hybrid"}
PER_TOKEN_LAYERS = {"mlp", "moe"}


@torch.no_grad()
def enable_sharing(model: LanguageModel, processor: Any = None) -> None:
    """Switch the model to the tree, or leave it as it is and say why."""
    with _advice_on_kernels(model.backend.takes_mixer_kernels):
        _enable_sharing(model, processor)


def use_tree(net: Any) -> None:
    """Make the layers take a pass's attention, scan and routes. No weight is read."""
    _set_attention(net, IMPLEMENTATION)
    wrap_mixers(decoder_of(net))
    routing.wrap_routers(decoder_of(net))


@contextmanager
def _advice_on_kernels(applies: bool) -> Iterator[None]:
    """transformers names each missing package of mixer kernels once, even on a CPU."""
    verbosity = transformers_logging.get_verbosity()
    if not applies:
        transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def _enable_sharing(model: LanguageModel, processor: Any) -> None:
    net = model.net
    if getattr(model.config, "attn_logit_softcapping", None):
        _set_attention(net, "eager")  # transformers' fused attention ignores the cap
    original_attention = attention_implementation(model.config)
    sequences = _probe(len(model.head.weight))
    inputs = model.tensor(np.stack(sequences))
    with routing.recording_routes(routing.expert_layers(decoder_of(net))) as recorded:
        expected = _own_logits(model, input_ids=inputs)
    check_images = _image_check(model, processor) if processor else None
    try:
        states = decoder_of(net)(input_ids=inputs, use_cache=False).last_hidden_state
        model.has_linear_head = _close(model.logits(states), expected)
        if not model.has_linear_head:
            raise Unshareable("its output head is not a plain linear layer")
        if obstacle := obstacle_in_config(model):
            raise Unshareable(obstacle)
        use_tree(net)
        _check_tree(model, sequences, expected, _if_alike(recorded))
        model.shares_prefixes = True
    except Exception as error:  # a model that was not written for this can fail in any way
        _set_attention(net, original_attention)
        unwrap(net)
        model.mixer_states = {}
        log.warning(
            "This %s model runs unshared, one sequence at a time, because %s. "
            "The numbers are the same; it is slower.",
            model.config.model_type,
            error if isinstance(error, Unshareable) else f"the tree raised {describe(error)}",
        )
    if model.shares_prefixes:
        model.route_shape = _replayable_routes(model, TokenTree.of(sequences))
    if check_images:
        check_images()


def _own_logits(model: LanguageModel, **inputs: Any) -> Tensor:
    """In the dtype that the model computes in, which sets the tolerance. Some return float32."""
    logits: Tensor = model.net(**inputs, use_cache=False).logits
    return logits.to(model.head.weight.dtype)


def _if_alike(recorded: Callable[[], Tensor]) -> Tensor | None:
    """The recorded routes, unless there are none, or the layers' have different shapes."""
    try:
        return recorded()
    except RuntimeError:
        return None


def _set_attention(net: Any, name: str) -> None:
    """Set the language model's attention implementation. An image encoder keeps its own."""
    composite = net.config.get_text_config() is not net.config
    net.set_attn_implementation({"text_config": name} if composite else name)


def _probe(vocabulary: int) -> list[Ints]:
    """Three sequences that part at two depths."""
    tokens = np.random.default_rng(0).integers(0, vocabulary, (3, 12))
    tokens[1, :4] = tokens[0, :4]
    tokens[2, :8] = tokens[0, :8]
    return list(tokens)


def _close(found: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 if expected.dtype == torch.float32 else 5e-2
    return bool((found - expected.float()).norm() <= tolerance * expected.float().norm())


def _within_rounding(
    model: LanguageModel, sequences: list[Ints], found: Tensor, expected: Tensor
) -> bool:
    """Whether the logits differ by no more than the model's do on another attention kernel.

    In bfloat16 a deep model may differ from itself by several percent.
    """
    if expected.dtype == torch.float32:
        return False
    _set_attention(model.net, "eager")
    unwrap(model.net)
    again = _own_logits(model, input_ids=model.tensor(np.stack(sequences))).float()
    use_tree(model.net)
    return bool((found - expected.float()).norm() <= 2 * (again - expected.float()).norm())


def _image_check(model: LanguageModel, processor: Any) -> Callable[[], None] | None:
    """Take the model's own logits for an image now, to compare with the tree's once that is on."""
    noise = np.random.default_rng(0).integers(0, 256, (56, 112, 3), dtype=np.uint8)
    image = Image(PIL.Image.fromarray(noise))
    try:
        vision = Vision(model.net, _with_one_tile(processor))
        inputs = vision.inputs(image, "Hi").to(device=model.device, dtype=model.net.dtype)
        tokens = int((inputs["input_ids"] == vision.token_id).sum())
        features = len(vision.features(image))
        if tokens != features:  # on CUDA, the pass would end the process
            raise ValueError(f"it has {tokens} tokens for {features} features")
        expected = _own_logits(model, **inputs)[0]
    except Exception as error:
        model.no_vision_reason = f"a trial image raised {describe(error)}"
        return None

    def check() -> None:
        image_tokens = vision.tokens(image)
        tree = TokenTree.of(
            [[*image_tokens, *inputs["input_ids"][0, len(image_tokens) :].tolist()]]
        )
        model.vision = vision
        model.no_vision_reason = "its image tokens are not plain causal ones"
        try:
            states = model.tree_states(tree, [image])
            same = model.shares_prefixes and _close(model.logits(states), expected)
        except Exception:
            same = False
        model.vision = Vision(model.net, processor) if same else None

    return check


def _with_one_tile(processor: Any) -> Any:
    """A processor that does not split images. 17 tiles would take minutes on a CPU."""
    if getattr(processor.image_processor, "do_image_splitting", False):
        processor = copy.copy(processor)
        processor.image_processor = copy.copy(processor.image_processor)
        processor.image_processor.do_image_splitting = False
    return processor


def obstacle_in_config(model: LanguageModel) -> str | None:
    """Why a model cannot share, where that only shows in sequences longer than the probe."""
    supported = ATTENTION_LAYERS | MIXER_LAYERS | PER_TOKEN_LAYERS
    if others := set(getattr(model.config, "layer_types", None) or ()) - supported:
        return f"it has {', '.join(sorted(others))} layers"
    for key in ("attention_chunk_size", "attn_temperature_tuning", "index_topk"):
        if model.size(key):
            return f"it sets {key}"
    return None


def _check_tree(
    model: LanguageModel, sequences: list[Ints], expected: Tensor, routes: Tensor | None
) -> None:
    """Compare the tree's logits with the model's own, and note how its layers call attention.

    The tree takes the model's own `routes`, since rounding would otherwise change some experts.
    """
    tree = TokenTree.of(sequences)
    if routes is not None:
        routes = routes[model.tensor(np.unique(tree.paths, return_index=True)[1])]
    attention = model.backend.tree_attention(tree)
    layers, sizes = [], []

    def recording_attention(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        layers.append(AttentionLayer.of(query, key, value, options))
        sizes.append(key[0].nbytes + value[0].nbytes)
        return attention(query, key, value, options)

    def check(attention: Attention, scan: Scan) -> Tensor:
        with routing.replaying(routes):
            states = model.hidden_states(tree.tokens, tree.positions, attention, (), scan)
        found = model.logits(states)[model.tensor(np.stack(tree.paths))]
        if not (_close(found, expected) or _within_rounding(model, sequences, found, expected)):
            raise Unshareable("its logits on a tree differ from its own")
        return states

    # A call costs nothing here, so that states are handed on at every fork.
    store = _ShapeStore()
    scan = TreeScan(tree.parents, 0, model.device, store, {int(tree.paths[0][-1]): 0})
    states = check(recording_attention, scan)
    kinds = getattr(model.config, "layer_types", None) or ["sliding_attention"]
    per_token = sum(kind in PER_TOKEN_LAYERS for kind in kinds)
    if not layers or len(layers) + len(store.shapes) + per_token < model.config.num_hidden_layers:
        raise Unshareable("some of its layers do not use attention")
    window = model.size("sliding_window")
    binds = window and window < (model.context_limit or torch.inf) and "sliding_attention" in kinds
    if binds and not any(layer.window for layer in layers):
        raise Unshareable("it applies its sliding window outside attention")
    if store.shapes:  # a token at a time, as in decoding, a mixer takes other kernels
        every_node = dict.fromkeys(range(len(tree)), 0)
        check(attention, TreeScan(tree.parents, 0, model.device, _ShapeStore(), every_node))
    model.attention_layers = layers
    model.mixer_states = store.shapes
    model.kv_bytes_per_token = sum(sizes) + states[0].nbytes


class _ShapeStore:
    """A `StateStore` that keeps only the shapes of what is written to it."""

    def __init__(self) -> None:
        self.shapes: dict[int, States] = {}

    def read(self, layer: int, rows: Tensor) -> States:
        return {}

    def write(self, layer: int, rows: Tensor, states: States) -> None:
        self.shapes[layer] = {name: state[0].to("meta") for name, state in states.items()}


def _replayable_routes(model: LanguageModel, tree: TokenTree) -> tuple[int, int] | None:
    """The shape of a token's route, if the routers can be made to choose one."""
    layers = routing.expert_layers(decoder_of(model.net))
    if not layers:
        return None

    def run(replayed: Tensor | None) -> tuple[Tensor, Tensor]:
        with routing.recording_routes(layers) as recorded, routing.replaying(replayed):
            return model.tree_states(tree), recorded()

    try:
        states, routes = run(None)
        others = (routes + 1) % min(map(routing.expert_count, layers))
        if _close(run(routes)[0].float(), states) and torch.equal(run(others)[1], others):
            return routes.shape[1], routes.shape[2]
    except (RuntimeError, IndexError) as error:  # its layers' routes are not all alike
        log.debug("Routes cannot be replayed.", exc_info=error)
    return None
