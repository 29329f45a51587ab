"""What an evaluation counts for each episode, so that failing or stalling never raises a score."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etude.core.episode import Episode


class Outcome(NamedTuple):
    """All that an episode's score depends on."""

    part: str | None
    reward: float | None
    failed: bool
    """Whether the environment raised or timed out, or the prompt was too long."""
    unjudged: bool
    ending: float
    """What the last turn earned."""

    @classmethod
    def of(cls, episode: Episode, role: str | None = None) -> "Outcome":
        role = role or episode.role
        ending = next((turn.reward for turn in reversed(episode.turns) if turn.role == role), 0.0)
        failed = episode.error is not None and not episode.outage
        return cls(episode.part, episode.rewards[role], failed, episode.unjudged, ending)

    @classmethod
    def of_record(cls, record: Mapping[str, Any]) -> "Outcome":
        """From a line of a run folder."""
        role = next(iter(record.get("rewards") or ()), None)
        turns = [turn for turn in record.get("turns") or () if role in (None, turn["role"])]
        failed = record.get("error") is not None and not record.get("outage")
        ending = turns[-1]["reward"] if turns else 0.0
        return cls(
            record.get("part"), record["reward"], failed, bool(record.get("unjudged")), ending
        )


def accuracy(rewards: Mapping[bool, float]) -> float:
    """Whether a preference is met, from its replies' rewards by whether each is the chosen one.

    A lone reply is measured against 0, and a tie counts as half.
    """
    margin = rewards.get(True, 0.0) - rewards.get(False, 0.0)
    return 0.5 if margin == 0 else float(margin > 0)


def worst_ending(outcomes: Iterable[Outcome]) -> float:
    """The lowest reward with which an episode came to its end, or 0 if none is below that."""
    return min([0.0, *(o.ending for o in outcomes if o.reward is not None and not o.unjudged)])


def scores_of(outcomes: Sequence[Outcome], beside: Sequence[Outcome] = ()) -> list[float | None]:
    """Each episode's score in an evaluation of them all. None is missing, and is left out.

    An episode that a limit cut before its environment judged it gets the worst ending of any. One
    that failed gets the lowest score of any, and at most 0. The parts of a mix are kept apart.
    Those `beside` them, from an evaluation that they are compared with, also show how low that is.
    """
    everything = [*outcomes, *beside]
    scores: list[float | None] = [None] * len(everything)
    for part in {outcome.part for outcome in outcomes}:
        of_part = {i: outcome for i, outcome in enumerate(everything) if outcome.part == part}
        ending, lowest = worst_ending(of_part.values()), 0.0
        for i, outcome in of_part.items():
            if outcome.reward is not None:
                scores[i] = score = outcome.reward + (ending if outcome.unjudged else 0.0)
                lowest = min(lowest, score)
        for i, outcome in of_part.items():
            if outcome.reward is None and outcome.failed:
                scores[i] = lowest
    return scores[: len(outcomes)]
