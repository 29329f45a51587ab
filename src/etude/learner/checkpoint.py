"""A learner's files. They are the same however it is sharded, so any number of ranks reads them."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from etude.model.source import OPTIMIZER_FILES

FILE_BYTES = 4 << 30
"""The writer holds one file's tensors at a time."""


def write_state(state: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write an optimiser's state, split over files of about `FILE_BYTES`."""
    pending: dict[str, Tensor] = {}
    size = number = 0

    def write() -> None:
        save_file(pending, folder / OPTIMIZER_FILES.replace("*", f"-{number}" if number else ""))
        pending.clear()

    for name, value in state:
        if pending and size + value.nbytes > FILE_BYTES:
            write()
            size = 0
            number += 1
        pending[name] = value.detach().cpu().contiguous()
        size += value.nbytes
    write()


def read_state(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob(OPTIMIZER_FILES)):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def untie_head(folder: Path, net: Any, weights: Mapping[str, Tensor]) -> None:
    """Give a saved model an output head of its own, if it is tied. vLLM would not reload that."""
    head = net.get_output_embeddings()
    name = next(f"{path}.weight" for path, module in net.named_modules() if module is head)
    stored_as = next(path for path, p in net.named_parameters() if p is head.weight)
    if stored_as == name:
        return
    tensors = {name: weights[stored_as].contiguous()}
    save_file(tensors, folder / "head.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    index_file = folder / "model.safetensors.index.json"
    if index_file.exists():
        index = json.loads(index_file.read_text())
        index["weight_map"][name] = "head.safetensors"
        index_file.write_text(json.dumps(index))
