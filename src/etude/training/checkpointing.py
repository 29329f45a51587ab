"""The callback that saves checkpoints and evaluates between steps."""

import json
import time
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from etude.runs.folder import RunFolder
from etude.runs.lifecycle import CheckpointAndEval
from etude.runs.ratings import with_ratings
from etude.system import files
from etude.training.abort import AbortConditions
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.evaluation import Evaluation
from etude.training.loop import Callback
from etude.training.matches import Matches
from etude.training.opponents import OpponentPools
from etude.training.rollout_manager import RolloutManager
from etude.training.rollout_queue import RolloutQueue
from etude.training.step_log import write_groups

TASK_SAMPLER_FILE = "schedule.json"


@dataclass
class Checkpointing(Callback):
    recipe: Recipe
    rollouts: RolloutManager
    queue: RolloutQueue
    evaluation: Evaluation
    opponents: OpponentPools
    matches: Matches
    abort: AbortConditions
    folder: RunFolder
    display: Display

    def __post_init__(self) -> None:
        recipe = self.recipe
        self._step = 0
        eval_every = recipe.eval.every if self.evaluation.episodes else 0
        self.schedule = CheckpointAndEval(
            self.folder, recipe.steps, recipe.checkpoint, eval_every, self._save, self._evaluate
        )

    def restore(self, step: int) -> None:
        """Put the task sampler back as that step's checkpoint has it."""
        path = self.folder.checkpoint_path(step) / TASK_SAMPLER_FILE
        self.queue.tasks.restore(json.loads(path.read_bytes()))

    def between_steps(self, step: int) -> None:
        self._step = step
        self.opponents.add(step)
        self.schedule.after(step)
        newest = list(self.folder.checkpoints())[-2:]
        saved = max(newest, default=0)
        if step == saved:
            self.opponents.prune(newest)
        if self.queue.pending is not None:
            # A restart could use only what is after the checkpoint, and was sampled by its weights.
            useful = range(saved + 1, saved + 2 + self.recipe.rollout.max_staleness)
            self.queue.pending.forget(
                [k for k in self.folder.pending() if k <= step and k not in useful]
            )

    def on_stop(self, step: int) -> None:
        if self.abort.has_scored:
            self._step = step
            self._save(sampling=False)  # a signal may have torn the sampler's KV cache
            self.schedule.tidy()

    def _save(self, sampling: bool = True) -> None:
        if not self._step or self._step in self.folder.checkpoints():
            return
        self.display.phase("saving")
        self.opponents.add(self._step)
        background = self.rollouts.in_background() if sampling else nullcontext()
        with background, self.folder.saving(self._step) as path:
            for name, policy in self.rollouts.policies.items():
                if policy.trains:
                    policy.save(path / name)
            (path / TASK_SAMPLER_FILE).write_text(json.dumps(self.queue.tasks.state()))

    def _evaluate(self) -> dict[str, Any]:
        started = time.perf_counter()
        self.opponents.select_first()
        self.rollouts.sync_weights(self._step)
        on_episode = self.display.phase("evaluating", self.evaluation.episodes)
        summary, groups = self.evaluation.run(on_episode)
        self.abort.errors.show(groups)
        summary |= self.matches.against_earlier(self.opponents, self._step)
        summary |= self.matches.against_opponents(self._step)
        row = {"step": self._step, **summary, "seconds": time.perf_counter() - started}
        write_groups(self.folder, self._step, groups, evaluation=True)
        if "matches" in row:  # its games also bear on the earlier ratings
            rows = with_ratings([*self.schedule.evals, row])
            files.write_lines(self.folder.evals_file, rows)
            self.schedule.evals[:], row = rows[:-1], rows[-1]
        else:
            files.append_line(self.folder.evals_file, row)
        self.display.evaluation(row)
        return row
