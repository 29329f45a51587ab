"""A reward model's head, and the files that make a checkpoint a stock sequence classifier.

A reward model trains as a causal language model whose output head is never applied. Its folder
holds what transformers' class for sequence classification adds: one row of weights, `score`.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from etude.core.errors import InputError
from etude.core.seeds import derive_seed
from etude.model import lora, saving, weights
from etude.model.head import VALUE_PREFIX
from etude.model.peft_config import ADAPTER_CONFIG, CLASSIFIER_TASK, SCORE, read_config
from etude.model.source import VALUE_FILE, Source
from etude.model.stored import weight_files
from etude.system import files

WEIGHT = f"{SCORE}.weight"


class ScoreHead(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.float())

    def forward(self, states: Tensor) -> Tensor:
        return states.float() @ self.weight.float()


def random_weight(config: Any, width: int, seed: int) -> Tensor:
    """A new head, drawn as transformers draws one.

    From zero, Adam would take hundreds of steps to bring the scores to a useful scale.
    """
    generator = torch.Generator().manual_seed(derive_seed(seed, SCORE))
    deviation: float = getattr(config, "initializer_range", None) or 0.02
    return deviation * torch.randn(width, generator=generator)


def is_classifier(source: Source, config: Any) -> bool:
    """Whether a model, whose base has this configuration, is stored as a sequence classifier."""
    if source.adapter and read_config(source.adapter).get("task_type") == CLASSIFIER_TASK:
        return True
    return weights.names_classifier(config)


def choose_padding(source: Source, tokenizer: Any) -> None:
    """Give a reward model's tokenizer its padding token, before which the head is read.

    A classifier keeps that of its configuration, which is the one that transformers goes by.
    """
    config = weights.load_config(source)
    pad = getattr(config.get_text_config(), "pad_token_id", None)
    if weights.names_classifier(config) and pad in range(len(tokenizer)):
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad)
    elif tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token


def refuse_classifier(source: Source, config: Any) -> None:
    if is_classifier(source, config):
        raise InputError(
            f"{source.name} is a reward model, so it writes no text. It can be a run's reward, or "
            "be trained and evaluated with algorithm.name = 'reward'."
        )


def check_reward_model(source: Source, meta_net: Any, trains: bool) -> None:
    """Refuse a model that cannot become a reward model, or unless it `trains`, that is not one."""
    config = meta_net.config
    if not (trains or is_classifier(source, config)):
        raise InputError(f"{source.name} is not a reward model: it has no score head.")
    added = set()
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        with torch.device("meta"):
            stock = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)](copy.deepcopy(config))
        added = stock.state_dict().keys() - meta_net.state_dict().keys()
    if added != {WEIGHT}:
        raise InputError(
            f"transformers has no {config.model_type} classifier that adds only a linear head to "
            f"the language model, so nothing could load {source.name} as a reward model."
        )


def read(source: Source, config: Any) -> Tensor | None:
    """The head's weight [width] if the model is a classifier already."""
    if not is_classifier(source, config):
        return None
    stored = [(path, WEIGHT) for path in weight_files(source.base)]
    if source.adapter:
        stored.insert(0, (source.adapter / lora.WEIGHTS, lora.PREFIX + WEIGHT))
    for path, key in stored:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                if key in file.keys() and len(weight := file.get_tensor(key)) == 1:  # noqa: SIM118
                    return torch.clone(weight[0])
    raise InputError(f"{source.name} has no `{SCORE}` head with one output in safetensors files.")


def finish_checkpoint(folder: Path, pad_token_id: int) -> None:
    """Make the model or the adapter that a learner has saved a classifier."""
    weight = load_file(folder / VALUE_FILE)[f"{VALUE_PREFIX}weight"]
    if (folder / ADAPTER_CONFIG).exists():
        _add_to_adapter(folder, weight)
    else:
        add_to_model(folder, weight, pad_token_id)


def add_to_model(folder: Path, weight: Tensor, pad_token_id: int) -> None:
    """Make a causal language model's folder a classifier's. Its weights are not written again."""
    index = folder / SAFE_WEIGHTS_INDEX_NAME
    if index.exists():
        places = json.loads(index.read_bytes())["weight_map"]
    else:
        first = (folder / SAFE_WEIGHTS_NAME).rename(folder / "model-0.safetensors")
        with safe_open(first, "pt") as file:
            places = dict.fromkeys(file.keys(), first.name)
    places |= saving.write_files([(WEIGHT, weight[None])], folder, f"model-{SCORE}")
    saving.write_index(places, folder)
    config = AutoConfig.from_pretrained(folder)
    config.architectures = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)].__name__]
    config.num_labels = 1
    config.pad_token_id = config.get_text_config().pad_token_id = pad_token_id
    config.save_pretrained(folder)


def _add_to_adapter(folder: Path, weight: Tensor) -> None:
    path = folder / lora.WEIGHTS
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    with files.atomic_write(path) as partial:
        save_file(load_file(path) | {lora.PREFIX + WEIGHT: weight[None]}, partial, metadata)
    config = read_config(folder) | {"task_type": CLASSIFIER_TASK, "modules_to_save": [SCORE]}
    files.write_text(folder / ADAPTER_CONFIG, json.dumps(config, indent=2))
