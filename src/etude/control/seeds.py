"""Seeding the global generators, which many environments draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from etude.control.config import ControlRecipe
from etude.core.seeds import derive_seed


def seed_all(recipe: ControlRecipe, *parts: int | str) -> int:
    """Seed Python, numpy and torch. Returns the seed, which is small enough for any library."""
    seed = derive_seed(recipe.seed, *parts) % (1 << 31)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


@contextmanager
def seeded(recipe: ControlRecipe, *parts: int | str) -> Iterator[int]:
    """Seed the global generators for a block, and then restore their states."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(gpus):
            yield seed_all(recipe, *parts)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
