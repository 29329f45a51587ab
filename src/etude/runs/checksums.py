"""A checkpoint's checksums. A damaged tensor would otherwise load, and train on, in silence."""

import json
from pathlib import Path

import xxhash

from etude.core.errors import InputError

FILE = "checksums.json"
EDITABLE = ("generation_config.json", "chat_template.jinja")
"""Files that a user may replace, since a resume reads neither."""


def write_checksums(checkpoint: Path) -> None:
    paths = sorted(path for path in checkpoint.rglob("*") if path.is_file())
    sums = {path.relative_to(checkpoint).as_posix(): _digest(path) for path in paths}
    (checkpoint / FILE).write_text(json.dumps(sums, indent=2) + "\n", encoding="utf-8")


def find_damage(checkpoint: Path, weights_of: str | None = None) -> str | None:
    """The first damage to any of a checkpoint's files, or only to one policy's weights."""
    try:
        sums = dict(json.loads((checkpoint / FILE).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return f"its {FILE} is missing or unreadable"
    for name, expected in sums.items():
        if name.endswith(EDITABLE) or not (weights_of is None or _is_weights(name, weights_of)):
            continue
        if not (checkpoint / name).is_file():
            return f"{name} is missing"
        if _digest(checkpoint / name) != expected:
            return f"{name} is not as it was saved"
    return None


def check_weights(policy: Path) -> Path:
    """Refuse a policy's folder whose weights are damaged, and otherwise return it.

    An opponent's snapshot has no checksums, and the settings beside weights are the user's to edit.
    """
    damage = (policy.parent / FILE).exists() and find_damage(policy.parent, policy.name)
    if damage:
        raise InputError(f"The checkpoint {policy.parent} is damaged: {damage}. Name another step.")
    return policy


def _is_weights(name: str, policy: str) -> bool:
    folder, _, file = name.partition("/")
    return folder == policy and file.endswith(".safetensors") and not file.startswith("optimizer")


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
