"""One copy of frozen weights for all the policies in a process, such as adapters on one base."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn


class SharedWeights:
    def __init__(self) -> None:
        self.packed: dict[Any, Any] = {}
        """For `Backend.prepare_decoding`."""
        self._known: dict[Hashable, list[Tensor]] = defaultdict(list)

    def share(self, model: nn.Module) -> None:
        """By content, since one model may come under several names."""
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                place = name.replace(".base.", "."), parameter.dtype, parameter.device
                same = (known for known in self._known[place] if torch.equal(known, parameter))
                if (found := next(same, None)) is None:
                    self._known[place].append(parameter.data)
                else:
                    parameter.data = found
