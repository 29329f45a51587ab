"""Who won a game of two roles, and what a player's games add up to."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from etude.core.episode import Episode
from etude.core.intervals import interval

OUTCOMES = ("wins", "draws", "losses", "unfinished", "unscored")
OPPOSITE = {"wins": "losses", "losses": "wins"}
SEATS = ("first", "second")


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
    if episode.error and episode.turns and not episode.outage:  # whoever broke the game loses it
        return "losses" if episode.turns[-1].role == episode.role else "wins"
    if first is None or second is None or not episode.turns:
        return "unscored"
    last = episode.turns[-1]
    if "winner" in last.info:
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


def tally_by_seat(results: Sequence[GameResult]) -> dict[str, dict[str, Any]]:
    return {seat: tally([result for result in results if result.seat == seat]) for seat in SEATS}
