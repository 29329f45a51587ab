"""Bradley-Terry ratings of a run's weights, on the Elo scale, from the games between them.

An evaluation's row has `matches`: for each earlier step that it played, its wins, draws and losses.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etude.core.intervals import Z

ELO = 400 / math.log(10)
"""Points for each unit of log-odds."""
MAX_ITERATIONS = 200


def with_ratings(evals: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The rows, with `rating` and `rating_interval` fitted to all their matches. Step 0 has 0.

    A draw is half a win. Each pair that met is given one more draw, so that a rating is finite even
    if one side won every game.
    """
    matches = [(row["step"], match) for row in evals for match in row.get("matches", ())]
    steps = sorted({0, *(s for step, match in matches for s in (step, match["against"]))})
    place = {step: i for i, step in enumerate(steps)}
    points = np.zeros((len(steps), len(steps)))  # that each row took from each column
    for step, match in matches:
        shared = (match["draws"] + 1) / 2
        points[place[step], place[match["against"]]] += match["wins"] + shared
        points[place[match["against"]], place[step]] += match["losses"] + shared

    games, strength = points + points.T, np.zeros(len(steps))
    for _ in range(MAX_ITERATIONS):  # Newton's method, in steps short enough not to overshoot
        expected = 1 / (1 + np.exp(strength[None] - strength[:, None]))
        weights = games * expected * (1 - expected)
        covariance = np.linalg.inv((np.diag(weights.sum(1)) - weights)[1:, 1:])
        change = covariance @ (points - games * expected).sum(1)[1:]
        largest = np.abs(change).max(initial=0)
        strength[1:] += change / max(largest, 1)
        if largest < 1e-8:
            break

    def rating(step: int) -> dict[str, Any]:
        i = place[step]
        value = float(ELO * strength[i])
        half = Z * ELO * math.sqrt(covariance[i - 1, i - 1]) if i else 0.0
        return {"rating": value, "rating_interval": [value - half, value + half]}

    return [{**row, **(rating(row["step"]) if "matches" in row else {})} for row in evals]
