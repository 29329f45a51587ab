"""What a saved model needs beside its weights, to be prompted and stopped as it was in training."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from etude._version import __version__
from etude.model import processor_files

MARK = "etude_version"
"""The key by which a generation_config.json shows that it was written here."""


@dataclass(frozen=True)
class ServingFiles:
    tokenizer: Any
    generation: GenerationConfig
    verbatim: Mapping[str, bytes]
    """The source's own files."""
    processor: Any = None
    """One whose settings are no longer those of its files."""

    def write(self, folder: Path, jinja: str) -> None:
        processor_files.write(self.verbatim, folder)
        (self.processor or self.tokenizer).save_pretrained(folder)
        processor_files.set_template(jinja, folder)
        self.generation.save_pretrained(folder)


def generation_config(
    published: GenerationConfig, stop_ids: Collection[int], stop: Sequence[str], temperature: float
) -> GenerationConfig:
    """Training's stops and sampling, as the defaults of a stock server.

    The model's `published` penalties and cuts are left out, since training never applied them.
    """
    settings = token_ids(published) | {MARK: __version__}
    own = settings.get("eos_token_id", [])
    first = [own] if isinstance(own, int) else own
    if stops := list(dict.fromkeys([*first, *sorted(stop_ids)])):
        settings["eos_token_id"] = stops
    if stop:
        settings["stop_strings"] = list(stop)
    if published.do_sample or temperature != 1:
        settings |= {"do_sample": True, "temperature": temperature, "top_k": 0}
    return GenerationConfig(**settings)


def token_ids(config: GenerationConfig) -> dict[str, Any]:
    keys = ("bos_token_id", "eos_token_id", "pad_token_id")
    ids = {key: value for key in keys if (value := getattr(config, key)) is not None}
    # Some models have a pad id of -1, which transformers loads and will not save.
    return {key: value for key, value in ids.items() if isinstance(value, list) or value >= 0}
