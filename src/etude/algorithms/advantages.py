"""From a group's rewards to its episodes' advantages."""

import math
import statistics
from collections.abc import Sequence


def group_relative(rewards: Sequence[float | None], divide_by_std: bool) -> list[float]:
    """GRPO: each reward less the mean of the scored ones. An unscored episode gets 0."""
    scored = [reward for reward in rewards if reward is not None]
    # Rewards that differ only by rounding must not be blown up into a signal.
    if not scored or math.isclose(min(scored), max(scored), rel_tol=1e-9, abs_tol=1e-12):
        return [0.0] * len(rewards)
    mean = statistics.mean(scored)
    scale = statistics.pstdev(scored) if divide_by_std else 1.0
    return [0.0 if reward is None else (reward - mean) / scale for reward in rewards]
