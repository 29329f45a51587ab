"""A round robin: each pair of players meets on the evaluation tasks, from both sides."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.intervals import interval
from etude.envs.workload import Workload
from etude.model.config import DEFAULT_POLICY
from etude.model.source import Source
from etude.runs.recipes import Table, validate
from etude.system import user_code
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.metrics import mean
from etude.training.offline import run_evaluation
from etude.training.recipe import anchored
from etude.training.replay import with_turns

OUTCOMES = ("wins", "draws", "losses", "unfinished", "unscored")
OPPOSITE = {"wins": "losses", "losses": "wins"}
MAX_TURNS = 1000
INHERITED_KEYS = {"chat_template", "chat_template_kwargs", "image_kwargs", "device", "dtype"}
"""The keys of [model] that a player inherits if it is named by its weights."""


def run_tournament(
    recipe: Recipe, workload: Workload, players: Sequence[str], quiet: bool = False
) -> dict[str, Any]:
    """Play a round robin. A player is one of the recipe's policies, a model, a run or a script."""
    if len(set(players)) < max(len(players), 2):
        raise InputError("A tournament needs two or more players, each named once.")
    roles = workload.roles
    if len(roles) != 2 or any(list(part.env.cls.roles) != roles for part in workload.parts):
        raise InputError(
            f"A tournament needs two roles, and this environment has: {', '.join(workload.roles)}. "
            "For gomoku, set env.opponent=policy."
        )
    tables = {player: _table(recipe, player) for player in players}
    recipe = with_turns(recipe, MAX_TURNS)
    games: dict[tuple[str, str], list[str]] = {pair: [] for pair in permutations(players, 2)}
    for first, second in games:
        Display(quiet=quiet).say(f"{first} against {second}")
        match = _match(recipe, workload.roles, tables[first], tables[second])
        results = [outcome(e) for group in run_evaluation(match, workload, quiet)[1] for e in group]
        games[first, second] += results
        games[second, first] += [OPPOSITE.get(result, result) for result in results]
    standings = [
        {"player": a} | _tally([r for b in players if b != a for r in games[a, b]]) for a in players
    ]
    return {
        "standings": sorted(standings, key=lambda row: row["losses"] - row["wins"]),
        "matches": [
            {"player": a, "against": b} | _tally(results) for (a, b), results in games.items()
        ],
    }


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


def _tally(results: Sequence[str]) -> dict[str, Any]:
    won = [float(result == "wins") for result in results if result != "unscored"]
    counts = {outcome: results.count(outcome) for outcome in OUTCOMES}
    return counts | {"win_rate": mean(won), "win_rate_interval": interval(won)}


def _table(recipe: Recipe, player: str) -> Table:
    """A player's model settings."""
    if player in recipe.models:
        config = recipe.models[recipe.models[player].past or player]
        table = config.model_dump(exclude_defaults=True)
        if config.is_local:  # a run's name stands for other weights under another policy's
            table["name"] = Source.find(config.name, config.revision, player).name
        return table
    if user_code.is_code(player):
        user_code.find(player)
        return dict(anchored({"model": {"script": player}})["model"])
    name = Source.find(anchored({"model": {"name": player}})["model"]["name"]).name
    return recipe.model.model_dump(include=INHERITED_KEYS, exclude_defaults=True) | {"name": name}


def _match(recipe: Recipe, roles: Sequence[str], first: Table, second: Table) -> Recipe:
    """The recipe of one match. Games are sampled by default, since greedy ones repeat."""
    table = recipe.model_dump()
    asked = {role: name for role, name in recipe.roles.items() if role not in roles}
    table["policies"] = {f"for-{name}": _table(recipe, name) for name in asked.values()}
    table["roles"] = {role: f"for-{name}" for role, name in asked.items()}
    table["model"], table["policies"]["second"] = first, second
    table["roles"] |= {roles[0]: DEFAULT_POLICY, roles[1]: "second"}
    if recipe.eval.temperature is None:
        table["eval"]["temperature"] = recipe.rollout.temperature
    return validate(table, Recipe)
