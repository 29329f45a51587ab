"""The KV cache's tensors: a key and a value for each slot and layer, and the slot tables."""

import logging

import numpy as np
import torch
from torch import Tensor

from etude.model.language_model import LanguageModel
from etude.optim import devices

log = logging.getLogger(__name__)

SCRATCH_ROW = 0
"""The slot table of padding queries."""


class KVCache:
    """`addresses` and `table` never move, so a CUDA graph may read them. The slots come and go."""

    def __init__(self, model: LanguageModel, max_batch: int, max_context: int) -> None:
        self._layers, self._dtype = model.attention_layers, model.head.weight.dtype
        self._device, self._max_context = model.device, max_context
        self.addresses = torch.zeros(len(self._layers), 2, dtype=torch.int64, device=self._device)
        self.table = torch.zeros(max_batch + 1, max_context, dtype=torch.int32, device=self._device)
        self._stores: list[Tensor] = []

    @property
    def capacity(self) -> int:
        """Without the scratch slot. 0 while it has no memory."""
        return len(self._stores[0]) - 1 if self._stores else 0

    def allocate(self, capacity: int) -> None:
        """As many slots as fit, up to `capacity` and never fewer than one context needs."""
        while not self._stores:
            try:
                # A tensor for each layer, so that each can take a gap that the learner has left.
                self._stores = [
                    torch.empty(
                        capacity + 1, layer.kv_heads, dim, dtype=self._dtype, device=self._device
                    )
                    for layer in self._layers
                    for dim in (layer.key_dim, layer.value_dim)
                ]
            except torch.OutOfMemoryError:
                if capacity <= self._max_context:
                    raise
                capacity = max(capacity * 3 // 4, self._max_context)
                log.debug("The KV cache did not fit. Trying %d tokens.", capacity)
        addresses = np.array([store.data_ptr() for store in self._stores]).reshape(-1, 2)
        self.addresses.copy_(devices.upload(addresses, self._device))

    def free(self) -> None:
        self._stores = []
