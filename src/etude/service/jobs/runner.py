"""What a job's process does."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.control.config import ControlRecipe
from etude.envs.workload import Overrides, Workload
from etude.rollout.context import Executor
from etude.runs.folder import EPISODES, EVALUATION, RunFolder
from etude.service.jobs import bundle
from etude.service.jobs.lease import Lease, stand_in
from etude.service.schemas import JobSpec
from etude.system import files
from etude.training.config import Recipe
from etude.training.launch import run_training, workload_of
from etude.training.offline import evaluate_into, infer_into
from etude.workers.grant import WorkerGrant


@dataclass(frozen=True)
class JobWork:
    """One job, which is pickled and called in its process. The call returns the job's result."""

    spec: JobSpec
    recipe: Recipe | ControlRecipe
    upload: Path | None
    out: Path
    socket: Path
    grant: WorkerGrant | None = None

    def __call__(self) -> dict[str, Any] | None:
        recipe = self.recipe
        unpacked = self.out.with_name(bundle.FOLDER)
        if self.upload:
            bundle.unpack(self.upload, unpacked)
        if isinstance(recipe, ControlRecipe):
            from etude.control import loop

            loop.run_training(recipe, self.out)
            return self._last_evaluation()
        if recipe.env.parts:
            parts = {name: self._overrides(unpacked, i) for i, name in enumerate(recipe.env.parts)}
            workload = workload_of(recipe, Overrides(parts=parts))
        else:
            workload = workload_of(recipe, self._overrides(unpacked, 0))
        remote_runner = Lease(self.socket, workload).run if self.spec.client else None
        if self.spec.kind == "train":
            run_training(
                recipe, self.out, workload=workload, remote_runner=remote_runner, grant=self.grant
            )
            return self._last_evaluation()
        if self.spec.kind == "infer":
            return infer_into(self.out / EPISODES, recipe, workload, remote_runner, self.grant)
        return self._evaluate(recipe, workload, remote_runner)

    def _last_evaluation(self) -> dict[str, Any] | None:
        return next(reversed(RunFolder(self.out).evals()), None)

    def _evaluate(
        self, recipe: Recipe, workload: Workload, remote_runner: Executor | None
    ) -> dict[str, Any]:
        """Writes a run folder. As with inference, the episodes also end up in `EPISODES`."""
        folder = RunFolder(self.out)
        episodes_file = self.out / EPISODES
        if episodes_file.exists() and not folder.recipe_file.exists():  # Etude 0.1 began the job.
            samples = 1 if recipe.algorithm.is_offline else recipe.eval.samples
            records = enumerate(files.read_lines(episodes_file))
            folder.note(kind=EVALUATION)
            folder.write_episodes(0, ({"group": i // samples, **r} for i, r in records), True)
            episodes_file.unlink()
        result = evaluate_into(self.out, recipe, workload, remote_runner, grant=self.grant)
        if not episodes_file.exists():
            with files.atomic_write(episodes_file) as partial:
                files.link_or_copy(str(folder.episodes_file(0, evaluation=True)), str(partial))
        return result

    def _overrides(self, unpacked: Path, part: int) -> Overrides:
        """The uploaded tasks of one part, and a stand-in if its environment is on the client."""
        overrides = Overrides(stand_in(self.spec.client[part])) if self.spec.client else Overrides()
        train = bundle.read_tasks(unpacked, part, "train")
        held_out = bundle.read_tasks(unpacked, part, "eval")
        return replace(overrides, tasks=(train, held_out)) if train else overrides
