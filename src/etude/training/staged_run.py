"""Running a recipe's stages in turn. Each is an ordinary run or evaluation, in a folder of its own.

Nothing records how far the whole has come. That is read from the stages' folders, each of which is
valid at every moment, so a kill at any point leaves a run that carries on.
"""

import gc
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.envs.workload import Overrides, Workload
from etude.runs.examples import write_examples
from etude.runs.folder import LOCK, RunFolder, lock_folder
from etude.runs.pairing import digest
from etude.runs.pairs import write_pairs
from etude.runs.recipes import Table, storable, validate, write_recipe
from etude.runs.stages import START, StagedFolder
from etude.system import files
from etude.system.signatures import Located
from etude.training.config import Recipe
from etude.training.display import Display, each_notice_once, show_evaluation
from etude.training.launch import run_training, workload_of
from etude.training.offline import evaluate_into
from etude.training.stage_checks import (
    CheckedStages,
    as_sampling,
    check_folder,
    check_stages,
    is_finished,
)
from etude.training.stages import COMMON_EVAL, STAGES, RecipeStage, Stages, naming, replaced
from etude.training.sweep import check_point


def run_stages(
    stages: Stages, out: Path, objects: Mapping[str, Overrides] | None = None, quiet: bool = False
) -> None:
    """Run every stage into the folder `out`, or carry on the run that is there.

    `objects` are those from Python, by stage and for `COMMON_EVAL`.
    """
    folder = StagedFolder(out)
    _check_unused(folder)
    objects = dict.fromkeys([*stages.by_name, COMMON_EVAL], Overrides()) | dict(objects or {})
    with each_notice_once():
        checked = check_stages(stages, out, objects)
        _free_memory()
        with lock_folder(out, f"Another process is writing to {out}. Stop it first."):
            _StageRunner(checked, folder, objects, quiet).run()


def _check_unused(folder: StagedFolder) -> None:
    out = folder.path
    if RunFolder(out).exists():
        raise InputError(
            f"{out} holds a run with no stages. Choose another --out. With model.name={out}, the "
            "first stage starts from its weights."
        )
    if out.exists() and not folder.exists():
        entries = out.iterdir() if out.is_dir() else [out]
        if any(entry.name != LOCK and entry.suffix != files.PARTIAL_SUFFIX for entry in entries):
            raise InputError(f"{out} is in use, and is not a run. Choose another --out.")


@dataclass
class _StageRunner:
    checked: CheckedStages
    folder: StagedFolder
    objects: Mapping[str, Overrides]
    quiet: bool

    def __post_init__(self) -> None:
        self._stages, self._out = self.checked.stages, self.folder.path
        self._say = Display(quiet=self.quiet).say
        self._evaluated: set[str] = set()

    def run(self) -> None:
        stages = self._stages.by_name
        self._record()
        for number, stage in enumerate(stages.values(), 1):
            self._evaluate_finished(before=stage.name)
            title = f"Stage {number} of {len(stages)}, {stage.name}"
            self._say(f"{title}, has finished." if is_finished(stage, self._out) else f"\n{title}")
            with naming(stage.name):
                self._run(stage, is_last=number == len(stages))
            _free_memory()
        self._evaluate_finished()
        self._summary()

    def _run(self, stage: RecipeStage, is_last: bool) -> None:
        path, objects = self._out / stage.name, self.objects[stage.name]
        finished = is_finished(stage, self._out)
        if not finished:
            self._forget_what_came_of(stage.name)
        recipe = self._with_drawn_data(stage)
        workload = self.checked.workloads.pop(stage.name, None)
        if workload is None:
            workload = workload_of(recipe, objects)
            check_folder(path, recipe, workload, stage, objects)
        if finished and not is_last:  # the last is opened, as a run is, to check its code
            return
        if stage.trains:
            run_training(recipe, path, objects, self.quiet, workload)
        else:
            row = evaluate_into(path, *as_sampling(recipe, workload), quiet=self.quiet)
            self._say(f"Played: {show_evaluation(row)}")

    def _forget_what_came_of(self, name: str) -> None:
        """Delete the scores and the data that came from a stage which is about to change."""
        scored = [name]
        if name in self._stages.evaluation().needs:
            scored = [START, *self._stages.by_name]
        for path in (self.folder.drawn_from(name), *map(self.folder.evaluation, scored)):
            if path.exists():
                files.remove(path)

    def _with_drawn_data(self, stage: RecipeStage) -> Recipe:
        """The stage's recipe, with a file of an earlier stage's episodes where it names one."""
        options, is_sft = stage.episodes, stage.settings.algorithm.is_sft

        def draw(key: str, name: str, which: str) -> str:
            stem = f"{'best' if is_sft else 'pairs'}-{digest(options.model_dump())[:8]}"
            dest, source = self.folder.drawn_from(name) / f"{stem}.jsonl", self._out / name
            if not dest.exists():
                write, keys = (write_examples, {"min_margin"}) if is_sft else (write_pairs, set())
                count = write(RunFolder(source), dest, **options.model_dump(exclude=keys))
                self._say(f"Drew {count:,} {'conversations' if is_sft else 'pairs'} into {dest}")
            return str(dest.absolute())

        return validate(replaced(self._stages.located(stage, self._out), draw), Recipe)

    def _evaluate_finished(self, before: str | None = None) -> None:
        """Give the common evaluation to the start, and to each policy up to the stage `before`.

        If it names a stage, such as a reward model, it waits for that.
        """
        names = list(self._stages.by_name)
        done = names[: names.index(before)] if before else names
        if not self.checked.evaluates or not self._stages.evaluation().needs <= set(done):
            return
        for name in (START, *(name for name in done if self._stages.by_name[name].trains_policy)):
            if name not in self._evaluated:
                with naming(COMMON_EVAL):
                    self._evaluate(name)
                self._evaluated.add(name)
                _free_memory()

    def _evaluate(self, name: str) -> None:
        path = self.folder.evaluation(name)
        recipe = self._stages.recipe(self._stages.evaluation(name), self._out)
        workload = self.checked.workloads.get(COMMON_EVAL)
        workload = workload or workload_of(recipe, self.objects[COMMON_EVAL])
        if RunFolder(path).exists() and not _holds_the_same(path, recipe, workload):
            self._say(f"The common evaluation has changed, so {name} is scored again.")
            files.remove(path)
        if RunFolder(path).evals() and RunFolder(path).about().get("state") == "finished":
            return
        self._say(f"\nThe common evaluation of {name}")
        self._say(show_evaluation(evaluate_into(path, recipe, workload, quiet=self.quiet)))

    def _record(self) -> None:
        """Write the index, and a recipe that carries this run on."""
        stages = self._stages
        self.folder.record(list(stages.by_name), stages.final.name)
        tables = {name: _storable(stage.table) for name, stage in stages.by_name.items()}
        for name, stage in stages.by_name.items():
            if not stage.trains:
                tables[name]["trains"] = False
            if options := stage.episodes.model_dump(exclude_defaults=True):
                tables[name]["episodes"] = options
        table: Table = {"model": stages.start, STAGES: tables}
        if stages.common_eval is None:
            table[COMMON_EVAL] = False
        elif stages.common_eval:
            table[COMMON_EVAL] = _storable(stages.common_eval)
        write_recipe(self.folder.recipe_file, table)

    def _summary(self) -> None:
        scores = self.folder.scores() if self.checked.evaluates else {}
        if scores:
            self._say("\nThe common evaluation, before and after each stage:")
        width = max(map(len, scores), default=0)
        for name, row in scores.items():
            self._say(f"  {name:<{width}}  {show_evaluation(row)}")
        self._say(f"\nRun folder:   {self._out}")


def _holds_the_same(path: Path, recipe: Recipe, workload: Workload) -> bool:
    try:
        check_point(path, recipe, workload, trains=False)
    except InputError:
        return False
    return True


def _storable(value: Any) -> Any:
    """A table as TOML can hold it. An environment's argument that is a path becomes absolute."""
    if isinstance(value, Mapping):
        return {key: _storable(item) for key, item in value.items()}
    if isinstance(value, Located) and re.search(r"\w[./]|[./]\w", value):
        path = value.folder / value
        return os.path.abspath(path) if os.path.exists(path) else str(value)
    return storable(value)


def _free_memory() -> None:
    """Give the next stage the device's memory. A model's parts refer to each other."""
    gc.collect()
    if devices := sys.modules.get("etude.optim.devices"):  # else no model has been loaded
        devices.release_memory()
