"""A job's recipe and environment on its user's machine, and checking them against the job's."""

import hashlib
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from etude.core.env import Env
from etude.core.errors import InputError, RunError
from etude.envs.config import OneEnv
from etude.envs.workload import EnvPart, Workload
from etude.runs.recipes import fixed_settings, to_toml
from etude.service import wire
from etude.service.schemas import ClientEnv
from etude.system import files, user_code
from etude.training import resume
from etude.training.api import recipe_of
from etude.training.config import Recipe
from etude.training.launch import workload_of

log = logging.getLogger(__name__)


def load(recipe: Any, settings: Mapping[str, Any]) -> tuple[Recipe, Workload]:
    """Loads a recipe and its tasks from the arguments of `etude.train`."""
    tables = dict(settings)
    model, env, data, eval_data = (
        tables.pop(k, None) for k in ("model", "env", "data", "eval_data")
    )
    checked, overrides = recipe_of(recipe, model, env, data, eval_data, tables)
    if overrides.algorithm:
        raise InputError("A job's advantage or loss must be in a file, named file.py:name.")
    return checked, workload_of(checked, overrides)


def save_for_attach(id: str, recipe: Recipe, workload: Workload) -> None:
    """Stores a job's recipe here: the service must never choose what code this machine runs."""
    with suppress(RunError):
        files.write_text(_recipe_path(id), to_toml(resume.resolved(recipe, workload)))


def load_for_attach(id: str) -> tuple[Recipe, Workload]:
    if not _recipe_path(id).exists():
        raise InputError(f"The job {id} was not sent from here. Run: etude attach {id} RECIPE")
    return load(_recipe_path(id), {})


def submitted_workload(status: Mapping[str, Any], recipe: Recipe, workload: Workload) -> Workload:
    """Returns the workload that a job was submitted with, or refuses one that differs.

    A job names its tasks by position, and may have been sent with repeats of evaluation tasks.
    """
    submitted = status["client"]
    for candidate in (workload.whole(), workload):
        envs = describe_envs(recipe, candidate)
        if [env.digest for env in envs] == [env["digest"] for env in submitted]:
            if [env.version for env in envs] != [env["version"] for env in submitted]:
                log.warning("The environment's code has changed since the job was sent.")
            return candidate
    raise InputError(
        f"The job {status['id']} was sent with other tasks or [env] settings than these. Undo "
        "the change, or submit a new job."
    )


def describe_envs(recipe: Recipe, workload: Workload) -> list[ClientEnv]:
    """Describes each part of an environment to a service that will never load it."""
    return [
        ClientEnv(
            roles=list(part.env.cls.roles),
            asks=list(part.env.declared("asks")),
            version=part.env.version and part.env.version[:200],
            scores_groups=part.env.cls.score_group is not Env.score_group,
            digest=_digest(config, part),
        )
        for config, part in zip(recipe.env.each(), workload.parts, strict=True)
    ]


def _digest(config: OneEnv, part: EnvPart) -> str:
    """Hashes a part's settings and tasks. Stored jobs hold these digests, so they must not change.

    Paths are left out, since they may differ on another machine. So are keys with their default
    values, since a later version has more of them.
    """
    defaults = fixed_settings(type(config)(name=config.name))
    settings = {
        key: value
        for key, value in fixed_settings(config).items()
        if key not in part.env.settings and (key not in defaults or value != defaults[key])
    }
    portable = {
        key: _portable(value) for key, value in sorted((settings | part.env.chosen).items())
    }
    portable = {key: value for key, value in portable.items() if value is not None}
    digest = hashlib.sha256(wire.dumps([portable, part.env.cls.roles, len(part.train)]))
    for task in (*part.train, *part.eval):
        content = [task.id, task.prompt, task.answer, task.row, task.images]
        digest.update(wire.dumps(content, with_bytes=False))
    return digest.hexdigest()


def _portable(value: Any) -> Any:
    """The part of a setting that is the same on any machine."""
    if isinstance(value, dict):
        return {str(key): _portable(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return list(map(_portable, value))
    if isinstance(value, str) and (code := user_code.split_name(value)):
        return code[1]
    return value if isinstance(value, str | int | float) else None


def _recipe_path(id: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "etude", "jobs", f"{quote(id, safe='')}.toml")
