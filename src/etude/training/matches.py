"""The games that an evaluation adds in a game of two roles: against earlier selves, for a rating,
and against fixed opponents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from etude.core.outcomes import GameResult, result_of, tally, tally_by_seat
from etude.core.seeds import derive_seed
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.evaluation import Evaluation
from etude.training.opponents import OpponentPools


@dataclass
class Matches:
    recipe: Recipe
    evaluation: Evaluation
    pools: OpponentPools
    roles: Sequence[str]
    display: Display

    def play(self, step: int) -> dict[str, Any]:
        """What to add to the row of the evaluation at `step`."""
        recipe, row = self.recipe, dict[str, Any]()
        if rival := self.pools.rival:
            policy = str(recipe.models[rival].past)
            self.pools.keep(policy, step)
            row["matches"] = []
            for earlier in self.pools.rivals_of(step):
                self.pools.select(rival, earlier)
                self.evaluation.rollouts.policies[rival].sampler.update_weights(earlier)
                counts = tally(self._games(policy, rival, step, f"step {earlier}"))
                match = {"against": earlier} | {key: counts[key] for key in ("wins", "losses")}
                row["matches"].append(match | {"draws": counts["draws"] + counts["unfinished"]})
        for name in recipe.eval.opponents:
            policy = recipe.policy_of(recipe.trained_roles(list(self.roles))[0])
            for seat, counts in tally_by_seat(self._games(policy, name, step, name)).items():
                row |= {f"against/{name}/{seat}/{key}": value for key, value in counts.items()}
        return row

    def _games(self, policy: str, opponent: str, step: int, title: str) -> list[GameResult]:
        """The same tasks are played in each role, so that neither side has the better ones."""
        on_episode = self.display.phase(f"playing {title}", 2 * self.evaluation.games)
        results = []
        for own, other in (self.roles, self.roles[::-1]):
            seed = derive_seed(self.recipe.seed, "match", step, title, own)
            games = self.evaluation.match({own: policy, other: opponent}, seed, on_episode)
            results += [result_of(game, own) for game in games]
        return results
