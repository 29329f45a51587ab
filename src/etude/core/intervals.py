"""How sure a mean is."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

Z = 1.96


def interval(values: Sequence[float], signed: bool = False) -> list[float] | None:
    """A 95% interval for the mean: Wilson's if every value is 0 or 1, else the normal one.

    Differences are `signed`: they could have been negative, though none is.
    """
    count = len(values)
    if count < 2:
        return None
    centre = fmean(values)
    if signed or not set(values) <= {0, 1}:
        half = Z * stdev(values) / math.sqrt(count)
        return [centre - half, centre + half]
    shrink = 1 + Z**2 / count
    half = Z * math.sqrt(centre * (1 - centre) / count + (Z / count) ** 2 / 4) / shrink
    centre = (centre + Z**2 / (2 * count)) / shrink
    return [max(centre - half, 0.0), min(centre + half, 1.0)]


def with_interval(value: float, ends: Sequence[float] | None, form: str = ".3f") -> str:
    return f"{value:{form}}" + (f" ({ends[0]:{form}} to {ends[1]:{form}})" if ends else "")
