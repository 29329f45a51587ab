"""What a job's process does."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.envs.workload import Overrides, Workload
from etude.rollout.context import RemoteRunner
from etude.runs.folder import EPISODES, EVALUATION, RunFolder
from etude.service.jobs import bundle
from etude.service.jobs.lease import Lease, stand_in
from etude.service.schemas import JobSpec
from etude.system import files
from etude.training.config import Recipe
from etude.training.launch import run_training, workload_of
from etude.training.offline import evaluate_into, infer_into


@dataclass(frozen=True)
class JobWork:
    spec: JobSpec
    recipe: Recipe
    upload: Path | None
    out: Path
    socket: Path

    def __call__(self) -> dict[str, Any] | None:
        recipe, unpacked = self.recipe, self.out.with_name(bundle.FOLDER)
        if self.upload:
            bundle.unpack(self.upload, unpacked)
        parts = [self._given(unpacked, i) for i in range(len(recipe.env.parts) or 1)]
        given = (
            Overrides(parts=dict(zip(recipe.env.parts, parts, strict=False)))
            if recipe.env.parts
            else parts[0]
        )
        workload = workload_of(recipe, given)
        remote_runner = Lease(self.socket, workload).run if self.spec.client else None
        if self.spec.kind == "train":
            run_training(recipe, self.out, workload=workload, remote_runner=remote_runner)
            return next(reversed(RunFolder(self.out).evals()), None)
        if self.spec.kind == "infer":
            return infer_into(self.out / EPISODES, recipe, workload, remote_runner)
        return self._evaluate(workload, remote_runner)

    def _evaluate(self, workload: Workload, remote_runner: RemoteRunner | None) -> dict[str, Any]:
        """It writes a run folder. As with inference, the episodes also end up in EPISODES."""
        folder, listed = RunFolder(self.out), self.out / EPISODES
        if listed.exists() and not folder.recipe_file.exists():  # it was begun by Etude 0.1
            samples = 1 if self.recipe.algorithm.is_sft else self.recipe.eval.samples
            records = enumerate(files.read_lines(listed))
            folder.note(kind=EVALUATION)
            folder.write_episodes(0, ({"group": i // samples, **r} for i, r in records), True)
            listed.unlink()
        row = evaluate_into(self.out, self.recipe, workload, remote_runner)
        if not listed.exists():
            with files.atomic_write(listed) as partial:
                files.link_or_copy(str(folder.episodes_file(0, evaluation=True)), str(partial))
        return row

    def _given(self, unpacked: Path, part: int) -> Overrides:
        given = Overrides(stand_in(self.spec.client[part])) if self.spec.client else Overrides()
        train, held = (list(bundle.read_tasks(unpacked, part, s)) for s in ("train", "eval"))
        return replace(given, tasks=(train, held)) if train else given
