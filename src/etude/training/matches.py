"""The games that an evaluation adds in a game of two roles: against earlier selves, for a rating,
and against fixed opponents."""

from dataclasses import dataclass
from typing import Any

from etude.core.outcomes import GameResult, match_score, result_of, tally, tally_by_seat
from etude.core.seeds import derive_seed
from etude.training.display import Display, ErrorLog
from etude.training.evaluation import Evaluation
from etude.training.opponents import OpponentPools


@dataclass
class Matches:
    """Each method returns what to add to the row of the evaluation at `step`."""

    evaluation: Evaluation
    display: Display

    def __post_init__(self) -> None:
        self._recipe = self.evaluation.recipe
        self._roles = list(self.evaluation.rollouts.parts[0].env.cls.roles)
        self._errors = ErrorLog()

    def against_earlier(self, pools: OpponentPools, step: int) -> dict[str, Any]:
        if not (rival := pools.rival):
            return {}
        policy, matches = str(self._recipe.models[rival].past), []
        pools.keep(policy, step)
        for earlier in pools.rivals_of(step):
            pools.select(rival, earlier)
            self.evaluation.rollouts.policies[rival].sampler.update_weights(earlier)
            counts = tally(self._games(policy, rival, step, f"step {earlier}"))
            match = {"against": earlier} | {key: counts[key] for key in ("wins", "losses")}
            matches.append(match | {"draws": counts["draws"] + counts["unfinished"]})
        return {"matches": matches}

    def against_opponents(self, step: int) -> dict[str, Any]:
        recipe, row, results = self._recipe, dict[str, Any](), list[GameResult]()
        if not recipe.eval.opponents:
            return row
        policy = recipe.policy_of((recipe.trained_roles(self._roles) or self._roles)[0])
        for name in recipe.eval.opponents:
            games = self._games(policy, name, step, name)
            results += games
            for seat, counts in tally_by_seat(games).items():
                row |= {f"against/{name}/{seat}/{key}": value for key, value in counts.items()}
        return row | match_score(results)

    def _games(self, policy: str, opponent: str, step: int, title: str) -> list[GameResult]:
        """The same tasks are played in each role, so that neither side has the better ones."""
        on_episode = self.display.phase(f"playing {title}", 2 * self.evaluation.games)
        results = []
        for own, other in (self._roles, self._roles[::-1]):
            seed = derive_seed(self._recipe.seed, "match", step, title, own)
            games = self.evaluation.match({own: policy, other: opponent}, seed, on_episode)
            self._errors.show([games])
            results += [result_of(game, own) for game in games]
        return results
