"""LoRA layers, read and written in peft's adapter format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from etude.core.errors import InputError, suggest
from etude.model.language_model import body_of
from etude.model.source import ADAPTER_CONFIG, Source

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
UNREAD = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")
"""peft options that change what the stored weights mean."""


class LoRA(nn.Module):
    """The adapter's weights are fp32, whatever the base layer's are."""

    def __init__(self, base: nn.Linear | Conv1D, rank: int, alpha: float, seed: int) -> None:
        super().__init__()
        self.base, self.alpha, self.scale = base, alpha, alpha / rank
        self.lora_A, self.lora_B = self.fresh(rank, seed)

    def fresh(self, rank: int, seed: int) -> tuple[nn.Parameter, nn.Parameter]:
        (outputs, inputs), device = self._matrix.shape, self.weight.device
        a = torch.rand(rank, inputs, generator=torch.Generator().manual_seed(seed)) * 2 - 1
        b = torch.zeros(outputs, rank, device=device)
        return nn.Parameter((a / inputs**0.5).to(device)), nn.Parameter(b)

    @property
    def weight(self) -> Tensor:
        """Some models read a layer's dtype or device from here."""
        return self.base.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    @property
    def _matrix(self) -> Tensor:
        return self.weight.T if isinstance(self.base, Conv1D) else self.weight

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.base(x)
        if not len(self.lora_A):
            return output
        # Scaled last, where a compiler folds it into whatever reads the output.
        change = linear(linear(x, self.lora_A.to(x.dtype)), self.lora_B.to(x.dtype))
        return output.add(change, alpha=self.scale)

    def factors(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """An adapter of rank 0 has none."""
        down = self.lora_A
        return (
            (linear(x, down.to(x.dtype)) * self.scale, self.lora_B.to(x.dtype))
            if len(down)
            else None
        )

    @torch.no_grad()
    def merged(self) -> nn.Module:
        self._matrix.copy_(self._matrix.float() + self.scale * self.lora_B @ self.lora_A)
        return self.base


@dataclass(frozen=True)
class Adapter:
    """A stored adapter. Its weights are named as a model's parameters are, once it is attached."""

    rank: int
    alpha: float
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        config = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
        if not (folder / WEIGHTS).exists():
            raise InputError(f"{folder} has no {WEIGHTS}.")
        stored = load_file(folder / WEIGHTS)
        unread = [key for key in UNREAD if config.get(key)]
        unread += [k for k in stored if not k.endswith((".lora_A.weight", ".lora_B.weight"))]
        if unread:
            raise InputError(
                f"{folder} is not a plain LoRA adapter: it has {unread[0]}. "
                "Merge it with peft's merge_and_unload, and name the merged folder."
            )
        weights = {k.removeprefix(PREFIX).removesuffix(".weight"): v for k, v in stored.items()}
        return cls(config["r"], config["lora_alpha"], weights)

    def write(self, folder: Path, base: Source, transposed: bool = False) -> None:
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "target_modules": sorted({name.rpartition(".")[0] for name in self.weights}),
            "fan_in_fan_out": transposed,
        }
        weights = {f"{PREFIX}{k}.weight": v.detach().contiguous() for k, v in self.weights.items()}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")
        save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})

    def attach_to(self, net: nn.Module) -> None:
        attach(net, self.rank, self.alpha, sorted({k.rsplit(".", 1)[0] for k in self.weights}))
        with torch.no_grad():
            for name, weight in self.weights.items():
                net.get_parameter(name).copy_(weight)


def attach(
    net: nn.Module, rank: int, alpha: float, targets: Sequence[str] | None, seed: int = 0
) -> None:
    """Freeze `net`, and adapt the layers whose names end in one of `targets`."""
    inside = set(body_of(net).modules())
    layers = {
        name: layer
        for name, layer in net.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and layer in inside
    }
    chosen = set() if targets else set(layers)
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


def merge(net: nn.Module) -> None:
    """Fold the adapter into the weights, which become trainable again."""
    for name, layer in layers_of(net).items():
        net.set_submodule(name, layer.merged())
    net.requires_grad_(True)


def save(net: nn.Module, base: Source, folder: Path, values: Mapping[str, Tensor]) -> None:
    layers = layers_of(net)
    first = next(iter(layers.values()))
    names = (f"{name}.{part}" for name in layers for part in ("lora_A", "lora_B"))
    adapter = Adapter(len(first.lora_A), first.alpha, {name: values[name] for name in names})
    adapter.write(folder, base, isinstance(first.base, Conv1D))
