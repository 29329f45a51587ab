"""A learner's files. They are the same however it is sharded, so any number of ranks reads them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from etude.model.source import OPTIMIZER_FILES

FILE_BYTES = 4 << 30
"""The writer holds one file's tensors at a time."""


def write_state(state: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    held: dict[str, Tensor] = {}
    size = number = 0

    def write() -> None:
        save_file(held, folder / OPTIMIZER_FILES.replace("*", f"-{number}" if number else ""))
        held.clear()

    for name, value in state:
        if held and size + value.nbytes > FILE_BYTES:
            write()
            size, number = 0, number + 1
        held[name] = value.detach().cpu().contiguous()
        size += value.nbytes
    write()


def read_state(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob(OPTIMIZER_FILES)):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def untie(folder: Path, name: str, head: Tensor) -> None:
    """Give a saved model an output head of its own. vLLM reloads a tied one only in part."""
    save_file({name: head.contiguous()}, folder / "head.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    if (path := folder / "model.safetensors.index.json").exists():
        index = json.loads(path.read_text())
        index["weight_map"][name] = "head.safetensors"
        path.write_text(json.dumps(index))
