"""Learning gomoku, on games that were not trained on. Moves are sampled at temperature 1.

python benchmarks/games.py random --out DIR   # one agent against a random opponent
python benchmarks/games.py duel --out DIR     # two agents, then a tournament with their start
"""

import argparse
from pathlib import Path

from common import MODEL, print_row

import etude
from etude.core.intervals import interval
from etude.tools.tournament import run_tournament
from etude.training.display import show_tournament
from etude.training.launch import workload_of
from etude.training.recipe import load_recipe

RANDOM = "etude.envs.gomoku:random_player"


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


def random(out):
    run = etude.train("gomoku", out=out)
    for i, own in enumerate(run.evals):
        games = [episode["metrics"] for episode in run.episodes(own["step"], evaluation=True)]
        print_row(row(f"step {own['step']}", games), not i)
    plain = etude.evaluate("gomoku", model={"script": RANDOM}, quiet=True)
    print(f"A random legal player wins {plain['env/win']:.3f}, and loses {plain['env/loss']:.3f}.")


def duel(out):
    settings = {"env": {"opponent": "policy", "eval_tasks": 100}}
    rival = {"policies": {"rival": {"name": MODEL}}, "roles": {"opponent": "rival"}}
    etude.train("gomoku", out=out, steps=12, eval={"every": 0}, **settings | rival)
    recipe = load_recipe("gomoku", settings)
    for policy in ("default", "rival"):
        players = [f"{out}@last:{policy}", MODEL]
        print(show_tournament(run_tournament(recipe, workload_of(recipe), players)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["random", "duel"])
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    globals()[args.what](args.out)
