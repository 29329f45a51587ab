"""A base for games, where a task is only a seed."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from etude.core.env import Env
from etude.core.task import Task
from etude.data.cells import find

Count = Annotated[int, Field(ge=0, le=500_000)]
FIRST_SEED = {"train": 0, "eval": 1 << 30}
"""Far apart, since some generators give their i-th item the seed plus i."""


class Seeded(Env):
    """An environment whose tasks are consecutive seeds, apart for each split."""

    requires: ClassVar[Sequence[str]] = ("seed",)

    def __init__(self, train_tasks: int, eval_tasks: int) -> None:
        self.counts = {"train": train_tasks, "eval": eval_tasks}

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        for i in range(self.counts[split]):
            yield {"id": f"{split}-{i}", "seed": FIRST_SEED[split] + i}


def seed_of(task: Task) -> int:
    return int(find(task.row, ["seed"]))
