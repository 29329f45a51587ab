"""Loading and saving models and tokenizers, in the folders that transformers and peft read."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.utils import logging as transformers_logging

from etude.core.errors import InputError, describe, suggest
from etude.model import lora, parity
from etude.model.backend import Backend
from etude.model.backends import backend_for
from etude.model.config import ModelConfig
from etude.model.language_model import LanguageModel, body_of
from etude.model.source import Source
from etude.optim import devices

log = logging.getLogger(__name__)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """transformers draws a bar for each load and save, through Etude's own display."""
    previous = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    try:
        with _no_progress_bars():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Could not load the model {source.name!r}: {str(error).strip().splitlines()[0]}\n"
            "Name a causal language model on the hub, a model folder or a run."
        ) from error


def load_tokenizer(source: Source) -> Any:
    if not (Path(source.name) / "tokenizer_config.json").exists():
        source = source.base
    with _reading(source):
        return AutoTokenizer.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=False
        )


def load_processor(source: Source, net: Any, kwargs: Mapping[str, Any] | None = None) -> Any:
    """A vision-language model's. A text model has none."""
    if body_of(net) is net.base_model:
        if kwargs:
            raise InputError(f"image_kwargs is set, but {source.name} is a text model.")
        return None
    return read_processor(source, kwargs)


def read_processor(source: Source, kwargs: Mapping[str, Any] | None) -> Any:
    if not (Path(source.name) / "tokenizer_config.json").exists():
        source = source.base
    try:
        processor = AutoProcessor.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=False
        )
        settings = processor.image_processor.to_dict()
    except (ImportError, OSError, ValueError, AttributeError) as error:
        cause = describe(error).strip().splitlines()[0]
        log.warning(
            "%s takes text only: its image processor did not load (%s).", source.name, cause
        )
        return None
    for key, value in (kwargs or {}).items():
        owners = [part for part in (processor, processor.image_processor) if hasattr(part, key)]
        if not owners:
            hint = suggest(key, settings)
            raise InputError(
                f"image_kwargs.{key} is not a setting of this model's processor. {hint}"
            )
        for owner in owners:
            held = getattr(owner, key)
            try:
                setattr(
                    owner, key, type(held)(**value) if isinstance(value, dict) and held else value
                )
            except TypeError as error:
                raise InputError(f"image_kwargs.{key} = {value!r}: {error}.") from error
    return processor


def _loader(config: Any) -> Any:
    sees = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    textual = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or not sees
    return AutoModelForCausalLM if textual else AutoModelForImageTextToText


def load_outline(source: Source) -> LanguageModel:
    """The model's shape, with no weights."""
    base = source.base
    with _reading(source), torch.device("meta"):
        config = AutoConfig.from_pretrained(
            base.name, revision=base.revision, trust_remote_code=False
        )
        return LanguageModel(_loader(config).from_config(config, trust_remote_code=False))


def load_net(source: Source, dtype: torch.dtype) -> Any:
    """A transformers model on the CPU, without any adapter."""
    with _reading(source):
        where = {"revision": source.base.revision, "trust_remote_code": False}
        loader = _loader(AutoConfig.from_pretrained(source.base.name, **where))
        net, report = loader.from_pretrained(
            source.base.name, dtype=dtype, output_loading_info=True, **where
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The model {source.name!r} lacks {len(missing)} weights, such as {missing[0]}. "
            "They would be random, so it cannot be used as a causal language model."
        )
    if getattr(net, "peft_config", None) or getattr(net, "is_quantized", False):
        raise InputError(
            f"The model {source.name!r} is quantised, or is an adapter on the hub. Name a model "
            "with full weights; an adapter can be named once it is downloaded to a folder."
        )
    return net


def load_model(
    source: Source, config: ModelConfig, seed: int = 0, to_shard: bool = False
) -> LanguageModel:
    """The model on its device, with the parameters to train marked, sharing prefixes if it can.

    An adapter in `source` is trained further at its own rank, and merged at rank 0. With
    `to_shard` it stays on the CPU, where ranks share the pages of its file.
    """
    adapter = lora.Adapter.read(source.adapter) if source.adapter else None
    if adapter and config.lora_rank:
        asked = (config.lora_rank, config.lora_alpha or adapter.alpha, config.lora_targets)
        if asked != (adapter.rank, adapter.alpha, None):
            raise InputError(
                f"{config.name} is an adapter of rank {adapter.rank}. To train it further set "
                f"lora_rank = {adapter.rank} and no other lora key; for a new adapter on top, "
                "`etude export` it first."
            )
    device, dtype = devices.choose(config.device, config.dtype)
    net = load_net(source, dtype)
    if not to_shard:
        for parameter in net.parameters():
            # A copy even on a CPU: it may be a view of the file, unaligned and open to changes.
            parameter.data = parameter.data.to(device, copy=True)
        net.to(device)
    # One that only waits on the CPU is not tuned for it. The mesh gives it its back end.
    waits = net.device.type != device.type
    backend = Backend(net.device) if waits else backend_for(net.device, config.compile)
    if adapter:
        adapter.attach_to(net)
        if not config.lora_rank and not config.frozen:
            lora.merge(net)
    elif config.lora_rank:
        alpha = config.lora_alpha or 2 * config.lora_rank
        lora.attach(net, config.lora_rank, alpha, config.lora_targets, seed)
    language = {*body_of(net).parameters(), *net.get_output_embeddings().parameters()}
    for parameter in net.parameters():  # an image's features are kept, so its encoder is frozen
        parameter.requires_grad &= parameter in language and not config.frozen
    model = LanguageModel(net, backend)
    parity.enable_sharing(model, load_processor(source, net, config.image_kwargs))
    backend.prepare(model, to_shard)
    return model


def pinned(source: Source) -> Source:
    """A source that has been loaded, with the commit that a hub model came from."""
    if Path(source.name).is_absolute():
        return source
    config = try_to_load_from_cache(source.name, "config.json", revision=source.revision)
    return Source(source.name, Path(config).parent.name) if isinstance(config, str) else source


def save_net(net: Any, folder: Path, masters: Mapping[str, Tensor] | None = None) -> None:
    """Write a folder that transformers loads. `masters` stand in for the weights that they name."""
    state = net.state_dict(keep_vars=True)
    stand_in = {id(net.get_parameter(name)): master for name, master in (masters or {}).items()}
    try:
        net.generation_config.validate(strict=True)
    except (
        ValueError
    ):  # as many published ones are: transformers loads them, but will not save them
        ids = {k: v for k, v in net.generation_config.to_dict().items() if k.endswith("_token_id")}
        net.generation_config = GenerationConfig(**ids)
    with _no_progress_bars():
        net.save_pretrained(
            folder, state_dict={k: stand_in.get(id(v), v).detach() for k, v in state.items()}
        )


def read_trained(folder: Path, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    """The weights in a checkpoint's folder, by parameter name."""
    source = Source(str(folder))
    if source.adapter:
        return lora.Adapter.read(folder).weights
    return dict(load_net(source, dtype).state_dict())
