"""Recipes as nested tables: reading them, overriding keys, checking them, and comparing two."""

import operator
import re
import tomllib
import types
import typing
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from etude.core.errors import InputError
from etude.core.settings import MOVABLE, OPERATIONAL, explain
from etude.data import limits
from etude.data.encoding import read_text
from etude.runs.folder import RunFolder, is_run
from etude.runs.masking import masked
from etude.runs.moves import Move
from etude.system import files
from etude.system.signatures import is_none
from etude.system.user_code import name_of

Table = dict[str, Any]
S = TypeVar("S", bound=BaseModel)

ENDINGS = (".toml", ".yaml", ".yml")
MAX_RECIPE_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key. PyYAML lets the last one win in silence."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_table(path: Path) -> Table:
    """Read a recipe file. The paths in a run's own recipe follow the run if it has moved."""
    if path.suffix.lower() not in ENDINGS:
        raise InputError(f"{path} is not a recipe: its name should end in {', '.join(ENDINGS)}.")
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_RECIPE_BYTES >> 20} MiB for a recipe.")
    text = read_text(path)
    try:
        table = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.load(text, _Loader)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} could not be read: {error}") from error
    except RecursionError:
        raise limits.too_deep(str(path)) from None
    if not isinstance(table, dict):
        raise InputError(f"{path} holds no settings.")
    limits.check_row(table, str(path))
    if path == RunFolder(path.parent).recipe_file and is_run(path.parent):
        return dict(Move.of(path.parent).follow(table))
    return table


def parse_overrides(overrides: Iterable[str], settings: type[BaseModel]) -> Table:
    """`a.b=value` pairs, as a table. A value is TOML if it reads as such, else text."""
    table: Table = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        path = [part.strip() for part in key.split(".")]
        if not equals or not all(path):
            raise InputError(f"{override!r} is not an override. Write key=value, as in steps=10.")
        if len(path) > limits.MAX_DEPTH:
            raise limits.too_deep(f"The override {key:.40}")
        value = _value(text, _field(settings, path))
        for part in reversed(path):
            value = {part: value}
        table = merge(table, value)
    return table


def merge(base: Mapping[str, Any], over: Mapping[str, Any]) -> Table:
    """`base` with the values of `over`, table by table."""
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def validate(table: Mapping[str, Any], settings: type[S]) -> S:
    _check_text(table)
    try:
        return settings.model_validate(table)
    except ValidationError as error:
        raise InputError(explain(error, _names(settings))) from None


def to_toml(settings: BaseModel | Table) -> str:
    table = settings.model_dump(mode="json") if isinstance(settings, BaseModel) else settings
    return tomli_w.dumps(_without_none(table))


def write_recipe(path: Path, table: Table) -> None:
    """Write a run's own recipe, which only its owner can read if it holds a secret."""
    with files.atomic_write(path) as partial:
        partial.touch(0o666 if masked(table) == table else 0o600)
        partial.write_text(to_toml(table), encoding="utf-8")


def storable(value: Any) -> Any:
    """A setting as TOML would give it back. An object from Python is recorded by its type."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # its order differs from one process to the next
    if isinstance(value, list) and any(map(callable, value)):
        return [name_of(item) if callable(item) else storable(item) for item in value]
    try:
        return TypeAdapter(Any, config={"ser_json_inf_nan": "constants"}).dump_python(
            _with_plain_numbers(value), mode="json"
        )
    except ValueError:
        return f"<{type(value).__name__}>"


def _with_plain_numbers(value: Any) -> Any:
    """`value` with Python's numbers in place of numpy's and torch's."""
    if isinstance(value, dict):
        return {_with_plain_numbers(k): _with_plain_numbers(v) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_plain_numbers, value))
    return value.item() if getattr(value, "ndim", None) == 0 else value


def flatten(table: Mapping[str, Any], prefix: str = "") -> Table:
    """A nested table's values by their dotted keys."""
    flat: Table = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def fixed_settings(settings: BaseModel) -> Table:
    """The settings that a resume may not change, by their dotted keys."""
    return dict(_fixed(settings))


def differences(old: BaseModel, new: BaseModel, run: Path | None = None) -> list[str]:
    """The settings that differ and are not operational, as lines to show.

    With `run`, the folder that stored `old`, a file that has only moved is no difference.
    """
    before, after = fixed_settings(old), fixed_settings(new)
    same = Move.of(run).explains if run else operator.eq
    return [
        f"{key}: {masked(before.get(key), key)!r} -> {masked(after.get(key), key)!r}"
        for key in before | after
        if not same(before.get(key), after.get(key))
    ]


def _check_text(value: Any, key: str = "") -> None:
    """Refuse bytes that are not text, which a shell or a file system may pass on."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            _check_text(name, key or "A key")
            _check_text(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list | tuple):
        for inner in value:
            _check_text(inner, key)
    elif isinstance(value, str | Path) and re.search("[\ud800-\udfff]", str(value)):
        raise InputError(f"{key} holds bytes that are not UTF-8: {str(value)!a:.200}.")


def _value(text: str, annotation: Any) -> Any:
    """An override's text as a value for a field of this type."""
    options = _options(annotation)
    if is_none(text) and type(None) in options:
        return None
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except (ValueError, RecursionError):
        value = {"True": True, "False": False}.get(text, text)
    if str in options:  # a folder may be called 2024
        return value if isinstance(value, str) and text.rstrip().endswith(("'", '"')) else text
    if isinstance(value, str) and any(typing.get_origin(option) is list for option in options):
        return [item.strip() for item in value.strip("[]").split(",")] if value == text else [value]
    return value


def _options(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _is_table(annotation: Any) -> bool:
    return typing.get_origin(annotation) is None and hasattr(annotation, "model_fields")


def _field(annotation: Any, path: list[str]) -> Any:
    """The type of the field at `path`, or Any if it is unknown."""
    for part in path:
        if typing.get_origin(annotation) is dict:
            annotation = typing.get_args(annotation)[1]
        elif _is_table(annotation) and part in annotation.model_fields:
            annotation = annotation.model_fields[part].annotation
        else:
            return Any
    return annotation


def _names(annotation: Any) -> Table:
    """The valid keys, nested as a recipe is. `*` stands for any name."""
    if typing.get_origin(annotation) is dict:
        return {"*": _names(typing.get_args(annotation)[1])}
    fields = annotation.model_fields if _is_table(annotation) else {}
    return {name: _names(field.annotation) for name, field in fields.items()}


def _fixed(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, BaseModel):
        marks = {name: field.metadata for name, field in type(value).model_fields.items()}
        paths = {k: "a folder" for k, v in value if v and MOVABLE in marks.get(k, ())}
        value = {k: v for k, v in value if OPERATIONAL not in marks.get(k, ())} | paths
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _fixed(inner, f"{key}.{name}" if key else name)
    else:
        yield key, value


def _without_none(value: Any) -> Any:
    """`value` without its Nones, since TOML has no null."""
    if isinstance(value, dict):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return [_without_none(item) for item in value] if isinstance(value, list) else value
