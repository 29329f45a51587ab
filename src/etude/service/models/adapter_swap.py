"""One copy of a base model, into which any user's adapter is put for one pass at a time."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from etude.core.errors import InputError
from etude.model import lora
from etude.model.language_model import LanguageModel
from etude.model.source import Source

ALPHA = 32.0
"""Tinker's, whatever the rank."""


def adapt_head(model: LanguageModel) -> None:
    model.net.set_output_embeddings(lora.LoRA(model.net.get_output_embeddings(), 1, 1.0, 0))


class AdapterSwap:
    """Over a model with a LoRA layer wherever an adapter may have one."""

    def __init__(self, model: LanguageModel) -> None:
        self._layers, self._device = lora.layers_of(model.net), model.device
        self._net, self._digest = model.net, Source(model.net.name_or_path).digest
        self._head = model.net.get_output_embeddings()
        self._empty = nn.Parameter(self._head.weight.new_empty(0, 0), requires_grad=False)
        self._held: Any = self
        self.install(None)

    def install(self, adapter: lora.Adapter | None) -> None:
        if adapter is not self._held:
            self._held, weights = adapter, adapter.weights if adapter else {}
            for name, layer in self._layers.items():
                for part in ("lora_A", "lora_B"):
                    setattr(layer, part, weights.get(f"{name}.{part}", self._empty))
                layer.scale = adapter.alpha / adapter.rank if adapter else 0.0

    def fresh(self, settings: Mapping[str, Any]) -> lora.Adapter:
        weights: dict[str, Tensor] = {}
        for i, (name, layer) in enumerate(self._layers.items()):
            attends = "attn" in name or "attention" in name
            kind = "unembed" if layer is self._head else "attn" if attends else "mlp"
            if settings[f"train_{kind}"]:
                pair = layer.fresh(settings["rank"], settings["seed"] + i)
                weights[f"{name}.lora_A"], weights[f"{name}.lora_B"] = pair
        if not weights:
            raise InputError("The adapter would train no layer of this model.")
        return lora.Adapter(settings["rank"], ALPHA, weights, self._digest)

    def placed(self, adapter: lora.Adapter, trains: bool) -> lora.Adapter:
        """A stored one, with its own copy of its weights on the model's device."""
        if self._digest and adapter.base_digest not in (None, self._digest):
            raise InputError("The adapter was trained on other weights than this model now has.")
        if others := [name for name in adapter.layers if name not in self._layers]:
            raise InputError(f"The adapter has {others[0]}, which is not this model's.")
        own = {
            name: nn.Parameter(weight.to(self._device, copy=True), trains)
            for name, weight in adapter.plain(self._net).weights.items()
        }
        return lora.Adapter(adapter.rank, adapter.alpha, {**own}, self._digest)
