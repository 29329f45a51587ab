"""Choosing a run's best step, by its measure. Failing or missing episodes never help a step."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from etude.runs.measures import RATING, REWARD, SUCCESS, Measure, Rows, measure_of

UNSCORED_MARGIN = 0.1
RECENT_STEPS = 5
"""With no evaluations, a step is judged by the training of this many steps."""


def valid_evals(evals: Rows) -> Rows:
    """The evaluations that miss few episodes. A mean says little where many are missing."""

    def missing(row: Mapping[str, Any]) -> int:
        if "missing" in row and "loss" not in row:
            return int(row["missing"])
        return int(row.get("unscored", 0))  # a loss has no worst value to give a failed episode

    least = min(map(missing, evals), default=0)
    return [r for r in evals if missing(r) <= least + UNSCORED_MARGIN * r.get("episodes", 0)]


def between(rows: Rows, after: float, until: float = math.inf) -> Rows:
    return [row for row in rows if after < row["step"] <= until]


def bests_of(
    steps: Sequence[int], evals: Rows, metrics: Callable[[], Rows], changes: Sequence[int]
) -> list[int]:
    """The best of `steps` in each stretch that was scored by the same code."""

    def best_between(after: float, until: float) -> int | None:
        candidates = [step for step in steps if after < step <= until]
        return best_of(
            candidates, between(evals, after, until), lambda: between(metrics(), after, until)
        )

    found = (best_between(*ends) for ends in pairwise([-1, *changes, math.inf]))
    return [step for step in found if step is not None]


def best_of(steps: Sequence[int], evals: Rows, metrics: Callable[[], Rows]) -> int | None:
    """The one of `steps` with the best evaluation, or else training. A tie goes to the latest."""
    evals = valid_evals(evals)
    measure = measure_of(evals)
    scores = values_of(evals, measure)
    if not scores.keys() & steps:
        rows = metrics()
        measure = measure_of(rows)
        scores = recent_means(values_of(rows, measure), steps)
        means = [row["reward"] for row in rows if row.get("reward") is not None]
        if measure == REWARD and means and max(means) - min(means) < 1e-9:
            return max(scores, default=None)  # as ranks are, so only noise would decide
    ranked = scores.keys() & steps
    return max(ranked, key=lambda step: (measure.sign * scores[step], step), default=None)


def best_evaluation(evals: Rows, changes: Sequence[int], saved: Collection[int]) -> int | None:
    """The step of the evaluation that `RUN@best` names. `saved` are the steps with checkpoints."""
    steps = [row["step"] for row in evals]
    trained = [step for step in steps if step] or steps
    if measure_of(evals) == RATING:  # later games may have raised a step that was pruned
        trained = [step for step in trained if step in saved] or trained
    return max(bests_of(trained, evals, list, changes), default=None)


def values_of(rows: Rows, measure: Measure) -> dict[int, float]:
    """Each step's value, with its failed episodes counted."""
    if measure.key == REWARD.key:
        return rewards_with_failures(rows)
    values = {}
    for row in rows:
        if (value := row.get(measure.key)) is None:
            continue
        if measure == SUCCESS and "failed" not in row and (errors := row.get("errors")):
            value *= 1 - errors / row["episodes"]  # a training row's mean leaves them out
        values[row["step"]] = value
    return values


def recent_steps(*steps: int) -> list[int]:
    """The steps whose training decides which of these is best."""
    return sorted({step - back for step in steps for back in range(RECENT_STEPS)})


def recent_means(values: Mapping[int, float], steps: Iterable[int]) -> dict[int, float]:
    """For each of `steps`, the mean of the training values that lead up to it."""
    recent = {step: [values[s] for s in recent_steps(step) if s in values] for step in steps}
    return {step: fmean(own) for step, own in recent.items() if own}


def rewards_with_failures(rows: Rows) -> dict[int, float]:
    """Each step's reward, with every failure counted as the worst that any of the rows has seen."""
    ending = min([0.0, *(row.get("lowest_ending", 0.0) for row in rows)])
    lowest = min([ending, *(row.get("lowest", row.get("reward") or 0.0) for row in rows)])
    rewards = {}
    for row in rows:
        reward = row.get("reward")
        if "failed" in row and reward is not None:  # it counts them already, by its own worst
            more = row["failed"] * (lowest - row.get("lowest", 0.0))
            more += row.get("unjudged", 0) * (ending - row.get("lowest_ending", 0.0))
            if more:
                reward += more / (row["episodes"] - row["missing"])
        elif errors := row.get("errors"):
            scored = row["episodes"] - row["unscored"]
            reward = ((reward or 0.0) * scored + lowest * errors) / (scored + errors)
        if reward is not None:
            rewards[row["step"]] = reward
    return rewards
