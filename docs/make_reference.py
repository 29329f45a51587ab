"""Writes the key tables of recipes.md from the settings classes."""

import json
import typing
from pathlib import Path

from etude.core.settings import OPERATIONAL, Settings
from etude.training.config import Recipe

PAGE = Path(__file__).with_name("recipes.md")
MARKER = "<!-- The rest is written by make_reference.py. -->\n"


def tables(title, settings, operational=False):
    lines, inner = [f"\n## {title}\n", "| key | default | meaning |", "|---|---|---|"], []
    for name, field in settings.model_fields.items():
        free = operational or OPERATIONAL in field.metadata
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            inner += tables(f"[{name}]", field.annotation, free)
            continue
        default = (
            "" if field.default in (None, [], {}) else f"`{json.dumps(field.default, default=str)}`"
        )
        meaning = " ".join(field.description.split())
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += (
                " One of " + ", ".join(f"`{v}`" for v in typing.get_args(field.annotation)) + "."
            )
        default = "required" if field.is_required() else default
        lines.append(f"| `{name}`{' *' * free} | {default} | {meaning} |")
    return lines + inner


def page():
    opening = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return opening + MARKER + "\n".join(tables("Top level", Recipe)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
