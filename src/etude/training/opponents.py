"""Opponents that are a policy's past selves. The run folder keeps them, under past/."""

import random
from collections.abc import Mapping, Sequence

from etude.core.seeds import derive_seed
from etude.model.config import ModelConfig
from etude.runs.folder import RunFolder
from etude.system import files
from etude.training.config import EARLIER, Recipe
from etude.training.loop import Callback
from etude.training.policies import LoadedPolicy

RIVALS = 3
"""An evaluation is rated against the starting weights, and this many of the latest rated ones."""


def members(config: ModelConfig, steps_made: int) -> list[int]:
    """The steps whose weights are in the pool."""
    every = config.pool_every
    return [0, *range(every, steps_made + 1, every)[-config.pool_size :]]


class OpponentPools(Callback):
    """Gives each such opponent a snapshot from its pool, at random, before every step."""

    def __init__(
        self, recipe: Recipe, policies: Mapping[str, LoadedPolicy], folder: RunFolder, rates: bool
    ) -> None:
        self._past = {name: config for name, config in recipe.models.items() if config.past}
        self.configs = {name: config for name, config in self._past.items() if name != EARLIER}
        self.rival = next(iter(self._past), None) if rates else None
        """The policy that plays the earlier selves for a rating."""
        self._seed = recipe.seed
        self._policies = policies
        self._folder = folder

    def before_step(self, step: int) -> None:
        for name, config in self.configs.items():
            rng = random.Random(derive_seed(self._seed, "pool", name, step - 1))
            self.select(name, rng.choice(members(config, step - 1)))

    def select_first(self) -> None:
        """An evaluation always meets the weights that the run began with."""
        for name in self.configs:
            self.select(name, 0)

    def add(self, step: int) -> None:
        """Save any snapshot that is due. Call it before a checkpoint, so that a resume finds it."""
        for config in (self.configs if step else self._past).values():
            if step % config.pool_every == 0:
                self.keep(str(config.past), step)

    def keep(self, policy: str, step: int) -> None:
        """Save a trained policy's present weights as those of `step`."""
        path = self._folder.past_path(step) / policy
        if not path.exists():
            with files.atomic_write(path) as partial_path:
                self._policies[policy].save(partial_path, weights_only=True)

    def rivals_of(self, step: int) -> list[int]:
        """The steps whose weights the evaluation at `step` is rated against."""
        kept = self._folder.past()
        rated = [row["step"] for row in self._folder.evals() if "matches" in row]
        return [0, *[s for s in rated if 0 < s < step and s in kept][-RIVALS:]] if step else []

    def prune(self, saved: Sequence[int]) -> None:
        """Drop those that a resume from none of the checkpoints `saved` could meet."""
        starts = [made for step in saved for made in (step - 1, step)]
        kept = {step for c in self.configs.values() for made in starts for step in members(c, made)}
        if self.rival:
            kept |= {step for made in starts for step in self.rivals_of(made + 1)}
        for step, path in self._folder.past().items():
            if step < max(saved, default=0) and step not in kept:
                files.remove(path)

    def select(self, name: str, step: int) -> None:
        snapshots = self._policies[name].engines.snapshots
        assert snapshots
        snapshots.select(self._folder.past_path(step) / str(self._past[name].past), step)
