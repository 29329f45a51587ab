"""LoRA layers, read and written in peft's adapter format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from etude.core.errors import InputError, suggest
from etude.model import quantized
from etude.model.language_model import decoder_of, name_in
from etude.model.peft_config import (
    ADAPTER_CONFIG,
    CLASSIFIER_TASK,
    SCORE,
    read_config,
    read_lora_config,
    refuse,
)
from etude.model.quantized import QuantizedLinear
from etude.model.source import Source, base_digest, record_base

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
FACTORS = (".lora_A", ".lora_B")
BASE_COPY = ".base_layer"
"""Beside an adapter of the output head, peft stores the head itself."""
QUANTIZATION = "base_quantization"
"""A key in the weights' metadata, where peft and vLLM pass over it."""
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}
"""peft takes no adapter of their mixers' `out_proj`, which a fused kernel may pass over."""

Adaptable: TypeAlias = nn.Linear | Conv1D | QuantizedLinear


class LoRA(nn.Module):
    """A linear layer with a low-rank adapter, whose weights are fp32 whatever the base's are."""

    def __init__(self, base: Adaptable, rank: int, alpha: float, seed: int) -> None:
        super().__init__()
        self.base = base
        self.alpha = alpha
        self.scale = alpha / rank
        self.lora_A, self.lora_B = self.fresh(rank, seed)

    def fresh(self, rank: int, seed: int) -> tuple[nn.Parameter, nn.Parameter]:
        """Newly initialised factors A and B for this layer."""
        outputs, inputs = self.shape
        device = next(self.base.parameters()).device
        a = torch.rand(rank, inputs, generator=torch.Generator().manual_seed(seed)) * 2 - 1
        b = torch.zeros(outputs, rank, device=device)
        return nn.Parameter((a / inputs**0.5).to(device)), nn.Parameter(b)

    @property
    def shape(self) -> torch.Size:
        """The layer's outputs and inputs."""
        base = self.base
        return base.packed.shape if isinstance(base, QuantizedLinear) else _matrix_of(base).shape

    @property
    def weight(self) -> Tensor:
        """The base layer's weight. Some models read a layer's dtype or device from it."""
        return self.base.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x)
        if not len(self.lora_A):
            return output
        # Scaled last, where a compiler folds it into whatever reads the output.
        change = linear(linear(x, self.lora_A.to(x.dtype)), self.lora_B.to(x.dtype))
        return output.add(change, alpha=self.scale)

    def adapt(self, x: Tensor, output: Tensor) -> Tensor:
        """Add the adapter's change to an `output` that the caller has computed, in place."""
        if factors := self.factors(x):
            output += factors[0] @ factors[1].T
        return output

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """Two factors whose product is the adapter's change to the output. None at rank 0."""
        if not len(self.lora_A):
            return None
        return linear(x, self.lora_A.to(x.dtype)) * self.scale, self.lora_B.to(x.dtype)

    @torch.no_grad()
    def merged(self) -> nn.Module:
        """Fold the adapter into the base layer's weight, and return that layer."""
        self.weight.copy_(self.merged_weight())
        return self.base

    def merged_weight(self) -> Tensor:
        change = self.scale * self.lora_B @ self.lora_A
        return self.weight.float() + (change.T if _is_transposed(self.base) else change)


@dataclass(frozen=True)
class Adapter:
    """A stored adapter. Its weights are named as a model's parameters are, once it is attached."""

    rank: int
    alpha: float
    weights: dict[str, Tensor]
    base_digest: str | None = None
    """The digest of the weights that it was trained on, where that is known."""
    residual_init: str | None = None
    """PiSSA or OLoRA. `weights` then have half of `rank`, and `plain` supplies the rest."""
    quantization: str | None = None
    """The 4-bit format of the base that it was trained on."""

    @classmethod
    def read(cls, folder: Path, meta: bool = False) -> "Adapter":
        """With `meta`, only the file's header is read, and the weights have no values."""
        rank, alpha, init = read_lora_config(folder)
        if not (folder / WEIGHTS).exists():
            raise InputError(f"{folder} has no {WEIGHTS}.")
        stored = _load_shapes(folder / WEIGHTS) if meta else load_file(folder / WEIGHTS)
        weights = {k.removeprefix(PREFIX).removesuffix(".weight"): v for k, v in stored.items()}
        if read_config(folder).get("task_type") == CLASSIFIER_TASK:
            weights.pop(SCORE, None)  # `score_head` reads it
        if others := [name for name in weights if not name.endswith((*FACTORS, BASE_COPY))]:
            refuse(folder, others[0])
        if init:
            rank, alpha = 2 * rank, 2 * alpha
        return cls(rank, alpha, weights, base_digest(folder), init, trained_on(folder))

    @property
    def layers(self) -> list[str]:
        return sorted({name.rpartition(".")[0] for name in self.weights})

    @torch.no_grad()
    def plain(self, net: nn.Module) -> "Adapter":
        """The same function, as nothing but pairs of factors over `net`'s unchanged weights.

        Where peft computes (W - s B0 A0) + s B A, this is W + s [B, -B0] [A; A0].
        """
        if self.quantization and not quantized.kind_of(net):
            raise InputError(
                "The adapter was trained on a 4-bit base, and this model has full weights. Merge "
                "it with `etude export`, and name the merged folder."
            )
        if self.residual_init and quantized.kind_of(net):
            refuse("The adapter", f"init_lora_weights = {self.residual_init!r} on a 4-bit base")
        layers = dict(net.named_modules())
        weights: dict[str, Tensor] = {}
        own = replace(self, weights={name_in(net, k): v for k, v in self.weights.items()})
        for name in own.layers:
            layer = layers.get(name)
            if isinstance(layer, LoRA):
                layer = layer.base
            a, b, copy = (own.weights.get(name + part) for part in (*FACTORS, BASE_COPY))
            if not isinstance(layer, Adaptable) or a is None or b is None:
                raise InputError(f"The adapter has {name}, which is not this model's.")
            matrix = _matrix_of(layer)
            if (len(b), a.shape[1]) != matrix.shape:
                raise InputError(f"The adapter's {name} has another shape than this model's.")
            if copy is not None and not torch.equal(copy.bfloat16(), matrix.cpu().bfloat16()):
                refuse("The adapter", f"weights of its own for {name}")
            if self.residual_init:
                a0, b0 = _first_factors(self.residual_init, matrix, len(a), self.alpha / self.rank)
                a, b = torch.cat([a.float(), a0]), torch.cat([b.float(), -b0], dim=1)
            if (len(a), b.shape[1]) != (self.rank, self.rank):
                raise InputError(f"The adapter's {name} has another rank than its settings give.")
            weights |= {f"{name}.lora_A": a, f"{name}.lora_B": b}
        return replace(self, weights=weights, residual_init=None)

    def write(self, folder: Path, base: Source, transposed: bool = False) -> None:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": self.layers,
            "fan_in_fan_out": transposed,
        }
        weights = {f"{PREFIX}{k}.weight": v.detach().contiguous() for k, v in self.weights.items()}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        metadata = {QUANTIZATION: self.quantization} if self.quantization else {}
        save_file(weights, folder / WEIGHTS, metadata={"format": "pt", **metadata})
        record_base(folder, self.base_digest or base.digest)

    def attach_to(self, net: nn.Module) -> None:
        plain = self.plain(net)
        attach(net, self.rank, self.alpha, plain.layers)
        with torch.no_grad():
            for name, weight in plain.weights.items():
                net.get_parameter(name).copy_(weight)


def trained_on(folder: Path) -> str | None:
    """The 4-bit format of an adapter's base, if it was trained on one."""
    if not (folder / WEIGHTS).exists():
        return None
    with safe_open(folder / WEIGHTS, "pt") as file:
        return (file.metadata() or {}).get(QUANTIZATION)


def _load_shapes(path: Path) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        keys = file.keys()
        return {key: torch.empty(file.get_slice(key).get_shape(), device="meta") for key in keys}


def _matrix_of(layer: Adaptable) -> Tensor:
    """A layer's weight as [outputs, inputs]."""
    return layer.weight.T if _is_transposed(layer) else layer.weight


def _is_transposed(layer: Adaptable) -> bool:
    return layer.is_conv1d if isinstance(layer, QuantizedLinear) else isinstance(layer, Conv1D)


def _first_factors(init: str, matrix: Tensor, rank: int, scale: float) -> tuple[Tensor, Tensor]:
    """The A and B that PiSSA or OLoRA began with, and took out of `matrix`."""
    matrix = matrix.cpu().float()
    if init == "olora":
        q, r = torch.linalg.qr(matrix)
        a, b = r[:rank], q[:, :rank]
    else:
        u, s, vh = torch.linalg.svd(matrix, full_matrices=False)
        root = (s[:rank] / scale).sqrt()
        a, b = root[:, None] * vh[:rank], u[:, :rank] * root
    # A decomposition's signs are the library's choice, and ranks on any machine must agree.
    signs = b.gather(0, b.abs().argmax(0, keepdim=True)).sign()
    return a * signs.T, b * signs


def attach(net: Any, rank: int, alpha: float, targets: Sequence[str] | None, seed: int = 0) -> None:
    """Freeze `net`, and adapt the layers whose names end in one of `targets`.

    With no targets, that is every linear layer of the language model but its output head, and
    but those on which peft would refuse the adapter.
    """
    adaptable = set(decoder_of(net).modules())
    if targets:
        adaptable.add(net.get_output_embeddings())
    layers = {
        name: layer
        for name, layer in net.named_modules()
        if type(layer) in (nn.Linear, Conv1D, QuantizedLinear) and layer in adaptable
    }
    refused = (".out_proj",) if net.config.model_type in MAMBA_TYPES else ()
    chosen = set() if targets else {name for name in layers if not name.endswith(refused)}
    for target in targets or ():
        matches = {name for name in layers if f".{name}".endswith(f".{target}")}
        if not matches:
            hint = suggest(target, {name.rsplit(".", 1)[-1] for name in layers})
            raise InputError(f"lora_targets: the model has no layer {target!r} to adapt. {hint}")
        chosen |= matches
    net.requires_grad_(False)
    for i, name in enumerate(sorted(chosen)):
        net.set_submodule(name, LoRA(layers[name], rank, alpha, seed + i))


def layers_of(net: nn.Module) -> dict[str, LoRA]:
    return {name: layer for name, layer in net.named_modules() if isinstance(layer, LoRA)}


def merge(net: Any) -> None:
    """Fold the adapter into the weights, which become trainable again."""
    head = net.get_output_embeddings()
    if isinstance(head, LoRA) and head.weight is net.get_input_embeddings().weight:
        base: Any = head.base
        base.weight = nn.Parameter(head.weight.detach().clone())  # only the head changes
        net.config.tie_word_embeddings = net.config.get_text_config().tie_word_embeddings = False
    for name, layer in layers_of(net).items():
        net.set_submodule(name, layer.merged())
    net.requires_grad_(True)


def save(net: nn.Module, base: Source, folder: Path, values: Mapping[str, Tensor]) -> None:
    """Write `net`'s adapter, with its weights taken from `values`."""
    layers = layers_of(net)
    first = next(iter(layers.values()))
    names = (name + factor for name in layers for factor in FACTORS)
    weights = {name: values[name] for name in names}
    adapter = Adapter(len(first.lora_A), first.alpha, weights, quantization=quantized.kind_of(net))
    adapter.write(folder, base, _is_transposed(first.base))
