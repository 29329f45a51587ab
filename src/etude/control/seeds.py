"""Seeding the global generators, which many environments draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from etude.control.config import ControlRecipe
from etude.core.seeds import derive_seed


def seed_all(recipe: ControlRecipe, *parts: int | str) -> int:
    """Returns the seed, which is small enough for any library."""
    seed = derive_seed(recipe.seed, *parts) % (1 << 31)
    for own in (random.seed, np.random.seed, torch.manual_seed):
        own(seed)
    return seed


@contextmanager
def seeded(recipe: ControlRecipe, *parts: int | str) -> Iterator[int]:
    """Afterwards, all goes on as if nothing had been drawn."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield seed_all(recipe, *parts)
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
