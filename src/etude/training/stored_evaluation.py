"""Starting an evaluation in a folder, or deciding that the one already there may carry on."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.runs import versions
from etude.runs.folder import EVALUATION, RunFolder
from etude.runs.lifecycle import record
from etude.system import files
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
    changes += [
        f"{key}: its content has changed"
        for key, content in _contents(recipe).items()
        if about["contents"].get(key, content) != content
    ]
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
    about = {"kind": EVALUATION, "contents": _contents(recipe)}
    record(folder, recipe, about | facts, ("torch", "transformers"))


def _contents(recipe: Recipe) -> dict[str, str]:
    """A hash of each chat template and skill library, which shape the prompts."""
    named = {f"the chat template of {name}": c.chat_template for name, c in recipe.models.items()}
    for part, config in zip(recipe.env.parts or ["env"], recipe.env.each(), strict=True):
        named[f"the skill library of {part}"] = config.skills.library
    return {key: _hash(Path(name)) for key, name in named.items() if name}


def _hash(path: Path) -> str:
    digest = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        inner = file.relative_to(path)
        if file.is_file() and not any(part.startswith(".") for part in inner.parts):
            digest.update(bytes(inner) + file.read_bytes())
    return digest.hexdigest()[:16]


def _holds_episodes(folder: RunFolder) -> bool:
    path = folder.episodes_file(0, evaluation=True)
    is_recorded = folder.exists() and "policies" in folder.about()
    return is_recorded and path.exists() and path.stat().st_size > 0


def _weights(model: Mapping[str, Any]) -> list[str | None]:
    identity = [model.get("digest"), model.get("revision")]
    return identity + _weights(model["base"]) if "base" in model else identity


def _refuse(folder: RunFolder, changes: Sequence[str]) -> None:
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{folder.path} holds an evaluation that differs from this one:{listed}\n"
            "Undo that to carry it on, or choose another --out."
        )
