"""Loading and saving models and tokenizers, in the folders that transformers and peft read."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    ProcessorMixin,
)
from transformers.utils import GENERATION_CONFIG_NAME
from transformers.utils import logging as transformers_logging

from etude.core.errors import InputError, describe, suggest
from etude.model import lora, parity, qlora, quantized, saving, serving, vision
from etude.model.backends import backend_for
from etude.model.config import ModelConfig
from etude.model.language_model import LanguageModel, decoder_of
from etude.model.source import Source
from etude.model.stored import StoredWeights, has_output_head, lacking
from etude.optim import devices

log = logging.getLogger(__name__)

DEQUANTISED = ("mxfp4", "fp8")
"""The formats that transformers can turn into full weights as it loads them."""


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Stop transformers drawing a bar for each load and save through Etude's own display."""
    previous = transformers_logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(previous)


@contextmanager
def reading(
    source: Source, wanted: str = "a causal language model on the hub, a model folder or a run"
) -> Iterator[None]:
    """Turn the errors of loading from `source` into an `InputError`."""
    try:
        with _no_progress_bars():
            yield
    except InputError:
        raise
    except (ImportError, OSError, ValueError, SafetensorError) as error:
        cause = (str(error).strip() or describe(error)).splitlines()[0]
        raise InputError(
            f"Could not load the model {source.name!r}: {cause}\nName {wanted}."
        ) from error


def load_tokenizer(source: Source) -> Any:
    """The tokenizer, with its processor's chat template if it has none of its own."""
    if not (Path(source.name) / "tokenizer_config.json").exists():
        source = source.base
    with reading(source):
        # Where vLLM is installed, Mistral's would otherwise be a class that has no template.
        tokenizer = AutoTokenizer.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=False, mistral_format=False
        )
        if not tokenizer.chat_template:
            settings, _ = ProcessorMixin.get_processor_dict(source.name, revision=source.revision)
            tokenizer.chat_template = settings.get("chat_template")
    return tokenizer


def load_generation_config(source: Source) -> GenerationConfig:
    """An adapter's generation settings, or else those that transformers gives its base."""
    if not (Path(source.name) / GENERATION_CONFIG_NAME).exists():
        source = source.base
    with reading(source), suppress(OSError):  # many models have none
        return GenerationConfig.from_pretrained(source.name, revision=source.revision)
    return GenerationConfig.from_model_config(load_config(source))


def read_processor_files(source: Source) -> dict[str, bytes]:
    config = load_config(source)
    with reading(source):
        return serving.read_files(source, download=_is_multimodal(config))


def _is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def load_processor(source: Source, net: Any, kwargs: Mapping[str, Any] | None = None) -> Any:
    """A vision-language model's processor, or None for a text model."""
    if decoder_of(net) is net.base_model:
        if kwargs:
            raise InputError(f"image_kwargs is set, but {source.name} is a text model.")
        return None
    return read_processor(source, kwargs)


def read_processor(source: Source, kwargs: Mapping[str, Any] | None) -> Any:
    """Load a processor and apply `image_kwargs`. None, with a warning, if it does not load."""
    if not (Path(source.name) / "tokenizer_config.json").exists():
        source = source.base
    try:
        processor = vision.load_processor(
            source.name,
            load_config(source),
            revision=source.revision,
            trust_remote_code=False,
            mistral_format=False,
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
            current = getattr(owner, key)
            try:
                is_record = isinstance(value, dict) and current
                setattr(owner, key, type(current)(**value) if is_record else value)
            except TypeError as error:
                raise InputError(f"image_kwargs.{key} = {value!r}: {error}.") from error
    return processor


def _loader(config: Any) -> Any:
    has_vision = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    # Qwen3.5's causal class would drop the vision tower that its checkpoints have.
    drops_vision = _is_multimodal(config) and config.model_type.startswith("qwen")
    is_causal_lm = not has_vision or (
        type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not drops_vision
    )
    return AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText


def load_config(source: Source) -> Any:
    """The base's configuration. An untrainable format is refused before any weight is fetched."""
    base = source.base
    with reading(source):
        config = AutoConfig.from_pretrained(
            base.name, revision=base.revision, trust_remote_code=False
        )
    text = config.get_text_config()
    for part in (config, text):
        quantisation = getattr(part, "quantization_config", None)
        if quantisation and not quantized.stored_format(part):
            method = quantisation.get("quant_method")
            if method not in DEQUANTISED:
                raise InputError(
                    f"The model {base.name!r} is quantised ({method or 'in an unnamed format'}). "
                    "Name a model with full weights, or with MXFP4, FP8 or bitsandbytes' 4-bit "
                    "ones."
                )
            quantisation["dequantize"] = True
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Model cards say to add the factor alone. vLLM, like Etude, reads only the limit.
        stretched = int(rope["factor"] * rope["original_max_position_embeddings"])
        text.max_position_embeddings = max(text.max_position_embeddings, stretched)
    return config


def names_classifier(config: Any) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def _config_for_weights(source: Source) -> Any:
    """`load_config`. A classifier reads no output head, so one that lacks it gets a tied one."""
    config = load_config(source)
    with reading(source):
        if names_classifier(config) and not has_output_head(source.base):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    return config


@contextmanager
def no_load_report(silences: bool = True) -> Iterator[None]:
    """transformers would call a classifier's head unused or missing, where Etude supplies it."""
    verbosity = transformers_logging.get_verbosity()
    if silences:
        transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def load_meta_model(source: Source) -> LanguageModel:
    """The model's shape, with no weights."""
    config = load_config(source)
    with reading(source), torch.device("meta"):
        try:
            net = _loader(config).from_config(config, trust_remote_code=False)
        except (AssertionError, AttributeError, KeyError, TypeError) as error:
            raise ValueError(
                f"Its configuration does not make a model: {describe(error)}"
            ) from error
        model = LanguageModel(net)
        if not model.size("hidden_size"):
            raise ValueError(f"A {config.model_type} model is not one stack of layers over tokens.")
    return model


def load_net(source: Source, dtype: torch.dtype) -> Any:
    """A transformers model on the CPU, without any adapter."""
    base, config = source.base, _config_for_weights(source)
    with reading(source), no_load_report(names_classifier(config)):
        net, report = _loader(config).from_pretrained(
            base.name,
            revision=base.revision,
            config=config,
            dtype=dtype,
            device_map="cpu" if quantized.stored_format(config) else None,
            output_loading_info=True,
            trust_remote_code=False,
        )
    if missing := sorted(report["missing_keys"]):
        raise lacking(source, missing)
    if getattr(net, "peft_config", None):
        raise InputError(
            f"The model {source.name!r} is an adapter on the hub. Download it, and name the folder."
        )
    return net


def open_stored(source: Source, dtype: torch.dtype) -> StoredWeights:
    """A model without any adapter, whose tensors stay on the disk until they are asked for."""
    config = _config_for_weights(source)
    parts = config, config.get_text_config()
    tables = [vars(part).pop("quantization_config", None) for part in parts]
    with reading(source):
        with torch.device("meta"):
            net = _loader(config).from_config(config, dtype=dtype, trust_remote_code=False)
        net.generation_config = load_generation_config(source)
        return StoredWeights(net, source.base, tables[0] or tables[1])


def load_base(source: Source, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Any:
    """`load_net`, but a 4-bit base's codes are made on `device`, which sees no full model."""
    meta_net = load_meta_model(source).net
    if not qlora.base_format(source, config, meta_net):
        return load_net(source, dtype)
    quantized.require(device, dtype)
    if quantized.stored_format(meta_net.config):
        return quantized.adopt(load_net(source, dtype), dtype)
    return quantized.build(open_stored(source, dtype), device, dtype)


def load_model(
    source: Source, config: ModelConfig, seed: int = 0, by_tensor: bool = False
) -> LanguageModel:
    """The model on its device, with the parameters to train marked, sharing prefixes if it can.

    An adapter in `source` is trained further at its own rank, and merged at rank 0. `by_tensor`
    makes no whole copy in the host's memory, for ranks that share a node.
    """
    adapter = read_adapter(source, config)
    device, dtype = devices.choose(config.device, config.dtype)
    if by_tensor:
        stored = open_stored(source, dtype)
        net = stored.build(device, lambda name: stored[name].to(device, copy=True))
    else:
        net = load_base(source, config, device, dtype)
        for parameter in net.parameters():
            # A copy even on a CPU: it may be a view of the file, unaligned and open to changes.
            parameter.data = parameter.data.to(device, copy=True)
    return prepare_model(net.to(device), source, config, adapter, seed, sharded=False)


def read_adapter(source: Source, config: ModelConfig) -> lora.Adapter | None:
    adapter = lora.Adapter.read(source.adapter) if source.adapter else None
    if adapter and config.lora_rank:
        _check_continues(adapter, config)
    return adapter


def prepare_model(
    net: Any,
    source: Source,
    config: ModelConfig,
    adapter: lora.Adapter | None,
    seed: int,
    sharded: bool,
) -> LanguageModel:
    """Adapt a network that is on its device, check it, and fit it to the device's back end."""
    backend = backend_for(net.device, config.compile and not sharded)
    if adapter:
        adapter.attach_to(net)
        net.generation_config = load_generation_config(source)
        if not config.lora_rank and not config.frozen:
            lora.merge(net)
    elif config.lora_rank:
        alpha = config.lora_alpha or 2 * config.lora_rank
        lora.attach(net, config.lora_rank, alpha, config.lora_targets, seed)
    language = {*decoder_of(net).parameters(), *net.get_output_embeddings().parameters()}
    for parameter in net.parameters():  # an image's features are kept, so its encoder is frozen
        if config.frozen or parameter not in language:
            parameter.requires_grad = False
    model = LanguageModel(net, backend)
    if _is_multimodal(net.config):
        model.processor_files = read_processor_files(source)
    parity.enable_sharing(model, load_processor(source, net, config.image_kwargs))
    backend.prepare(model, sharded)
    return model


def _check_continues(adapter: lora.Adapter, config: ModelConfig) -> None:
    """Refuse LoRA settings that do not continue this adapter.

    A PiSSA or OLoRA adapter may be named by its stored rank, or by that of its plain form.
    """
    ranks = [adapter.rank // 2, adapter.rank] if adapter.residual_init else [adapter.rank]
    scale = adapter.alpha / adapter.rank
    rescaled = config.lora_alpha and config.lora_alpha / config.lora_rank != scale
    if config.lora_rank not in ranks or rescaled or config.lora_targets:
        raise InputError(
            f"{config.name} is an adapter of rank {ranks[0]}. To train it further set "
            f"lora_rank = {ranks[0]} and no other lora key; for a new adapter on top, "
            "`etude export` it first."
        )


def pinned(source: Source) -> Source:
    """Pin a hub model that has been loaded to the commit that it came from."""
    if source.adapter:
        return replace(source, over=pinned(source.base))
    if source.is_local:
        return source
    config = try_to_load_from_cache(source.name, "config.json", revision=source.revision)
    return Source(source.name, Path(config).parent.name) if isinstance(config, str) else source


def save_merged(source: Source, folder: Path) -> None:
    """Write an adapter folded into its base, with only a few tensors in memory at a time."""
    assert source.adapter
    stored = open_stored(source, torch.float32)  # bf16 would round a small update away
    stored.merge(lora.Adapter.read(source.adapter))
    file_bytes = saving.small_file_bytes(stored.net)
    saving.write_model(stored.net, folder, stored.read, file_bytes=file_bytes)


def read_trained(folder: Path, dtype: torch.dtype = torch.float32) -> Mapping[str, Tensor]:
    """The weights in a checkpoint's folder, by parameter name. A model's are read lazily."""
    source = Source(str(folder.absolute()))
    return lora.Adapter.read(folder).weights if source.adapter else open_stored(source, dtype)


class SharedWeights:
    """One copy of frozen weights for all the policies in a process, such as adapters on a base."""

    def __init__(self) -> None:
        self.packed: dict[Any, Any] = {}
        """The packed layers that their samplers share, for `Backend.prepare_decoding`."""
        self._known: dict[Hashable, list[Tensor]] = defaultdict(list)

    def share(self, model: nn.Module) -> None:
        """Point frozen parameters at equal ones seen before, whatever the model's name."""
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                key = name.replace(".base.", "."), parameter.dtype, parameter.device
                same = (known for known in self._known[key] if torch.equal(known, parameter))
                found = next(same, None)
                if found is None:
                    self._known[key].append(parameter.data)
                else:
                    parameter.data = found
