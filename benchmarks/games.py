"""Learning games. Every reply is sampled at temperature 1.

python benchmarks/games.py tictactoe --out DIR --seeds 1 2 3   # self-play, from random weights
python benchmarks/games.py auction --out DIR --seeds 2 3 4     # three bidders, likewise
python benchmarks/games.py reach               # what random, perfect and best play win, exactly
python benchmarks/games.py random --out DIR --seeds 0 1 2 3    # SmolLM2 against random play
python benchmarks/games.py duel --out DIR      # two of it, then a tournament with their start

`--set KEY=VALUE ...` changes the recipe of `tictactoe`, `auction` and `random`.
"""

import argparse
import runpy
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
from common import HERE, MODEL, print_row

import etude
from etude.core.intervals import interval, with_interval
from etude.core.outcomes import SEATS
from etude.envs.gomoku import Board
from etude.runs.recipes import parse_overrides
from etude.tools.tournament import run_tournament
from etude.training.config import Recipe
from etude.training.display import show_tournament
from etude.training.launch import workload_of
from etude.training.recipe import load_recipe

RANDOM = "etude.envs.gomoku:random_player"
EXAMPLES = HERE.parent / "examples"
GAMES = 1000
"""From each seat."""


def row(name, games):
    won = [game["win"] for game in games]
    return {
        "player": name,
        "games": len(games),
        "won": "{:.3f} ({:.3f} to {:.3f})".format(sum(won) / len(won), *interval(won)),
        **{
            key: f"{sum(game[key] for game in games) / len(games):.3f}"
            for key in ("loss", "valid_actions")
        },
    }


def random(args):
    for seed in args.seeds:
        settings = parse_overrides([*args.set, f"seed={seed}"], Recipe)
        run = etude.train("gomoku", out=args.out / f"random-{seed}", **settings)
        for i, own in enumerate(run.evals):
            games = [episode["metrics"] for episode in run.episodes(own["step"], evaluation=True)]
            print_row(
                row(f"seed {seed}, step {own['step']}", games), seed == args.seeds[0] and not i
            )
    plain = etude.evaluate("gomoku", model={"script": RANDOM}, quiet=True)
    print(f"A random legal player wins {plain['env/win']:.3f}, and loses {plain['env/loss']:.3f}.")


def duel(args):
    out = args.out
    settings = {"env": {"opponent": "policy", "eval_tasks": 100}}
    rival = {"policies": {"rival": {"name": MODEL}}, "roles": {"opponent": "rival"}}
    etude.train("gomoku", out=out, steps=12, eval={"every": 0}, **settings | rival)
    recipe = load_recipe("gomoku", settings)
    for policy in ("default", "rival"):
        players = [f"{out}@last:{policy}", MODEL]
        print(show_tournament(run_tournament(recipe, workload_of(recipe), players)), flush=True)


def from_blank(name, seed, args):
    """Train an example's recipe. The seed also draws the model's first weights."""
    blank = args.out / f"blank-{seed}"
    runpy.run_path(str(EXAMPLES / "blank_model.py"))["save"](blank, seed)
    settings = parse_overrides([*args.set, f"seed={seed}", f"model.name={blank}"], Recipe)
    return etude.train(EXAMPLES / f"{name}.toml", out=args.out / f"{name}-{seed}", **settings)


def tictactoe(args):
    for seed in args.seeds:
        run = from_blank("tictactoe", seed, args)
        last = run.evals[-1]
        # Another seed than the run's, so that these are not the games of its own evaluations.
        own = {"seed": 1000 + seed, "env": {"eval_tasks": GAMES}}
        recipe = load_recipe(EXAMPLES / "tictactoe.toml", own)
        result = run_tournament(recipe, workload_of(recipe), [str(run.path), RANDOM], quiet=True)
        line = {"seed": seed}
        for seat in SEATS:
            games = result["matches"][0][seat]
            line[f"{seat}: won"] = with_interval(games["win_rate"], games["win_rate_interval"])
            line[f"{seat}: drawn, lost"] = f"{games['draws']}, {games['losses']}"
        line["rating"] = with_interval(last["rating"], last["rating_interval"], ".0f")
        for match in last["matches"]:
            line[f"step {match['against']}"] = "{wins}-{draws}-{losses}".format(**match)
        print_row(line, seed == args.seeds[0])


def reach(args):
    """Each player's chance to win, draw and lose against random legal play, over the whole tree."""
    rows = {frozenset(line) for cell in range(9) for line in Board(3, 3).lines(cell)}

    def moves(mover, waiter):
        is_over = any(line <= waiter for line in rows)
        return [] if is_over else [mover | {c} for c in range(9) if c not in mover | waiter]

    @cache
    def minimax(mover, waiter):
        ending = -any(line <= waiter for line in rows)
        return max((-minimax(waiter, after) for after in moves(mover, waiter)), default=ending)

    @cache
    def chances(player, mover, waiter, is_own_turn):
        """Of a win, a draw and a loss, for the player."""
        options, value = moves(mover, waiter), minimax(mover, waiter)
        if not options:
            return np.eye(3)[1 - value if is_own_turn else 1 + value]
        if is_own_turn and player.startswith("perfect"):
            options = [after for after in options if -minimax(waiter, after) == value]
        found = [chances(player, waiter, after, not is_own_turn) for after in options]
        return max(found, key=tuple) if is_own_turn and "best" in player else np.mean(found, 0)

    for player in ("random", "perfect, random ties", "perfect, best ties", "best reply"):
        by_seat = {s: chances(player, frozenset(), frozenset(), s == "first") for s in SEATS}
        line = {seat: ", ".join(f"{p:.3f}" for p in own) for seat, own in by_seat.items()}
        print_row({"won, drawn, lost": player} | line, player == "random")


def bidding(episodes):
    """What one bidder would gain by its best reply to two others who bid as these episodes do."""
    counts = np.zeros((6, 16))  # by value and bid
    for episode in episodes:
        for shown, bid in episode["conversations"].values():
            counts[int(shown["content"]) // 3, int(bid["content"])] += 1
    policy = counts / counts.sum(1, keepdims=True)
    equal = policy.mean(0)
    below = np.cumsum(equal) - equal
    share = below**2 + below * equal + equal**2 / 3  # of the lot, with ties
    values, bids = np.arange(0, 16, 3)[:, None], np.arange(16)
    profits = (values - bids) * share
    return {
        "mean bid by value": " ".join(f"{bid:.1f}" for bid in policy @ bids),
        "distance": f"{fmean((policy * abs(bids - 2 * values / 3)).sum(1)):.2f}",
        "regret": f"{fmean(profits.max(1) - (policy * profits).sum(1)):.3f}",
    }


def auction(args):
    for seed in args.seeds:
        run = from_blank("auction", seed, args)
        for step in (0, run.evals[-1]["step"]):
            line = {"seed": seed, "step": step} | bidding(run.episodes(step, evaluation=True))
            print_row(line, seed == args.seeds[0] and not step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["tictactoe", "auction", "reach", "random", "duel"])
    parser.add_argument("--out", type=Path, default=Path("runs/games"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--set", nargs="+", default=[])
    args = parser.parse_args()
    globals()[args.what](args)
