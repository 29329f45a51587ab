"""Stopping a run that cannot learn, and showing its episodes' errors."""

import logging
from collections.abc import Sequence

from etude.core.episode import Group
from etude.core.errors import NothingScored, RunError
from etude.runs.health import GAP_LIMITS
from etude.training.metrics import first_error, is_unscored

log = logging.getLogger(__name__)

BARREN_TASKS = 64
"""A run stops after this many tasks in a row with no score, or all its tasks if it has fewer."""
MOST_ERRORS_SHOWN = 10


class AbortConditions:
    def __init__(self, task_count: int, has_scored: bool, rewarded: bool = True) -> None:
        self._rewarded = rewarded
        self._patience = min(task_count, BARREN_TASKS)
        self.has_scored = has_scored
        self._barren = 0
        self._shown: set[str] = set()

    def check_scores(self, groups: Sequence[Group], step: int, last: bool) -> None:
        episodes = [episode for group in groups for episode in group]
        if not all(is_unscored(episode, self._rewarded) for episode in episodes):
            self.has_scored, self._barren = True, 0
        else:
            self._barren += len(groups)
            failed = any(episode.error and not episode.skipped for episode in episodes)
            if self._barren >= self._patience or (not self.has_scored and (failed or last)):
                raise NothingScored(f"No episode of step {step} was scored: {first_error(groups)}.")
        self.show_errors(groups)

    def show_errors(self, groups: Sequence[Group]) -> None:
        """Each kind of error, once. The counts are in the metrics."""
        for episode in (episode for group in groups for episode in group if episode.error):
            kind = str(episode.error).partition(":")[0]
            if len(self._shown) < MOST_ERRORS_SHOWN:
                self._once(kind, f"Task {episode.task_id} went unscored: {episode.error}.")

    def check_sampler(self, gap: float | None, dtype: str) -> None:
        """A few tokens' gap is noisy, so it must be well over the limit to stop a run."""
        if gap is not None and gap > 5 * GAP_LIMITS[dtype]:
            raise RunError(
                f"vLLM's log-probs differ from the learner's by {gap:.3g}, so it is not serving "
                "the weights that it was given. Check its model and sampler.vllm_args, or set "
                "sampler.backend = 'builtin'. The same command then carries on."
            )

    def _once(self, kind: str, message: str) -> None:
        if kind not in self._shown:
            self._shown.add(kind)
            log.warning("%s", message)
