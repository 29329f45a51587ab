"""From a checkpoint to a folder that other tools load."""

import shutil
from pathlib import Path

from etude.core.errors import InputError
from etude.model.source import TRAINING_FILES, Source
from etude.runs.files import aside


def export(checkpoint: Path, dest: Path, adapter: bool) -> Path:
    source = Source(str(checkpoint))
    if adapter and not source.adapter:
        raise InputError("This run trained every weight, so it has no adapter. Drop --adapter.")
    if dest.exists() and (dest.is_file() or any(dest.iterdir())):
        raise InputError(f"{dest} is already there. Export to a new or empty folder.")
    with aside(dest.resolve()) as partial:
        if source.adapter and not adapter:
            _write_merged(source, source.adapter, partial)
        else:
            shutil.copytree(checkpoint, partial, ignore=shutil.ignore_patterns(*TRAINING_FILES))
    return dest


def _write_merged(source: Source, adapter: Path, folder: Path) -> None:
    import torch

    from etude.model import lora, weights

    net = weights.load_net(source, torch.float32)  # bf16 would round a small update away
    lora.Adapter.read(adapter).attach_to(net)
    lora.merge(net)
    weights.save_net(net, folder)
    (weights.load_processor(source, net) or weights.load_tokenizer(source)).save_pretrained(folder)
