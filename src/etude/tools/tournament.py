"""A round robin: each pair of players meets on the evaluation tasks, from both sides."""

from collections.abc import Sequence
from itertools import permutations
from typing import Any

from etude.core.errors import InputError
from etude.core.outcomes import GameResult, result_of, tally, tally_by_seat
from etude.envs.workload import Workload
from etude.model.config import DEFAULT_POLICY
from etude.model.source import Source
from etude.runs.recipes import Table, validate
from etude.system import user_code
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.offline import run_evaluation
from etude.training.recipe import anchored
from etude.training.replay import with_turns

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
    if not workload.is_duel:
        raise InputError(
            f"A tournament needs two roles, and this environment has: {', '.join(workload.roles)}. "
            "For gomoku, set env.opponent=policy."
        )
    tables = {player: _table(recipe, player) for player in players}
    recipe = with_turns(recipe, MAX_TURNS)
    games: dict[tuple[str, str], list[GameResult]] = {pair: [] for pair in permutations(players, 2)}
    for first, second in games:
        Display(quiet=quiet).say(f"{first} against {second}")
        match = _match(recipe, workload.roles, tables[first], tables[second])
        episodes = [e for group in run_evaluation(match, workload, quiet)[1] for e in group]
        games[first, second] += [result_of(episode, roles[0]) for episode in episodes]
        games[second, first] += [result_of(episode, roles[1]) for episode in episodes]
    standings = [
        {"player": a} | tally([r for b in players if b != a for r in games[a, b]]) for a in players
    ]
    return {
        "standings": sorted(standings, key=lambda row: row["losses"] - row["wins"]),
        "matches": [
            {"player": a, "against": b} | tally(results) | tally_by_seat(results)
            for (a, b), results in games.items()
        ],
    }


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
    table["eval"] |= {"rating": False, "opponents": []}
    if recipe.eval.temperature is None:
        table["eval"]["temperature"] = recipe.rollout.temperature
    return validate(table, Recipe)
