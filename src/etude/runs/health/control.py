"""The checks on a control run."""

import math
from collections.abc import Iterator

from etude.runs.health.check import HealthCheck, HealthWarning
from etude.runs.series import (
    Level,
    Trend,
)


class ControlHealth(HealthCheck):
    """The checks on a control run."""

    def warnings(self) -> list[HealthWarning]:
        return [*self._overfitting(), *self._updates()]

    def _updates(self) -> Iterator[HealthWarning]:
        metrics = self.metrics
        key = "action_std" if "action_std" in metrics else "entropy"
        first, recent = Trend.of(metrics[key], opening=1)
        steps, rewards = metrics["step"], metrics["reward"]
        then, now = Level.at(steps, rewards, 0), Level.at(steps, rewards)
        floor = max(0.05 * first, 0.01 if key == "entropy" else 0)  # it may go in one update
        if recent < floor and math.isfinite(now.mean) and not now.is_above(then):
            yield HealthWarning(
                "entropy",
                "collapsed entropy",
                "a lower optimizer.lr, or a higher algorithm.entropy_weight",
                f"The policy's {key} has collapsed from {first:.3g} to {recent:.3g}, and the "
                "reward has not risen.",
                "Lower optimizer.lr, or raise algorithm.entropy_weight.",
            )
        if (kl := Trend.of(metrics["update_kl"]).recent) > 0.25:
            yield HealthWarning(
                "kl",
                "updates that are too large",
                "a lower optimizer.lr",
                f"Each update moves the policy by a KL of {kl:.3g}; 0.01 is usual.",
                "Lower optimizer.lr or algorithm.epochs, or set optimizer.schedule = 'adaptive'.",
            )
