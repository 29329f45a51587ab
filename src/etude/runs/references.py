"""The one walk over the recipe keys that name a path or code.

A settings field says what it names with a `Refers` mark. Loading a recipe, shipping it to a worker,
packing it for the service and checking it there are each a function that `rewrite` applies.
"""

import os
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from etude.core.paths import expanded
from etude.core.settings import Refers
from etude.data.sources import is_hub_name
from etude.runs.folder import split_selector
from etude.runs.stages import PREFIX
from etude.system import user_code
from etude.system.signatures import located


@dataclass(frozen=True)
class Reference:
    """One value in a recipe that names a path or code."""

    kind: Refers
    key: str
    """The dotted key, such as `model.chat_template`."""
    value: Any
    """Text that is not empty. An environment's argument may be anything."""


Change = Callable[[Reference], Any]


def rewrite(table: Any, settings: type[BaseModel], change: Change, prefix: str = "") -> Any:
    """Returns a copy of `table` in which each reference is replaced by what `change` returns.

    `table` is an instance of `settings`, or a table that need not be valid yet: a value of the
    wrong type is left for validation to name.
    """
    if isinstance(table, BaseModel):
        return table.model_copy(update=rewrite(dict(table), type(table), change, prefix))
    if not isinstance(table, Mapping):
        return table
    result = dict(table)
    for name, value in table.items():
        key = f"{prefix}{name}"
        field = settings.model_fields.get(name)
        if field is None:
            if settings.model_config.get("extra") == "allow":
                result[name] = change(Reference(Refers.ARGUMENT, key, value))
            continue
        kind = next((mark for mark in field.metadata if isinstance(mark, Refers)), None)
        if kind is Refers.MODEL and table.get("base_url"):
            continue  # The name is the endpoint's.
        if kind:
            result[name] = _rewrite_marked(Reference(kind, key, value), change)
        else:
            result[name] = _rewrite_nested(value, field.annotation, change, key)
    return result


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to a value, or to each item if the value is a list."""
    if isinstance(value, list):
        return [map_items(function, item) for item in value]
    return function(value)


def make_absolute(reference: Reference, base: Path) -> Any:
    """Resolves a relative path against `base`. Hub ids and built-in names stay as they are."""
    kind, name = reference.kind, reference.value
    if isinstance(name, str) and name.startswith(PREFIX):
        return name
    if kind is Refers.ARGUMENT:
        return located(name, base) if isinstance(name, str) else name
    if kind is Refers.CODE:
        return user_code.anchored(name, base)
    path = os.path.abspath(base / expanded(name))
    if kind is Refers.DATA and is_hub_name(name) and not Path(path).exists():
        return name
    if kind is Refers.IMAGE and not (name.startswith((".", "~")) or Path(path).exists()):
        return name
    if kind is Refers.MODEL:
        is_local = name.startswith((".", "~")) or split_selector(path)[0].exists()
        return path if is_local else name
    return path


def _rewrite_marked(reference: Reference, change: Change) -> Any:
    def change_text(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str) and value:
            return change(replace(reference, value=value))
        return value

    if reference.kind is not Refers.ARGUMENT:
        return map_items(change_text, reference.value)
    if not isinstance(reference.value, Mapping):
        return reference.value
    return {
        name: change(Reference(Refers.ARGUMENT, f"{reference.key}.{name}", value))
        for name, value in reference.value.items()
    }


def _rewrite_nested(value: Any, annotation: Any, change: Change, key: str) -> Any:
    if typing.get_origin(annotation) is dict and isinstance(value, Mapping):
        item_type = typing.get_args(annotation)[1]
        if hasattr(item_type, "model_fields"):
            return {k: rewrite(v, item_type, change, f"{key}.{k}.") for k, v in value.items()}
    if hasattr(annotation, "model_fields"):
        return rewrite(value, annotation, change, f"{key}.")
    return value
