"""Writes the key tables of the manual from the settings classes."""

import json
import typing
from pathlib import Path

from etude.control.config import ControlRecipe
from etude.core.settings import OPERATIONAL, Settings
from etude.service.config import ServiceConfig
from etude.service.schemas import Rights
from etude.training.config import Recipe

PAGES = {
    "recipes.md": {"Top level": Recipe},
    "control-recipes.md": {"Top level": ControlRecipe},
    "operating.md": {"Settings": ServiceConfig, "Rights": Rights},
}
MARKER = "<!-- The rest is written by make_reference.py. -->\n"


def tables(title, settings, operational=False, usual=None):
    lines, inner = [f"\n## {title}\n", "| key | default | meaning |", "|---|---|---|"], []
    for name, field in settings.model_fields.items():
        free = operational or OPERATIONAL in field.metadata
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            inner += tables(
                f"[{title[1:-1]}.{name}]" if title[0] == "[" else f"[{name}]",
                field.annotation,
                free,
                None if field.is_required() else field.default,
            )
            continue
        value = getattr(usual, name, field.default)
        default = "" if value in (None, [], {}) else f"`{json.dumps(value, default=str)}`"
        meaning = " ".join(field.description.split())
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += (
                " One of " + ", ".join(f"`{v}`" for v in typing.get_args(field.annotation)) + "."
            )
        default = "required" if field.is_required() else default
        lines.append(f"| `{name}`{' *' * free} | {default} | {meaning} |")
    return lines + inner


def pages():
    for name, own in PAGES.items():
        path = Path(__file__).with_name(name)
        opening = path.read_text(encoding="utf-8").partition(MARKER)[0]
        lines = [line for title, settings in own.items() for line in tables(title, settings)]
        yield path, opening + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, encoding="utf-8")
