"""Opponents that are a policy's past selves. The run folder keeps them, under past/."""

import random
from collections.abc import Mapping, Sequence

from etude.core.seeds import derive_seed
from etude.model.config import ModelConfig
from etude.runs.folder import RunFolder
from etude.system import files
from etude.training.config import Recipe
from etude.training.loop import Callback
from etude.training.policies import LoadedPolicy


def members(config: ModelConfig, steps_made: int) -> list[int]:
    """The steps whose weights are in the pool."""
    every = config.pool_every
    return [0, *range(every, steps_made + 1, every)[-config.pool_size :]]


class OpponentPools(Callback):
    """Gives each such opponent a snapshot from its pool, at random, before every step."""

    def __init__(
        self, recipe: Recipe, policies: Mapping[str, LoadedPolicy], folder: RunFolder
    ) -> None:
        self.configs = {name: config for name, config in recipe.models.items() if config.past}
        self._seed = recipe.seed
        self._policies = policies
        self._folder = folder

    def before_step(self, step: int) -> None:
        for name, config in self.configs.items():
            rng = random.Random(derive_seed(self._seed, "pool", name, step - 1))
            self._select(name, rng.choice(members(config, step - 1)))

    def select_first(self) -> None:
        """An evaluation always meets the weights that the run began with."""
        for name in self.configs:
            self._select(name, 0)

    def add(self, step: int) -> None:
        """Save any snapshot that is due. Call it before a checkpoint, so that a resume finds it."""
        for config in self.configs.values():
            path = self._folder.past_path(step) / str(config.past)
            if step % config.pool_every == 0 and not path.exists():
                with files.atomic_write(path) as partial_path:
                    self._policies[str(config.past)].save(partial_path, weights_only=True)

    def prune(self, saved: Sequence[int]) -> None:
        """Drop those that a resume from none of the checkpoints `saved` could meet."""
        starts = [made for step in saved for made in (step - 1, step)]
        kept = {step for c in self.configs.values() for made in starts for step in members(c, made)}
        for step, path in self._folder.past().items():
            if step < max(saved, default=0) and step not in kept:
                files.remove(path)

    def _select(self, name: str, step: int) -> None:
        snapshots = self._policies[name].engines.snapshots
        assert snapshots
        snapshots.select(self._folder.past_path(step) / str(self.configs[name].past), step)
