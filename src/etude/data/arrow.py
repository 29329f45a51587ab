"""Undoing what Arrow, and so Parquet and `datasets`, does to nested values.

All the objects of a column share one struct type, so each gets the others' keys, as nulls.
"""

import json
from collections.abc import Mapping
from typing import Any


def row_type(schema: Any) -> Any:
    """The Arrow type of a table's rows, or None if no column is nested."""
    import pyarrow

    if any(field.type.num_fields or _is_json(field.type) for field in schema):
        return pyarrow.struct(list(schema))
    return None


def unpadded(value: Any, kind: Any) -> Any:
    """`value` of the Arrow type `kind`, without its structs' nulls. Nulls inside JSON stay."""
    from pyarrow import types

    if types.is_struct(kind) and isinstance(value, Mapping):
        kinds = {field.name: field.type for field in kind}
        filled = {key: item for key, item in value.items() if item is not None}
        # A message that is all null apart from its role is still a message, with no text.
        if "role" in filled and "content" in value:
            filled.setdefault("content", "")
        return {k: unpadded(v, kinds[k]) if k in kinds else v for k, v in filled.items()}
    if types.is_map(kind) and isinstance(value, list):
        return {key: unpadded(item, kind.item_type) for key, item in value}
    if kind.num_fields == 1 and isinstance(value, list):
        return [unpadded(item, kind.field(0).type) for item in value]
    if _is_json(kind) and isinstance(value, str):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):  # `datasets` has decoded it already
            return value
    return value


def without_nulls(value: Any) -> Any:
    """The same for a value that has come through pandas, and so has lost its type."""
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if not isinstance(value, dict):
        return value
    return {k: without_nulls(v) for k, v in value.items() if v is not None or k == "content"}


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
