"""Who won a game of two roles, and what a player's games add up to."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from etude.core.episode import Episode
from etude.core.intervals import interval

OUTCOMES = ("wins", "draws", "losses", "unfinished", "unscored")
OPPOSITE = {"wins": "losses", "losses": "wins"}
SEATS = ("first", "second")
NO_REPLY = "no_reply"
"""In the last turn's info: the error is of a policy that was to move, and not of that turn."""


class GameResult(NamedTuple):
    """One game, as one of its players saw it."""

    outcome: str
    seat: str
    """`first` if the player had the game's first turn."""


def result_of(episode: Episode, role: str) -> GameResult:
    began = episode.turns[0].role if episode.turns else episode.role
    result = outcome(episode)
    own = result if role == episode.role else OPPOSITE.get(result, result)
    return GameResult(own, SEATS[role != began])


def outcome(episode: Episode) -> str:
    """The first role's result: by `winner` in the last turn's info, or else by the rewards."""
    first, second = episode.rewards.values()
    if not episode.turns:
        return "unscored"
    last = episode.turns[-1]
    if episode.error and not episode.outage and NO_REPLY not in last.info:
        return "losses" if last.role == episode.role else "wins"  # whoever broke the game loses it
    if first is None or second is None:
        return "unscored"
    if last.info.get("winner", "") in (None, *episode.rewards):
        return {None: "draws", episode.role: "wins"}.get(last.info["winner"], "losses")
    if episode.truncated and last.finish != "length":
        return "unfinished"
    return "draws" if first == second else "wins" if first > second else "losses"


def tally(results: Sequence[GameResult]) -> dict[str, Any]:
    """The count of each outcome, and the share of the scored games that were won."""
    outcomes = [result.outcome for result in results]
    won = [float(each == "wins") for each in outcomes if each != "unscored"]
    counts = {each: outcomes.count(each) for each in OUTCOMES}
    return counts | {"win_rate": fmean(won) if won else None, "win_rate_interval": interval(won)}


def match_score(results: Sequence[GameResult]) -> dict[str, Any]:
    """The share of the points that the scored games gave. A game that no one won gives half."""
    scored = [result.outcome for result in results if result.outcome != "unscored"]
    points = [{"wins": 1.0, "losses": 0.0}.get(each, 0.5) for each in scored]
    ends = interval(points)
    return {
        "match_score": fmean(points) if points else None,
        "match_score_interval": ends and [max(ends[0], 0.0), min(ends[1], 1.0)],
    }


def tally_by_seat(results: Sequence[GameResult]) -> dict[str, dict[str, Any]]:
    return {seat: tally([result for result in results if result.seat == seat]) for seat in SEATS}
