"""Reading a stored model a tensor at a time, or only a rank's part of each.

`from_pretrained` holds all that it loads. This applies the same conversions, such as the stacking
of experts and the widening of FP8 or MXFP4 weights, to one parameter when it is asked for.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from etude.core.errors import InputError
from etude.model import lora
from etude.model.digest import MODEL_FILES
from etude.model.language_model import name_in
from etude.model.source import Source
from etude.model.transformers_private import keep_weight_conversions

Box = tuple[slice, ...]
"""A part of a tensor: a range in each dimension. With none, it is the whole."""


@dataclass
class _Origin:
    """The stored tensors that one parameter is made of, or several that are stored as one."""

    name: str
    converter: Any
    keys: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By the converter's pattern that they match."""


class StoredWeights(Mapping[str, Tensor]):
    """A model's parameters and buffers by name, on the CPU. Each is read when it is asked for.

    `net` is the model on the meta device, which gives their shapes and dtypes. `quantization` is
    the configuration's table of that name.
    """

    def __init__(self, net: Any, source: Source, quantization: Mapping[str, Any] | None) -> None:
        self.net = net
        self._source = source
        self._files = {key: path for path in weight_files(source) for key in _keys_in(path)}
        self._updates: dict[str, tuple[Tensor, Tensor]] = {}
        """The two factors of each merged adapter's change to a weight."""
        quantizer = quantization and AutoHfQuantizer.from_config(quantization, pre_quantized=True)
        conversions = get_model_conversion_mapping(net, None, quantizer or None)
        self._origins = self._find_origins(conversions)
        if not quantizer:
            keep_weight_conversions(net, [c for c in conversions if c.was_used()])
        self._resolve_ties()
        if missing := sorted(net.state_dict().keys() - self._origins.keys()):
            raise lacking(source, missing)

    def __getitem__(self, name: str) -> Tensor:
        return self.read(name)

    def __iter__(self) -> Iterator[str]:
        yield from self.net.state_dict()

    def __len__(self) -> int:
        return len(self.net.state_dict())

    def read(self, name: str, box: Box = ()) -> Tensor:
        """A part of a tensor. It may be a view of the file, so copy what is to be kept."""
        like = self.net.get_parameter_or_buffer(name)
        if not like[box].numel():
            return torch.empty_like(like[box], device="cpu")
        part = self._convert(name, like, box).to(like.dtype)
        if name in self._updates:
            left, right = self._updates[name]
            rows, columns, *_ = *box, slice(None), slice(None)
            part = (part.float() + left[rows] @ right[:, columns]).to(like.dtype)
        return part

    def build(self, device: torch.device, make: Callable[[str], Tensor]) -> Any:
        """A copy of `net` on `device`, with its buffers. `make` gives each parameter, by name."""
        net = copy.deepcopy(self.net)
        stored = net.state_dict()
        computed = [name for name, _ in net.named_buffers() if name not in stored]
        for name in computed:  # such as rotary frequencies
            path, _, key = name.rpartition(".")
            empty = torch.empty_like(net.get_buffer(name), device="cpu")
            setattr(net.get_submodule(path), key, empty)
        net.initialize_weights()
        values: dict[int, Any] = {
            id(buffer): (buffer if name in computed else self[name]).to(device, copy=True)
            for name, buffer in net.named_buffers()
        }
        values |= {id(p): nn.Parameter(make(name)) for name, p in net.named_parameters()}
        return copy.deepcopy(net, values)

    def plain(self, adapter: lora.Adapter) -> lora.Adapter:
        """`Adapter.plain`, holding one layer's weight at a time, and only if that is needed."""
        by_layer: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, weight in adapter.weights.items():
            name = name_in(self.net, key)
            by_layer[name.rpartition(".")[0]][name] = weight
        factors: dict[str, Tensor] = {}
        for path, weights in by_layer.items():
            with ExitStack() as undo:
                reads_base = adapter.residual_init or path + lora.BASE_COPY in weights
                if reads_base and f"{path}.weight" in self._origins:
                    layer = self.net.get_submodule(path)
                    undo.callback(setattr, layer, "weight", layer.weight)
                    layer.weight = nn.Parameter(self[f"{path}.weight"])
                factors |= replace(adapter, weights=weights).plain(self.net).weights
        return replace(adapter, weights=factors, residual_init=None)

    def merge(self, adapter: lora.Adapter) -> None:
        """From now on, give the weights with this adapter folded in."""
        adapter = self.plain(adapter)
        for path in adapter.layers:
            layer = self.net.get_submodule(path)
            if layer is self.net.get_output_embeddings():
                self._untie_head()
            a, b = (adapter.weights[path + factor].float() for factor in lora.FACTORS)
            b = b * (adapter.alpha / adapter.rank)
            self._updates[f"{path}.weight"] = (a.T, b.T) if isinstance(layer, Conv1D) else (b, a)

    def _find_origins(self, conversions: list[Any]) -> dict[str, tuple[_Origin, str]]:
        """Each tensor's origin, and its name among what that is converted to."""
        state, prefix = self.net.state_dict(), self.net.base_model_prefix
        converters = [c for c in conversions if isinstance(c, WeightConverter)]
        renamings = [c for c in conversions if not isinstance(c, WeightConverter)]
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        origins: dict[str, tuple[_Origin, str]] = {}
        for key in sorted(self._files, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name not in state:  # such as a layer that predicts several tokens
                continue
            if name not in origins:
                origin = _Origin(name, by_pattern[pattern] if pattern else None)
                targets = origin.converter.target_patterns if pattern else [name]
                for target in (name.replace(targets[0], target) for target in targets):
                    origins[target] = origin, target
            origins[name][0].keys[pattern or key].append(key)
        return origins

    def _resolve_ties(self) -> None:
        """Tied weights may be stored under either name. If under both, and they differ, untie."""
        names = defaultdict(list)
        for name, parameter in self.net.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        for tied in names.values():
            if stored := [name for name in tied if name in self._origins]:
                if any(not torch.equal(self[stored[0]], self[name]) for name in stored[1:]):
                    self._untie_head()
                self._origins |= {n: self._origins[stored[0]] for n in tied if n not in stored}

    def _untie_head(self) -> None:
        head, config = self.net.get_output_embeddings(), self.net.config
        head.weight = nn.Parameter(torch.empty_like(head.weight))
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False

    def _convert(self, name: str, like: Tensor, box: Box) -> Tensor:
        origin, target = self._origins[name]
        keys, shape = origin.keys, like.shape
        rows: Box = ()
        # Of a stack of experts, only those in the box are read: stored apart, or packed in MXFP4.
        apart = like.ndim == 3 and all(len(found) == len(like) > 1 for found in keys.values())
        packed = all(found[0].endswith(("_blocks", "_scales")) for found in keys.values())
        if box and origin.converter and (apart or packed):
            if apart:
                keys = {pattern: found[box[0]] for pattern, found in keys.items()}
            else:
                rows = box[:1]
            shape, box = like[box[0]].shape, (slice(None), *box[1:])
        converter = copy.deepcopy(origin.converter)
        with ExitStack() as stack:
            paths = {self._files[key] for found in keys.values() for key in found}
            readers = {path: _reader(path, stack) for path in paths}
            for pattern, found in keys.items():
                for key in found:
                    tensor = readers[self._files[key]](key)[rows]
                    if converter:
                        converter.add_tensor(origin.name, key, pattern, tensor)
        if converter:
            try:
                made = converter.convert(origin.name, model=self.net, config=self.net.config)[
                    target
                ]
            except (RuntimeError, ValueError) as error:
                raise InputError(
                    f"The model {self._source.name!r} has tensors that do not make {name}: {error}"
                ) from error
            tensor = made[0] if isinstance(made, list) else made.detach()
        if tensor.shape != shape:
            raise InputError(
                f"The model {self._source.name!r} has {name} in the shape {list(tensor.shape)}, "
                f"where its configuration gives {list(shape)}."
            )
        return tensor[box]


def lacking(source: Source, missing: list[str]) -> InputError:
    return InputError(
        f"The model {source.name!r} lacks {len(missing)} weights, such as {missing[0]}. "
        "They would be random, so it cannot be used as a causal language model."
    )


def weight_files(source: Source) -> list[Path]:
    """The files that transformers would load, fetched from the hub if need be."""

    def find(name: str) -> Path:
        if source.is_local:
            return Path(source.name, name)
        return Path(hf_hub_download(source.name, name, revision=source.revision))

    for name in MODEL_FILES:
        first = None
        with suppress(EntryNotFoundError):
            first = find(name)
        if first and first.is_file():
            if first.suffix != ".json":
                return [first]
            names = set(json.loads(first.read_bytes())["weight_map"].values())
            return [find(name) for name in sorted(names)]
    raise OSError(f"It has no {MODEL_FILES[0]} or {MODEL_FILES[1]}.")


def has_output_head(source: Source) -> bool:
    keys = (key for path in weight_files(source) for key in _keys_in(path))
    return any(key.endswith("lm_head.weight") for key in keys)


def _keys_in(path: Path) -> list[str]:
    if path.suffix == ".bin":
        return list(torch.load(path, "cpu", weights_only=True, mmap=True))
    with safe_open(path, "pt") as file:
        return list(file.keys())


def _reader(path: Path, stack: ExitStack) -> Callable[[str], Tensor]:
    """Gives views of the mapped file, so only what is then used is read from the disk."""
    read: Callable[[str], Tensor]
    if path.suffix == ".bin":
        read = torch.load(path, "cpu", weights_only=True, mmap=True).get
    else:
        read = stack.enter_context(safe_open(path, "pt")).get_tensor
    return read
