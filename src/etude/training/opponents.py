"""Opponents that are a policy's past selves. The run folder keeps them, under past/."""

import random
from collections.abc import Mapping, Sequence

from etude.core.seeds import derive_seed
from etude.model.config import ModelConfig
from etude.runs.folder import RunFolder
from etude.system import files
from etude.training.config import Recipe
from etude.training.policies import LoadedPolicy


def members(config: ModelConfig, steps_made: int) -> list[int]:
    """The steps whose weights are in the pool."""
    every = config.pool_every
    return [0, *range(every, steps_made + 1, every)[-config.pool_size :]]


class OpponentPools:
    def __init__(
        self, recipe: Recipe, policies: Mapping[str, LoadedPolicy], folder: RunFolder
    ) -> None:
        self._seed, self._policies, self._folder = recipe.seed, policies, folder
        self._configs = {name: config for name, config in recipe.models.items() if config.past}

    def add(self, step: int) -> None:
        """Before that step's checkpoint, so that a resume finds every member."""
        for config in self._configs.values():
            path = self._folder.past_path(step) / str(config.past)
            if step % config.pool_every == 0 and not path.exists():
                with files.atomic_write(path) as partial_path:
                    self._policies[str(config.past)].save(partial_path, weights_only=True)

    def choose(self, name: str, step: int, evaluating: bool) -> int:
        """Returns the step of the chosen weights. An evaluation always meets the starting ones."""
        config = self._configs[name]
        rng = random.Random(derive_seed(self._seed, "pool", name, step))
        chosen = 0 if evaluating else rng.choice(members(config, step))
        self._policies[name].learner.load(self._folder.past_path(chosen) / str(config.past))
        return chosen

    def prune(self, saved: Sequence[int]) -> None:
        """Drop those that a resume from none of the checkpoints `saved` could meet."""
        starts = [made for step in saved for made in (step - 1, step)]
        kept = {
            step for c in self._configs.values() for made in starts for step in members(c, made)
        }
        for step, path in self._folder.past().items():
            if step < max(saved, default=0) and step not in kept:
                files.remove(path)
