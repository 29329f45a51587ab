"""The arithmetic of advantages, on plain numbers."""

import math
import statistics
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike, NDArray

Doubles = NDArray[np.float64]

LEAST_DEVIATION = 1e-4
"""A batch's advantages that differ by less are rounding in log-probs and values."""


def differ(rewards: Sequence[float]) -> bool:
    """Rewards that differ only by rounding must not be blown up into a signal."""
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), abs_tol=1e-12)


def deviation(rewards: Sequence[float]) -> float:
    """What to divide by: the population's, or 1 if there is none."""
    return statistics.pstdev(rewards) if differ(rewards) else 1.0


def centred(rewards: Sequence[float]) -> list[float]:
    """Each reward less the group's mean."""
    if not differ(rewards):
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def leave_one_out(rewards: Sequence[float]) -> list[float]:
    """Each reward less the mean of the others."""
    return [value * len(rewards) / max(len(rewards) - 1, 1) for value in centred(rewards)]


def returns(rewards: ArrayLike, gamma: float) -> Doubles:
    """Each reward plus the discounted ones after it."""
    totals = np.array(rewards, dtype=np.float64).tolist()
    for i in range(len(totals) - 2, -1, -1):
        totals[i] += gamma * totals[i + 1]
    return np.array(totals)


def by_turn(rewards: Sequence[ArrayLike], gamma: float) -> list[tuple[float, ...]]:
    """For each turn, every episode's return from there on: 0 for one that has ended."""
    return list(zip_longest(*(returns(turns, gamma).tolist() for turns in rewards), fillvalue=0.0))


def gae(rewards: ArrayLike, values: ArrayLike, gamma: float, lam: float) -> Doubles:
    """Generalised advantage estimates. Nothing is earned after the last token."""
    before = np.asarray(values, dtype=np.float64)
    after = np.append(before, 0.0)[1:]
    return returns(np.asarray(rewards) + gamma * after - before, gamma * lam)


def whitened(arrays: Sequence[Doubles], divide: bool) -> list[Doubles]:
    """Centred over all their entries together, and perhaps scaled."""
    joined = np.concatenate([np.empty(0), *arrays])
    if not len(joined) or (spread := joined.std()) < LEAST_DEVIATION:
        return [np.zeros_like(array) for array in arrays]
    mean = joined.mean()
    return [(array - mean) / (spread if divide else 1.0) for array in arrays]
