"""Makes and reads users' adapters for one base model, whose layers are `MultiLoRA`."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from etude.core.errors import InputError
from etude.model import lora, score_head
from etude.model.language_model import LanguageModel, name_in
from etude.model.lora_batch import AdapterFactors
from etude.model.mixers import TreeMixer
from etude.model.source import Source
from etude.optim import devices

ALPHA = 32.0
"""Tinker's LoRA alpha, whatever the rank."""
REWARD_MODEL = "This is a reward model, so it writes no text. It can be a job's reward."


class AdapterLoader:
    """For a model that has a LoRA layer wherever any adapter may need one."""

    def __init__(self, model: LanguageModel) -> None:
        self._net = model.net
        self._device = model.device
        self._layers = lora.layers_of(model.net)
        self._digest = Source(model.net.name_or_path).digest
        self._head = model.net.get_output_embeddings()

    def create(self, settings: Mapping[str, Any]) -> lora.Adapter:
        """Returns a new adapter for Tinker's `lora_config`."""
        weights: dict[str, Tensor] = {}
        for i, (name, layer) in enumerate(self._layers.items()):
            if layer is self._head:
                switch = "train_unembed"
            elif self._mixes_tokens(name):
                switch = "train_attn"
            else:
                switch = "train_mlp"
            if settings[switch]:
                pair = layer.fresh(settings["rank"], settings["seed"] + i)
                weights[f"{name}.lora_A"], weights[f"{name}.lora_B"] = pair
        if not weights:
            raise InputError("The adapter would train no layer of this model.")
        return lora.Adapter(settings["rank"], ALPHA, weights, self._digest)

    def _mixes_tokens(self, name: str) -> bool:
        """Whether a layer is part of attention, or of a hybrid's mixer in attention's place."""
        parent = self._net.get_submodule(name.rpartition(".")[0])
        is_attention = "attn" in name or "attention" in name or hasattr(parent, "q_proj")
        return is_attention or isinstance(parent, TreeMixer)

    def load(self, folder: Path | None) -> AdapterFactors:
        """Reads an adapter for inference. No folder means the base model."""
        if folder is None:
            return AdapterFactors()
        if score_head.is_classifier(Source(str(folder)), self._net.config):
            raise InputError(REWARD_MODEL)
        dtype = self._head.weight.dtype
        adapter = self._fitted(lora.Adapter.read(folder))
        factors = AdapterFactors.of(adapter, lambda w: w.to(self._device, dtype, copy=True))
        # In a batch, other adapters' rows meet its weights as zeros, and 0 x inf is not 0.
        squares = devices.squared_norms(list(factors.weights.values()))
        norm = math.sqrt(torch.stack(list(squares)).sum()) if squares else 0.0
        if not norm * abs(factors.scale) < torch.finfo(dtype).max:
            raise InputError("The adapter's weights are not finite. Use an earlier checkpoint.")
        return factors

    def renamed(self, stored: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Stored tensors, by the names that their layers have in this model."""
        return {name_in(self._net, name): tensor for name, tensor in stored}

    def trainable(self, stored: lora.Adapter) -> lora.Adapter:
        """A stored adapter, as parameters on the model's device."""
        adapter = self._fitted(stored)
        weights: dict[str, Tensor] = {
            name: nn.Parameter(weight.to(self._device, copy=True))
            for name, weight in adapter.weights.items()
        }
        return lora.Adapter(adapter.rank, adapter.alpha, weights, self._digest)

    def _fitted(self, adapter: lora.Adapter) -> lora.Adapter:
        """Checks that a stored adapter fits the model, and returns it as plain factors."""
        if self._digest and adapter.base_digest not in (None, self._digest):
            raise InputError("The adapter was trained on other weights than this model now has.")
        adapter = replace(adapter, weights=self.renamed(adapter.weights.items()))
        if unknown := [name for name in adapter.layers if name not in self._layers]:
            raise InputError(f"The adapter has {unknown[0]}, which is not this model's.")
        return adapter.plain(self._net)
