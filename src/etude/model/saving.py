"""Writing a model a tensor at a time, under the names of the checkpoint that it was loaded from."""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from etude.model import serving

FILE_BYTES = 4 << 30
MIN_FILE_BYTES = 16 << 20
FILES = 64

Group = dict[str, str]
"""Tensors that are converted together, which is nearly always one alone.

Each name that is saved maps to the name that the network holds it by. They differ for a tied head.
"""


def groups(net: Any, untied: bool = False) -> list[Group]:
    """All that a saved model holds, layer after layer. A tied head is in it only if `untied`."""
    conversions = get_model_conversion_mapping(net)
    reverses = [c.reverse_transform() for c in conversions if isinstance(c, WeightConverter)]
    held_as = {id(parameter): name for name, parameter in net.named_parameters()}
    found: dict[str, Group] = defaultdict(dict)
    for name, tensor in net.state_dict(keep_vars=True).items():
        own = held_as.get(id(tensor), name)
        if untied or own == name:
            found[rename_source_key(name, [], reverses)[0]][name] = own
    return list(found.values())


def as_published(
    net: Any, group: Group, read: Callable[[str], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    """A group's tensors as the original checkpoint had them: each expert apart, for instance."""
    # A tied head is copied, since a file can hold no tensor twice.
    named = {name: read(own) if name == own else read(own).clone() for name, own in group.items()}
    for name, tensor in revert_weight_conversion(net, named).items():
        yield name, tensor.contiguous()


def small_file_bytes(net: Any) -> int:
    """A size of file that is little to hold, beside a rank's share of the model."""
    total = 4 * sum(int(parameter.numel()) for parameter in net.parameters())
    return min(max(total // FILES, MIN_FILE_BYTES), FILE_BYTES)


def write_files(
    tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str, file_bytes: int = FILE_BYTES
) -> dict[str, str]:
    """Write files of about `file_bytes`, holding one at a time. Returns each tensor's file.

    The first is STEM.safetensors, and the later ones are numbered.
    """
    places: dict[str, str] = {}
    pending: dict[str, Tensor] = {}
    size = number = 0

    def write() -> None:
        file = f"{stem}-{number}.safetensors" if number else f"{stem}.safetensors"
        folder.mkdir(parents=True, exist_ok=True)
        save_file(pending, folder / file, metadata={"format": "pt"})
        places.update(dict.fromkeys(pending, file))
        pending.clear()

    for name, tensor in tensors:
        if pending and size + tensor.nbytes > file_bytes:
            write()
            size = 0
            number += 1
        pending[name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
    if pending:
        write()
    return places


def write_description(
    net: Any, folder: Path, places: Mapping[str, str], untied: bool, dtype: torch.dtype
) -> None:
    """Write the configuration and the index that make these files a model."""
    config = copy.deepcopy(net.config)
    config.architectures = [type(net).__name__]
    config.dtype = dtype
    if untied:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    # Many published settings are ones that transformers loads, but will not save.
    GenerationConfig(**serving.token_ids(net.generation_config)).save_pretrained(folder)
    if set(places.values()) != {SAFE_WEIGHTS_NAME}:
        write_index(places, folder)


def write_index(places: Mapping[str, str], folder: Path) -> None:
    index = {"metadata": {}, "weight_map": dict(sorted(places.items()))}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))


def write_model(
    net: Any,
    folder: Path,
    read: Callable[[str], Tensor],
    untied: bool = False,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Write a folder that transformers loads. Each tensor is asked for when its turn comes."""
    stream = (pair for group in groups(net, untied) for pair in as_published(net, group, read))
    places = write_files(stream, folder, "model", file_bytes)
    if len(set(places.values())) > 1:  # transformers would load a file of this name alone
        first = (folder / SAFE_WEIGHTS_NAME).rename(folder / "model-0.safetensors").name
        places = {k: first if file == SAFE_WEIGHTS_NAME else file for k, file in places.items()}
    write_description(net, folder, places, untied, net.dtype)
