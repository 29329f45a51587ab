"""Reading an action mask, which may be flat or follow the action space's own structure."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from etude.control.env import MASK
from etude.control.spaces import Layout, joined
from etude.core.errors import InputError


class Flat(NamedTuple):
    """A mask that is known to be in the order of the branches."""

    flags: Any


def pieces(mask: Any, layout: Layout, name: str = MASK) -> Iterator[tuple[str, Any, int]]:
    """In the order of the branches: each piece's name, the piece, and how many flags it needs."""
    parts, sizes = _choosing(layout), joined(layout, "sizes")
    listed = isinstance(mask, tuple | list) and not isinstance(mask, Flat)
    if isinstance(mask, Flat):
        yield name, mask.flags, sum(sizes)
    elif isinstance(mask, Mapping):
        given = {str(key): piece for key, piece in mask.items()}
        if not parts or not parts.keys() <= given.keys() <= layout["parts"].keys():
            raise InputError(f"{name} has the keys {list(given)}, and should have {list(parts)}.")
        for key, part in parts.items():
            yield from pieces(given[key], part, f"{name}[{key!r}]")
    elif listed and layout["kind"] == "tuple" and any(map(_is_nested, mask)):
        yield from pieces(dict(enumerate(mask)), layout, name)
    elif keys := _sorted_keys(layout):
        raise InputError(
            f"{name} must be a dict with the keys {keys}. Gymnasium sorts a Dict's keys, so the "
            "order of a flat mask would be a guess."
        )
    elif listed and any(map(_is_nested, mask)):  # Gymnasium's form for a MultiDiscrete
        if len(branches := list(_branches(mask))) != len(sizes):
            raise InputError(f"{name} has {len(branches)} parts, for {len(sizes)} branches.")
        for i, (piece, size) in enumerate(zip(branches, sizes, strict=True)):
            yield f"{name}[{i}]", piece, size
    else:
        yield name, mask, sum(sizes)


def _choosing(layout: Layout) -> dict[str, Layout]:
    return {key: part for key, part in layout.get("parts", {}).items() if joined(part, "sizes")}


def _sorted_keys(layout: Layout) -> list[str]:
    parts = _choosing(layout)
    if layout["kind"] == "dict" and len(parts) > 1:
        return list(parts)
    return next(filter(None, map(_sorted_keys, parts.values())), [])


def _is_nested(item: Any) -> bool:
    return isinstance(item, tuple | list | Mapping) or bool(getattr(item, "ndim", 0))


def _branches(mask: Any) -> Iterator[Any]:
    if isinstance(mask, tuple | list) and any(map(_is_nested, mask)):
        for part in mask:
            yield from _branches(part)
    else:
        yield mask
