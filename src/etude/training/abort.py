"""The callback that stops a run whose episodes get no score."""

from etude.core.errors import NothingScored
from etude.training.config import Recipe
from etude.training.display import ErrorLog
from etude.training.loop import Callback
from etude.training.metrics import MAX_UNSCORED_TASKS, first_error, is_unscored
from etude.training.rollout_queue import RolloutBatch


class AbortConditions(Callback):
    def __init__(self, recipe: Recipe, task_count: int, has_scored: bool) -> None:
        self.has_scored = has_scored
        self.errors = ErrorLog()
        self._recipe = recipe
        self._patience = min(task_count, MAX_UNSCORED_TASKS)
        self._unscored_tasks = 0

    def after_rollout(self, batch: RolloutBatch) -> None:
        episodes = [episode for group in batch.groups for episode in group]
        if all(is_unscored(episode, self._recipe.algorithm.rewarded) for episode in episodes):
            self._unscored_tasks += len(batch.groups)
            failed = any(episode.error and not episode.skipped for episode in episodes)
            is_hopeless = not self.has_scored and (failed or batch.step == self._recipe.steps)
            if is_hopeless or self._unscored_tasks >= self._patience:
                cause = first_error(batch.groups)
                raise NothingScored(f"No episode of step {batch.step} was scored: {cause}.")
        else:
            self.has_scored = True
            self._unscored_tasks = 0
        self.errors.show(batch.groups)
