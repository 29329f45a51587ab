"""Loading a sequence classifier's weights: a whole model, or a peft LoRA adapter with its head."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification
from transformers.pytorch_utils import Conv1D
from transformers.utils.peft_utils import find_adapter_config_file

from etude.core.errors import InputError, describe
from etude.model import lora, peft_config, weights
from etude.model.source import Source

log = logging.getLogger(__name__)

HEADS = ("score", "classifier", "classifier.out_proj", "classification_head.out_proj")
"""What transformers' classifiers call their last layer."""
WANTED = "a sequence classifier on the hub, a folder with one, or a run that trained one"
ADAPTER_OPTIONS = {"modules_to_save", "use_rslora"}


def load_classifier(source: Source, device: torch.device, dtype: torch.dtype) -> Any:
    """The frozen model on its device. One with any weight left random is refused."""
    base = source.base
    with weights.reading(source, WANTED), weights.no_load_report():
        config = AutoConfig.from_pretrained(
            base.name, revision=base.revision, trust_remote_code=False
        )
        stored = _read_adapter(source.adapter) if source.adapter else {}
        if source.adapter:
            _take_labels(config, source.adapter, stored)
            _take_padding(config, source)
        elif config.architectures and not weights.names_classifier(config):
            raise _not_a_classifier(source, f"it is a {config.architectures[0]}")
        config.get_text_config().use_cache = False
        net, report = AutoModelForSequenceClassification.from_pretrained(
            base.name,
            revision=base.revision,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            trust_remote_code=False,
        )
    random = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if lacking := sorted(random - stored.keys()):
        raise _not_a_classifier(source, f"it has no weights for {lacking[0]}")
    if source.adapter:
        _attach(net, source.adapter, stored)
    for parameter in net.parameters():  # a view of the file would be open to changes
        parameter.data = parameter.data.to(device, copy=True)
    return net.to(device).eval().requires_grad_(False)


def _not_a_classifier(source: Source, cause: str) -> InputError:
    return InputError(
        f"{source.name} is not a trained sequence classifier: {cause}, so its scores would be "
        "random. Name a reward model, or train one with algorithm.name = 'reward'."
    )


def downloaded(source: Source) -> Source:
    """An adapter on the hub, as a folder."""
    name, revision = source.name, source.revision
    files = ["*.json", "*.jinja", "*.txt", "*.model", lora.WEIGHTS]
    with weights.reading(source, WANTED):
        if source.is_local or not find_adapter_config_file(name, revision=revision):
            return source
        return Source(snapshot_download(name, revision=revision, allow_patterns=files))


def _read_adapter(folder: Path) -> dict[str, Tensor]:
    """An adapter's factors and the layers that it stores whole, by their names in the model."""
    config = peft_config.read_config(folder)
    peft_config.check_plain(folder, config, options=ADAPTER_OPTIONS)
    if "lora_alpha" not in config or not (folder / lora.WEIGHTS).exists():
        raise InputError(f"{folder} needs {lora.WEIGHTS}, and lora_alpha in its settings.")
    if lora.trained_on(folder):
        log.warning("%s was trained on a 4-bit base, and scores on the full weights.", folder)
    stored = load_file(folder / lora.WEIGHTS)
    return {
        name.removeprefix(lora.PREFIX).replace(lora.BASE_COPY, ""): tensor
        for name, tensor in stored.items()
    }


def _take_labels(config: Any, folder: Path, stored: Mapping[str, Tensor]) -> None:
    """An adapter's settings do not say how many labels it has. Its head does."""
    heads = [stored[f"{name}.weight"] for name in HEADS if f"{name}.weight" in stored]
    if heads and len(heads[-1]) != config.num_labels:
        config.num_labels = len(heads[-1])
    if (folder / "config.json").exists():
        own = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if own.num_labels == config.num_labels:
            config.id2label, config.problem_type = own.id2label, own.problem_type
        config.get_text_config().pad_token_id = own.get_text_config().pad_token_id


def _take_padding(config: Any, source: Source) -> None:
    """A decoder is read before any trailing padding, so that token must be the one of its training.

    Trainers take it from the tokenizer, and store it nowhere else beside an adapter.
    """
    has_tokenizer = (Path(source.name) / "tokenizer_config.json").exists()
    if has_tokenizer and (pad := weights.load_tokenizer(source).pad_token_id) is not None:
        config.get_text_config().pad_token_id = pad


def _attach(net: Any, folder: Path, stored: Mapping[str, Tensor]) -> None:
    """The factors stay apart from the base, since bfloat16 would round a small update away."""
    config = peft_config.read_config(folder)
    values = dict(stored)
    try:
        for name in [name for name in values if ".lora_" not in name]:
            _fill(net.get_parameter(name), values.pop(name))
        for name in [n.removesuffix(".lora_A.weight") for n in values if ".lora_A." in n]:
            a, b = (values.pop(f"{name}{factor}.weight") for factor in lora.FACTORS)
            base = net.get_submodule(name)
            if not isinstance(base, nn.Linear | Conv1D):
                peft_config.refuse(folder, f"factors for {name}, which is no linear layer")
            alpha = config["lora_alpha"] * (len(a) ** 0.5 if config.get("use_rslora") else 1)
            layer = lora.LoRA(base, len(a), alpha, 0)
            _fill(layer.lora_A, a)
            _fill(layer.lora_B, b)
            net.set_submodule(name, layer)
    except (AttributeError, KeyError, ValueError) as error:
        raise InputError(f"{folder} does not fit its base model: {describe(error)}") from error
    if values:
        peft_config.refuse(folder, next(iter(values)))


def _fill(parameter: Tensor, value: Tensor) -> None:
    if parameter.shape != value.shape:
        raise ValueError(f"it has a weight of {[*value.shape]} for one of {[*parameter.shape]}")
    parameter.data = value.to(parameter.dtype)
