"""95% confidence intervals: for a mean over tasks or over a few seeds, and for a difference."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

Z = 1.96
FIRST_QUANTILES = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764, 5: 2.5706}
FEW_CHANGES = 5
"""With fewer changed tasks than this, those seen say little about how large a change can be."""


def interval(values: Sequence[float], signed: bool = False) -> list[float] | None:
    """A 95% interval for the mean: Wilson's if every value is 0 or 1, else the normal one.

    Pass `signed` for differences, which could have been negative even if none is.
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
    """A value and its interval as text, such as `0.500 (0.400 to 0.600)`."""
    return f"{value:{form}}" + (f" ({ends[0]:{form}} to {ends[1]:{form}})" if ends else "")


def t_quantile(degrees: int) -> float:
    """Student's 97.5% point: from a table, and then by the Cornish-Fisher expansion."""
    if degrees in FIRST_QUANTILES:
        return FIRST_QUANTILES[degrees]
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))


def t_interval(values: Sequence[float]) -> list[float] | None:
    """Student's interval for the mean. One value has none."""
    return _t_interval(values) if len(values) > 1 else None


def paired_interval(a: Sequence[float], b: Sequence[float]) -> list[float]:
    """The interval for the mean of b - a, where each value is one task's score.

    It is Student's interval with two more tasks, one won and one lost by the largest change. For
    scores of 0 or 1 that is Bonett and Price's adjustment. Without it, the interval is far too
    narrow when few tasks change, and has no width when none does.
    """
    differences = [second - first for first, second in zip(a, b, strict=True)]
    changes = [abs(difference) for difference in differences if difference]
    spread = max(*a, *b) - min(*a, *b) or 1.0
    largest = spread if len(changes) < FEW_CHANGES else max(changes)
    low, high = _t_interval([*differences, largest, -largest])
    if {*a, *b} <= {0, 1}:
        return [max(low, -1.0), min(high, 1.0)]
    return [low, high]


def with_seeds(centre: float, ends: Sequence[float], *sides: Sequence[float]) -> list[float]:
    """Widen an interval over tasks by the luck of training. A side is its seeds' scores.

    The distances to the ends add as squares, each with Student's factor for its own count.
    """
    halves = [_t_interval(side)[1] - fmean(side) for side in sides if len(side) > 1]
    below, above = math.hypot(centre - ends[0], *halves), math.hypot(ends[1] - centre, *halves)
    return [centre - below, centre + above]


def unpaired_interval(
    a: float, a_ends: Sequence[float], b: float, b_ends: Sequence[float]
) -> list[float]:
    """The interval for b - a, from each one's own interval, by Newcombe's method."""
    below = math.hypot(b - b_ends[0], a_ends[1] - a)
    above = math.hypot(b_ends[1] - b, a - a_ends[0])
    return [b - a - below, b - a + above]


def _t_interval(values: Sequence[float]) -> list[float]:
    centre = fmean(values)
    half = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return [centre - half, centre + half]
