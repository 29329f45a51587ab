"""The files of a model's processor and tokenizer, which every folder written for it carries.

They are copied and not saved again, since a processor may not load here, as without torchvision.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

from etude.model.source import Source

PATTERNS = (
    "*processor_config.json",
    "*tokenizer_config.json",
    "*tokenizer*/*",
    "chat_template.*",
    "tokenizer.json",
    "*.model",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "normalizer.json",
)
"""Not Mistral's tekken.json: given that, transformers and vLLM ignore the chat template."""
OTHER_TEMPLATES = ("chat_template.json", "processor_config.json", "tokenizer_config.json")
"""A `chat_template` key in these is read too, and a processor prefers it."""


def read(source: Source, download: bool = False) -> dict[str, bytes]:
    """By name. An adapter has its own, and otherwise its base's.

    Of a hub model they are those in the cache, which `download` first completes.
    """
    found: dict[str, bytes] = {}
    for own in (source.base, source):
        if folder := _folder_of(own, download):
            paths = (path for pattern in PATTERNS for path in folder.glob(pattern))
            found |= {str(p.relative_to(folder)): p.read_bytes() for p in paths if p.is_file()}
    return found


def write(files: Mapping[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def set_template(jinja: str, folder: Path) -> None:
    """Make it the only chat template that a tokenizer or a processor can find there."""
    (folder / CHAT_TEMPLATE_FILE).write_text(jinja, encoding="utf-8")
    shutil.rmtree(folder / CHAT_TEMPLATE_DIR, ignore_errors=True)
    for path in filter(Path.exists, (folder / name for name in OTHER_TEMPLATES)):
        settings = json.loads(path.read_bytes())
        if settings.get("chat_template", jinja) != jinja:
            text = json.dumps(settings | {"chat_template": jinja}, indent=2)
            path.write_text(text, encoding="utf-8")


def _folder_of(source: Source, download: bool) -> Path | None:
    if source.is_local:
        return Path(source.name)
    if download:
        snapshot_download(source.name, revision=source.revision, allow_patterns=list(PATTERNS))
    config = try_to_load_from_cache(source.name, "config.json", revision=source.revision)
    return Path(config).parent if isinstance(config, str) else None
