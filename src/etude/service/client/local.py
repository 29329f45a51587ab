"""The recipe and environment on the user's side, and remembering them for `etude attach`."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from etude.core.errors import InputError, RunError
from etude.envs.workload import Workload
from etude.runs.recipes import to_toml
from etude.service.client.packing import described
from etude.system import files
from etude.training import resume
from etude.training.api import recipe_of
from etude.training.config import Recipe
from etude.training.launch import workload_of

log = logging.getLogger(__name__)


def load(recipe: Any, settings: Mapping[str, Any]) -> tuple[Recipe, Workload]:
    own = dict(settings)
    model, env, data, held = (own.pop(key, None) for key in ("model", "env", "data", "eval_data"))
    checked, given = recipe_of(recipe, model, env, data, held, own)
    if given.algorithm:
        raise InputError("A job's advantage or loss must be in a file, named file.py:name.")
    return checked, workload_of(checked, given)


def remember(id: str, recipe: Recipe, workload: Workload) -> None:
    """Here and not on the service, which must never choose what code this machine runs."""
    with suppress(RunError):
        files.write_text(_path(id), to_toml(resume.resolved(recipe, workload)))


def recall(id: str) -> tuple[Recipe, Workload]:
    if not _path(id).exists():
        raise InputError(f"The job {id} was not sent from here. Run: etude attach {id} RECIPE")
    return load(_path(id), {})


def as_sent(status: Mapping[str, Any], recipe: Recipe, workload: Workload) -> Workload:
    """A job names its tasks by place, and may have been sent with repeats of evaluation tasks."""
    whole = workload.whole()
    digests = [own.digest for own in described(recipe, whole)]
    return whole if digests == [own["digest"] for own in status["client"]] else workload


def check_same(status: Mapping[str, Any], recipe: Recipe, workload: Workload) -> None:
    ours, theirs = described(recipe, workload), status["client"]
    if [own.digest for own in ours] != [own["digest"] for own in theirs]:
        raise InputError(
            f"The job {status['id']} was sent with other tasks or [env] settings than these. Undo "
            "the change, or submit a new job."
        )
    if [own.version for own in ours] != [own["version"] for own in theirs]:
        log.warning("The environment's code has changed since the job was sent.")


def _path(id: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "etude", "jobs", f"{quote(id, safe='')}.toml")
