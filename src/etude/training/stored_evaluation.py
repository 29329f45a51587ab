"""Starting an evaluation in a folder, or deciding that the one already there may carry on."""

from collections.abc import Mapping, Sequence
from typing import Any

from etude.core.errors import InputError
from etude.runs import files, versions
from etude.runs.folder import EVALUATION, RunFolder
from etude.runs.resume import record
from etude.training import resume
from etude.training.config import Recipe


def check_work(folder: RunFolder, recipe: Recipe, work: Mapping[str, Any]) -> None:
    """Refuse a folder whose episodes came from other settings, tasks or environment code."""
    if folder.exists() and folder.about().get("kind") != EVALUATION:
        raise InputError(f"{folder.path} holds a training run. Choose another --out.")
    if not _holds_episodes(folder):
        return
    about, changes = folder.about(), resume.changed_settings(folder, recipe)
    if about["data"]["eval"] != work["data"]["eval"]:
        changes.append("the data: the evaluation tasks are not the same")
    if not versions.same(about["environment"], work["environment"]):
        changes.append(f"the environment's code: {about['environment']} -> {work['environment']}")
    _refuse(folder, changes)


def check_models(folder: RunFolder, models: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse a folder whose episodes came from other weights. `models` are sources' records."""
    if not _holds_episodes(folder):
        return
    stored = folder.about()["policies"]
    changes = [
        f"the model: {model['name']} has other weights than those that were evaluated"
        for name, model in models.items()
        if _weights(model) != _weights(stored.get(name, {}))
    ]
    _refuse(folder, changes)


def begin(folder: RunFolder, recipe: Recipe, facts: Mapping[str, Any]) -> None:
    files.write_lines(folder.metrics_file, [])
    files.write_lines(folder.evals_file, [])
    facts = resume.keep_eval_tasks(folder, facts)
    record(folder, recipe, {"kind": EVALUATION, **facts}, ("torch", "transformers"))


def _holds_episodes(folder: RunFolder) -> bool:
    path = folder.episodes_file(0, evaluation=True)
    return folder.recipe_file.exists() and path.exists() and path.stat().st_size > 0


def _weights(model: Mapping[str, Any]) -> list[str | None]:
    own = [model.get("digest"), model.get("revision")]
    return own + _weights(model["base"]) if "base" in model else own


def _refuse(folder: RunFolder, changes: Sequence[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{folder.path} holds an evaluation that differs from this one:{listed}\n"
            "Undo that to carry it on, or choose another --out."
        )
