"""Starting a run in a folder, or deciding that the one already there may carry on."""

import logging
import platform
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from etude._version import __version__
from etude.algorithms.own import Function
from etude.core.code import name_of, version_of
from etude.core.errors import InputError
from etude.data.tasks import fingerprint
from etude.envs.workload import Workload
from etude.runs import files
from etude.runs.folder import RunFolder
from etude.runs.recipes import differences, read_table, to_toml, validate
from etude.training.config import Recipe

log = logging.getLogger(__name__)

MOVED_SERVER = re.compile(r"env\.\S*?(name: 'wss?://\S*' -> 'wss?://\S*'|token_env: .*)")
"""A server is known by its tasks and its version, wherever it listens."""


def resolved(recipe: Recipe, workload: Workload) -> Recipe:
    """The recipe as it is stored: with the environment's own defaults, and its learning rate."""
    table = recipe.model_dump()
    for part in workload.parts:
        own = table["env"] if part.name is None else table["env"]["parts"][part.name]
        own |= {key: _storable(value) for key, value in part.env.settings.items()}
    if len(rates := {recipe.optimizer.peak(m.lora_rank > 0) for m in recipe.models.values()}) == 1:
        table["optimizer"]["lr"] = rates.pop()
    return validate(table, Recipe)


def describe_work(workload: Workload, own: Mapping[str, Function]) -> dict[str, Any]:
    versions = {part.name: part.env.version for part in workload.parts}
    return {
        "data": {"train": fingerprint(workload.train), "eval": fingerprint(workload.eval)},
        "environment": versions.get(None, versions),
        "algorithm": {key: version_of(function) for key, function in own.items()},
    }


def carries_on(folder: RunFolder, recipe: Recipe, work: Mapping[str, Any]) -> bool:
    """Whether the folder holds steps of this very run. Steps of another are refused."""
    if not folder.exists():
        return False
    about = folder.about()
    fresh = not folder.checkpoints() and not folder.metrics()
    if (not folder.checkpoints() and about["state"] == "failed") or (
        fresh and not folder.pending()
    ):
        return False  # nothing can be resumed, and the mend may well be another setting
    stored = validate(read_table(folder.recipe_file), Recipe)
    changes = [c for c in differences(stored, recipe) if not MOVED_SERVER.fullmatch(c)]
    for split, label in (("train", "training"), ("eval", "evaluation")):
        if about["data"][split] != work["data"][split]:
            changes.append(f"the {label} tasks are not the same")
    if changes and fresh:
        return False
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise InputError(
            f"{folder.path} holds a run with other settings:{listed}\n"
            f"Undo that to carry it on, or choose another --out. With model.name={folder.path}, "
            "a new run starts from this one's weights."
        )
    if (done := max(folder.checkpoints(), default=0)) > recipe.steps:
        raise InputError(f"{folder.path} has already made {done} steps. Set steps to that or more.")
    for name in ("environment", "algorithm"):
        if about[name] != work[name]:
            change = f"from {about[name]} to {work[name]}"
            log.warning("The %s's code has changed since this run last ran: %s.", name, change)
    optimizer = recipe.optimizer
    if (
        stored.steps != recipe.steps
        and optimizer.schedule != "constant"
        and not optimizer.decay_steps
    ):
        log.warning(
            "The learning rate now decays over %d steps, not %d. To keep a schedule while steps "
            "changes, start a run with optimizer.decay_steps.",
            recipe.steps,
            stored.steps,
        )
    return True


def begin(folder: RunFolder, recipe: Recipe, facts: Mapping[str, Any], step: int | None) -> None:
    """Record the run, and cut its logs back to `step`; with None, to nothing."""
    folder.cut_back(-1 if step is None else step)
    if step is None or folder.about()["environment"] != facts["environment"]:
        for path in folder.pending().values():
            path.unlink()
    files.write_text(folder.recipe_file, to_toml(recipe))
    versions = {name: version(name) for name in ("torch", "transformers")}
    versions |= {"etude": __version__, "python": platform.python_version()}
    folder.note(state="running", error=None, versions=versions, **facts)


def _storable(value: Any) -> Any:
    """As TOML gives it back. An object from Python is recorded by its type."""
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)  # its order differs from one process to the next
    if isinstance(value, list) and any(map(callable, value)):
        return [name_of(item) if callable(item) else _storable(item) for item in value]
    try:
        return TypeAdapter(Any).dump_python(value, mode="json")
    except ValueError:
        return f"<{type(value).__name__}>"
