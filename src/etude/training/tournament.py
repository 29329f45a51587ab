"""A round robin: each pair of players meets on the evaluation tasks, from both sides."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from etude.core import code
from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.envs.workload import Workload
from etude.model.config import DEFAULT_POLICY
from etude.model.source import Source
from etude.runs.recipes import Table, validate
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.inference import run_evaluation
from etude.training.metrics import interval
from etude.training.recipe import anchored

KEPT_KEYS = {"chat_template", "chat_template_kwargs", "image_kwargs", "device", "dtype"}
"""Of [model], for a player that is named by its weights."""


def run_tournament(
    recipe: Recipe, workload: Workload, players: Sequence[str], quiet: bool = False
) -> dict[str, Any]:
    """A player is one of the recipe's policies, a model, a run or a script."""
    if len(set(players)) < max(len(players), 2):
        raise InputError("A tournament needs two or more players, each named once.")
    if any(list(part.env.cls.roles) != workload.roles[:2] for part in workload.parts) or (
        len(workload.roles) != 2
    ):
        raise InputError(
            f"A tournament needs two roles, and this environment has: {', '.join(workload.roles)}. "
            "For gomoku, set env.opponent=policy."
        )
    tables = {player: _table(recipe, player) for player in players}
    games: dict[tuple[str, str], list[int | None]] = {}
    for a, b in combinations(players, 2):
        games[a, b] = []
        for first, second, sign in ((a, b, 1), (b, a, -1)):
            Display(quiet=quiet).say(f"{first} against {second}")
            match = _match(recipe, workload.roles, tables[first], tables[second])
            played = (e for group in run_evaluation(match, workload, quiet)[1] for e in group)
            games[a, b] += [(result := outcome(e)) and sign * result for e in played]
    games |= {(b, a): [result and -result for result in own] for (a, b), own in games.items()}
    standings = [
        {"player": a} | _tally([r for b in players if b != a for r in games[a, b]]) for a in players
    ]
    return {
        "standings": sorted(standings, key=lambda row: row["losses"] - row["wins"]),
        "matches": [{"player": a, "against": b} | _tally(own) for (a, b), own in games.items()],
    }


def outcome(episode: Episode) -> int | None:
    """1 if the first role won, -1 if it lost. Without a `winner` in the last info, by reward."""
    first, second = episode.rewards.values()
    if first is None or second is None:
        return None
    if episode.turns and "winner" in (info := episode.turns[-1].info):
        return 0 if info["winner"] is None else 1 if info["winner"] == episode.role else -1
    return (first > second) - (first < second)


def _tally(results: Sequence[int | None]) -> dict[str, Any]:
    counts, won = Counter(results), [float(r == 1) for r in results if r is not None]
    return {
        "wins": counts[1],
        "draws": counts[0],
        "losses": counts[-1],
        "unscored": counts[None],
        "win_rate": sum(won) / len(won) if won else None,
        "interval": interval(won),
    }


def _table(recipe: Recipe, player: str) -> Table:
    if player in recipe.models:
        config = recipe.models[recipe.models[player].past or player]
        table = config.model_dump(exclude_defaults=True)
        if config.is_local:  # a run's name stands for other weights under another policy's
            table["name"] = Source.find(config.name, config.revision, player).name
        return table
    if code.is_code(player):
        code.find(player)
        return dict(anchored({"model": {"script": player}})["model"])
    name = Source.find(anchored({"model": {"name": player}})["model"]["name"]).name
    return recipe.model.model_dump(include=KEPT_KEYS, exclude_defaults=True) | {"name": name}


def _match(recipe: Recipe, roles: Sequence[str], first: Table, second: Table) -> Recipe:
    """Games are sampled unless the recipe says otherwise, since greedy ones repeat each other."""
    table = recipe.model_dump()
    asked = {role: name for role, name in recipe.roles.items() if role not in roles}
    table["policies"] = {f"for-{name}": _table(recipe, name) for name in asked.values()}
    table["roles"] = {role: f"for-{name}" for role, name in asked.items()}
    table["model"], table["policies"]["second"] = first, second
    table["roles"] |= {roles[0]: DEFAULT_POLICY, roles[1]: "second"}
    if recipe.eval.temperature is None:
        table["eval"]["temperature"] = recipe.rollout.temperature
    return validate(table, Recipe)
