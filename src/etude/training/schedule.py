"""Which tasks a step gets. Only the seed and the step decide, so a resume needs no state."""

import random
from collections.abc import Sequence
from functools import lru_cache

from etude.core.seeds import derive_seed
from etude.core.task import Task


def tasks_for_step(tasks: Sequence[Task], step: int, count: int, seed: int) -> list[Task]:
    """Every task comes once in each pass over the data, in a new order each time."""
    places = (divmod(i, len(tasks)) for i in range((step - 1) * count, step * count))
    return [tasks[_order(len(tasks), seed, epoch)[place]] for epoch, place in places]


def evaluation_sample(tasks: Sequence[Task], count: int | None) -> list[Task]:
    """The same tasks for every seed, so that runs can be compared."""
    if count is None or count >= len(tasks):
        return list(tasks)
    return [tasks[i] for i in sorted(random.Random(0).sample(range(len(tasks)), count))]


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(range(size), size)
