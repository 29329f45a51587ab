"""What a job's process does."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from etude.envs.workload import Given, Workload
from etude.rollout.stage import Venue
from etude.runs import files
from etude.runs.folder import EPISODES, EVALUATION, RunFolder
from etude.service.jobs import bundle
from etude.service.jobs.lease import Lease, stand_in
from etude.service.schemas import JobSpec
from etude.training.config import Recipe
from etude.training.inference import evaluate_into, infer_into
from etude.training.launch import run_training, workload_of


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
            Given(parts=dict(zip(recipe.env.parts, parts, strict=False)))
            if recipe.env.parts
            else parts[0]
        )
        workload = workload_of(recipe, given)
        venue = Lease(self.socket, workload).run if self.spec.client else None
        if self.spec.kind == "train":
            run_training(recipe, self.out, workload=workload, venue=venue)
            return next(reversed(RunFolder(self.out).evals()), None)
        if self.spec.kind == "infer":
            return infer_into(self.out / EPISODES, recipe, workload, venue)
        return self._evaluate(workload, venue)

    def _evaluate(self, workload: Workload, venue: Venue | None) -> dict[str, Any]:
        """It writes a run folder. As with inference, the episodes also end up in EPISODES."""
        folder, listed = RunFolder(self.out), self.out / EPISODES
        if listed.exists() and not folder.recipe_file.exists():  # it was begun by Etude 0.1
            samples = 1 if self.recipe.algorithm.imitates else self.recipe.eval.samples
            records = enumerate(files.read_lines(listed))
            folder.note(kind=EVALUATION)
            folder.write_episodes(0, ({"group": i // samples, **r} for i, r in records), True)
            listed.unlink()
        row = evaluate_into(self.out, self.recipe, workload, venue)
        if not listed.exists():
            with files.aside(listed) as partial:
                files.link_or_copy(str(folder.episodes_file(0, evaluation=True)), str(partial))
        return row

    def _given(self, unpacked: Path, part: int) -> Given:
        given = Given(stand_in(self.spec.client[part])) if self.spec.client else Given()
        train, held = (list(bundle.read_tasks(unpacked, part, s)) for s in ("train", "eval"))
        return replace(given, tasks=(train, held)) if train else given
