"""Recording a step: its episodes, its row of metrics.jsonl and its line in the terminal."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from etude.algorithms.groups import usable
from etude.core.episode import Group
from etude.model.config import DEFAULT_POLICY
from etude.runs.folder import RunFolder
from etude.system import files
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.metrics import by_part, summarise
from etude.training.rollout_manager import RolloutManager
from etude.training.rollout_queue import RolloutBatch, RolloutQueue


@dataclass
class StepLog:
    recipe: Recipe
    rollouts: RolloutManager
    queue: RolloutQueue
    trained_roles: Sequence[str]
    folder: RunFolder
    display: Display
    listeners: list[Callable[[Mapping[str, Any]], None]] = field(default_factory=list)
    """Each is given every row by `report`."""

    def start_step(self) -> None:
        self._started = time.perf_counter()
        self._counters = self.rollouts.counters()

    def start_learning(self) -> None:
        self.display.phase("learning")
        self._learning: dict[str, Any] = {"learner_wait": time.perf_counter() - self._started}

    def add(self, policy: str, metrics: Mapping[str, Any]) -> None:
        """Add what a trainer returned to the step's row."""
        suffix = "" if policy == DEFAULT_POLICY else f"/{policy}"
        self._learning |= {key + suffix: value for key, value in metrics.items()}

    def write(self, batch: RolloutBatch) -> None:
        rewarded = self.recipe.algorithm.rewarded
        row: dict[str, Any] = {"step": batch.step}
        models = self.recipe.models
        pooled = [role for role, name in self.recipe.roles.items() if models[name].past]
        row |= by_part(
            batch.groups,
            partial(summarise, rewarded=rewarded, trained=self.trained_roles, pooled=pooled),
        )
        dropped = self._dropped(batch)
        row["dropped"] = dropped.total()
        row["dropped_tasks"] = dict(dropped)
        row["retried"] = sum(map(len, batch.retried))
        row |= self._learning
        write_groups(self.folder, batch.step, [*batch.groups, *batch.retried])
        row["sampler_wait"] = self.queue.idle_seconds(self._started)
        self.queue.mark_trained(batch)
        for key, total in self.rollouts.counters().items():
            row[key] = total - self._counters[key]
        row |= self.queue.tasks.metrics()
        row["seconds"] = time.perf_counter() - self._started
        files.append_line(self.folder.metrics_file, row)
        self._row = row

    def report(self) -> None:
        """Show the row that was written. A terminal may block, so signals are not held for this."""
        for listener in self.listeners:
            listener(self._row)

    def _dropped(self, batch: RolloutBatch) -> Counter[str]:
        """How many of each task's episodes the learner is not given."""
        kept = set(map(id, batch.kept))
        counts: Counter[str] = Counter()
        for group in batch.groups:
            for e in group:
                if id(group) not in kept or not usable(e, e.role, self.recipe.algorithm):
                    counts[f"{e.part}/{e.task_id}" if e.part else str(e.task_id)] += 1
        return counts


def write_groups(
    folder: RunFolder, step: int, groups: Sequence[Group], evaluation: bool = False
) -> None:
    folder.keep_images(episode for group in groups for episode in group)
    records = ({"group": i, **e.record()} for i, group in enumerate(groups) for e in group)
    folder.write_episodes(step, records, evaluation)
