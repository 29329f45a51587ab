"""`etude.control.train` and `evaluate`: recipes as keyword arguments."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from etude.control import evaluation
from etude.control.config import ControlRecipe
from etude.control.envs.registry import EnvFactory, closing_env
from etude.control.export import export
from etude.control.loop import POLICY, policy_for, run_training
from etude.control.policy import Policy
from etude.control.recipe import BUILT_IN, load_recipe
from etude.core.paths import expanded
from etude.optim.devices import choose
from etude.runs.checksums import check_weights
from etude.runs.folder import CONTROL, RunFolder, default_out, split_run_name
from etude.runs.reader import Reader
from etude.runs.recipes import validate
from etude.system.user_code import name_of

log = logging.getLogger(__name__)

PathName = str | os.PathLike[str]
OBJECT_KEYS = {"env": ("env", "name"), "actor": ("policy", "actor"), "critic": ("policy", "critic")}
"""The recipe keys that may be given a class or a function in place of its name."""


class Run(Reader):
    """Reads a control run's folder, finished or not."""

    def __init__(self, path: PathName, objects: Mapping[str, Any] | None = None) -> None:
        super().__init__(path)
        self._folder.expect(CONTROL)
        self._objects = dict(objects or {})

    def policy(self, checkpoint: int | str | None = None) -> Policy:
        """Load a policy on the CPU. `checkpoint` is a step or "best"; by default, the last."""
        which = None if checkpoint is None else str(checkpoint)
        folder = self._folder.policy_folder(which, POLICY, kind=CONTROL)
        return Policy.load(check_weights(folder), self._objects)

    def export(self, dest: PathName, *, checkpoint: int | str | None = None) -> Path:
        """Write an ONNX file."""
        return export(self.policy(checkpoint), expanded(dest))


def train(
    recipe: PathName | None = None,
    *,
    out: PathName | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train, or carry on the unfinished run in `out`.

    Args:
        recipe: A recipe file, a built-in recipe or an environment, which `settings` override.
        out: The run folder. By default `runs/NAME`, after the recipe or the environment.
        quiet: Show no progress.
        settings: Any key or table of a recipe. `env` may be only a name. `env.name`, `policy.actor`
            and `policy.critic` may be classes.
    """
    checked, objects = recipe_of(recipe, settings)
    folder = expanded(out) if out else default_out(recipe or checked.env.name)
    run_training(checked, folder, objects, quiet)
    return Run(folder, objects)


def evaluate(
    run: PathName | Run,
    *,
    checkpoint: int | str | None = None,
    out: PathName | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a run's policy, or a recipe's untrained one, beside the environment's baselines.

    With `out`, the environment also writes what shows the first episode into that folder.
    """
    trained = None
    if not isinstance(run, Run):
        path, which = split_run_name(os.fspath(run))
        if RunFolder(path).exists() or ((which or path.is_dir()) and run not in BUILT_IN):
            run, checkpoint = Run(path), checkpoint or which
    recipe, objects = recipe_of(run.path / "recipe.toml" if isinstance(run, Run) else run, settings)
    env_keys = objects.pop("keys")
    if isinstance(run, Run):
        objects = run._objects | objects
        trained = Run(run.path, objects).policy(checkpoint)
    else:
        log.warning("%s is no run folder, so this scores an untrained policy.", run)
    table = recipe.model_dump(exclude={"env", "eval"})
    table["env"] = dict(recipe.env) | objects.get("keys", {}) | env_keys
    overridden = env_keys.keys() - dict(settings.get("eval", {})).get("env", {}).keys()
    eval_keys = {key: value for key, value in recipe.eval.env.items() if key not in overridden}
    recipe = validate(table | {"eval": dict(recipe.eval) | {"env": eval_keys}}, ControlRecipe)
    device, _ = choose(recipe.device, "float32")
    with closing_env(EnvFactory(recipe, objects.get("env")).make(device, evaluation=True)) as env:
        policy, _ = policy_for(env, recipe, objects)
        if trained:
            trained.check_fits(policy)
        folder = expanded(out) if out else None
        video = folder / "video.webp" if folder else None
        policy = (trained or policy).to(device)
        return evaluation.evaluate(env, policy, recipe, True, folder, video)


def recipe_of(
    name: PathName | None, settings: Mapping[str, Any]
) -> tuple[ControlRecipe, dict[str, Any]]:
    """The recipe, and the Python objects for which it holds only a name.

    Among the objects, `keys` holds the `[env]` keys that `settings` sets.
    """
    table = {k: dict(v) if isinstance(v, Mapping) else v for k, v in settings.items()}
    if "env" in table and not isinstance(table["env"], dict):
        table["env"] = {"name": table["env"]}
    objects: dict[str, Any] = {}
    for role, (section, key) in OBJECT_KEYS.items():
        if isinstance(table.get(section), dict) and callable(table[section].get(key)):
            objects[role] = table[section][key]
            table[section][key] = name_of(objects[role])
    recipe = load_recipe(name, table)
    keys = {k: v for k, v in (recipe.env.model_extra or {}).items() if k in table.get("env", ())}
    return recipe, objects | {"keys": keys}
