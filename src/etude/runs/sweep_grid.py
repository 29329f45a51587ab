"""From `key=a,b seed=1,2,3` to the points of a grid, each with its overrides and a folder name."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from etude.core.errors import InputError
from etude.runs.masking import masked
from etude.runs.pairing import digest

SEED = "seed"
MAX_POINTS = 1000
LONGEST_NAME = 120
PLAIN = re.compile(r"[a-z0-9._-]+")
"""What a folder's name may hold on any file system, including one that ignores case."""


@dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    overrides: tuple[str, ...]
    """The `key=value` arguments of `etude train`."""
    settings: Mapping[str, str]
    """Its value for each key that varies and for the seed, as typed, with secrets masked."""
    name: str
    """Its folder's name. It stays the same when values are added to the grid."""


def grid_of(words: Sequence[str]) -> list[Point]:
    """The points, with the seed varying slowest, so that an early stop has tried every setting."""
    axes: dict[str, list[str]] = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = key.strip()
        if not equals or not key:
            raise InputError(f"{word!r} is not a setting. Write key=a,b, as in seed=1,2,3.")
        if key in axes:
            raise InputError(f"{key} is given twice. List its values once, as in {key}=a,b.")
        axes[key] = split_values(text)
        if len(axes[key]) > 1 and not all(axes[key]):
            raise InputError(f'{key} has an empty value among its list. Write "" for empty text.')
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(f"The grid has {count:,} points, over the limit of {MAX_POINTS:,}.")
    keys = sorted(axes, key=lambda key: key != SEED)
    varied = sorted(
        (k for k in axes if len(axes[k]) > 1 or k == SEED), key=lambda k: (k == SEED, k)
    )
    points = []
    for values in product(*(axes[key] for key in keys)):
        chosen = dict(zip(keys, values, strict=True))
        settings = {key: str(masked(chosen[key], key)) for key in varied}
        name = "_".join(_name_part(key, chosen[key], settings[key]) for key in varied) or "run"
        if len(name) > LONGEST_NAME:
            name = f"{name[:LONGEST_NAME]}-{digest(name)[:8]}"
        points.append(Point(tuple(f"{key}={chosen[key]}" for key in axes), settings, name))
    return points


def split_values(text: str) -> list[str]:
    """Split at each comma outside brackets and quotes. An apostrophe in a word is no quote."""
    values = []
    start = depth = 0
    quote = ""
    escaped = False
    for i, character in enumerate(text):
        if escaped:
            escaped = False
        elif quote:
            escaped = quote == '"' and character == "\\"
            if character == quote:
                quote = ""
        elif character in "'\"" and not text[i - 1 : i].isalnum():
            quote = character
        elif character in "[{(":
            depth += 1
        elif character in "]})":
            depth = max(depth - 1, 0)
        elif character == "," and not depth:
            values.append(text[start:i])
            start = i + 1
    if (quote or depth) and "," in text[start:]:
        raise InputError(f"{text!r:.200} has a bracket or a quote that is not closed.")
    if not values:
        return [text]
    return [value.strip() for value in (*values, text[start:])]


def _name_part(key: str, value: str, shown: str) -> str:
    if PLAIN.fullmatch(f"{key}-{value}") and value == shown:
        return f"{key}-{value}"
    words = PLAIN.findall(f"{key}-{shown.rpartition('/')[2][:32]}".lower())
    return "-".join([*words, digest([key, value])[:8]])
