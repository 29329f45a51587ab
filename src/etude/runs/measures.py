"""What a run is judged by, and whether more of it is better.

The best checkpoint, the health checks, curve.png and the dashboard ask `measure_of`. A sweep and
`etude compare` ask `measure_between`. docs/runs.md has both orders as a table.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

Row = Mapping[str, Any]
Rows = Sequence[Row]


@dataclass(frozen=True)
class Measure:
    key: str
    """Its key in metrics.jsonl and evals.jsonl."""
    sign: int
    """1 if higher is better, -1 if lower is, and 0 if neither is."""
    title: str
    caution: str | None = None
    """What to know when two runs are compared by it."""
    beside: str | None = None
    """A key that a row must also have, to be judged by this."""

    @property
    def interval_key(self) -> str:
        return "success_interval" if self == SUCCESS else f"{self.key}_interval"


METRIC, ROLE_REWARD = "env/", "reward/"
EXECUTOR_STEPS = "env/executor_steps"
"""Only a curator's rows have this."""

REWARD = Measure("reward", 1, "Reward")
TEACHER_KL = Measure("teacher_kl", -1, "KL from the teacher")
LOSS = Measure("loss", -1, "Loss")
ACCURACY = Measure("accuracy", 1, "Accuracy")
SUCCESS = Measure("env/success", 1, "Success", beside=EXECUTOR_STEPS)
MATCH_SCORE = Measure("match_score", 1, "Score against the fixed opponents")
RATING = Measure(
    "rating",
    1,
    "Rating",
    "A rating is from games against the run's own earlier weights, so between runs it is only a "
    "guide. `etude tournament` plays them against each other.",
)
SELF_PLAY_REWARD = replace(
    REWARD,
    sign=0,
    caution="In self-play the reward does not say which run is stronger. Score each against the "
    "same eval.opponents with `etude eval`, or play them against each other with `etude "
    "tournament`.",
)

WITHIN_A_RUN = (RATING, MATCH_SCORE, SELF_PLAY_REWARD, SUCCESS, REWARD, TEACHER_KL, LOSS)
"""A curator goes by success, since its reward also holds the costs of its calls."""
BETWEEN_RUNS = (MATCH_SCORE, RATING, SELF_PLAY_REWARD, SUCCESS, ACCURACY, REWARD, TEACHER_KL, LOSS)
"""Fixed opponents are the same for both runs. A loss on preferences has the scale of its `beta`."""


def measure_of(rows: Rows) -> Measure:
    """The measure by which the rows of one log are ranked."""
    return next((measure for measure in WITHIN_A_RUN if _has(rows, measure)), REWARD)


def training_measure(rows: Rows) -> Measure:
    """`measure_of`, among those that training steps log too."""
    measure = measure_of(rows)
    return SELF_PLAY_REWARD if measure in (RATING, MATCH_SCORE) else measure


def comparable_by(rows: Rows, about: Row, recipe: Row) -> dict[Measure, list[Any]]:
    """The measures of a run's log, each with the opponents that it is taken against, if any."""
    policies = recipe.get("policies", {})

    def identity(policy: str) -> Any:
        """Its starting weights. A script or an endpoint is known by its name."""
        facts = about.get("policies", {}).get(policy, {})
        config = policies.get(policy) or recipe.get("model", {})
        weights = facts.get("digest") or facts.get("revision")
        return weights or config.get("script") or config.get("name")

    rated = next((config["past"] for config in policies.values() if "past" in config), "default")
    opponents = {MATCH_SCORE: sorted(recipe.get("eval", {}).get("opponents", ())), RATING: [rated]}
    return {m: [*map(identity, opponents.get(m, ()))] for m in BETWEEN_RUNS if _has(rows, m)}


def measure_between(runs: Sequence[Mapping[Measure, list[Any]]]) -> Measure | None:
    """The first measure that means the same in each run's `comparable_by`.

    None if they are runs of different kinds.
    """
    for measure in BETWEEN_RUNS:
        having = [run[measure] for run in runs if measure in run]
        if not having:
            continue
        if len(having) == len(runs) and all(own == having[0] for own in having):
            return measure
        if measure == SELF_PLAY_REWARD and all(REWARD in run for run in runs):
            return measure  # in the others, every game may have been drawn
        if measure not in (MATCH_SCORE, RATING):
            return None
    return REWARD


def measures_in(rows: Rows) -> dict[str, Measure]:
    """Each measure that a user may choose for these rows, by its key."""
    keys = (key for row in rows for key in row if key.startswith((METRIC, ROLE_REWARD)))
    found = {key: Measure(key, 0, key) for key in keys if not key.endswith("_interval")}
    if SUCCESS.key in found:
        found[SUCCESS.key] = SUCCESS
    return found | {m.key: m for m in reversed(BETWEEN_RUNS) if _has(rows, m)}


def _has(rows: Rows, measure: Measure) -> bool:
    if measure == SELF_PLAY_REWARD:
        return any("rating" in row or row.get("rivalry") for row in rows)
    rows = [row for row in rows if measure.beside in row] if measure.beside else rows
    return any(row.get(measure.key) is not None for row in rows)
