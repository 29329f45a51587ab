"""`etude.control.train` and `evaluate`: recipes as keyword arguments."""

import logging
import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from etude.control import evaluation
from etude.control.config import ControlRecipe
from etude.control.envs.registry import EnvFactory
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


class Run(Reader):
    """Reads a control run's folder, finished or not."""

    def __init__(self, path: PathName, given: Mapping[str, Any] | None = None) -> None:
        super().__init__(path)
        self._folder.expect(CONTROL)
        self._given = dict(given or {})

    def policy(self, checkpoint: int | str | None = None) -> Policy:
        """On the CPU. `checkpoint` is a step or "best"; by default, the last."""
        which = None if checkpoint is None else str(checkpoint)
        folder = self._folder.policy_folder(which, POLICY, kind=CONTROL)
        return Policy.load(check_weights(folder), self._given)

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
    checked, given = recipe_of(recipe, settings)
    folder = expanded(out) if out else default_out(recipe or checked.env.name)
    run_training(checked, folder, given, quiet)
    return Run(folder, given)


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
    recipe, given = recipe_of(run.path / "recipe.toml" if isinstance(run, Run) else run, settings)
    asked = given.pop("keys")
    if isinstance(run, Run):
        given = run._given | given
        trained = Run(run.path, given).policy(checkpoint)
    else:
        log.warning("%s is no run folder, so this scores an untrained policy.", run)
    table = recipe.model_dump(exclude={"env", "eval"})
    table["env"] = dict(recipe.env) | given.get("keys", {}) | asked
    outdone = asked.keys() - dict(settings.get("eval", {})).get("env", {}).keys()
    held_out = {key: value for key, value in recipe.eval.env.items() if key not in outdone}
    recipe = validate(table | {"eval": dict(recipe.eval) | {"env": held_out}}, ControlRecipe)
    device, _ = choose(recipe.device, "float32")
    with closing(EnvFactory(recipe, given.get("env")).make(device, evaluation=True)) as env:
        policy, _ = policy_for(env, recipe, given)
        if trained:
            trained.check_fits(policy)
        folder = expanded(out) if out else None
        return evaluation.evaluate(env, (trained or policy).to(device), recipe, True, folder)


def recipe_of(
    name: PathName | None, settings: Mapping[str, Any]
) -> tuple[ControlRecipe, dict[str, Any]]:
    """With it, the objects that stood where it has names, and the `[env]` `keys` as given."""
    table = {k: dict(v) if isinstance(v, Mapping) else v for k, v in settings.items()}
    if "env" in table and not isinstance(table["env"], dict):
        table["env"] = {"name": table["env"]}
    given: dict[str, Any] = {}
    for role, own, key in (
        ("env", "env", "name"),
        ("actor", "policy", "actor"),
        ("critic", "policy", "critic"),
    ):
        if isinstance(table.get(own), dict) and callable(found := table[own].get(key)):
            given[role], table[own][key] = found, name_of(found)
    recipe = load_recipe(name, table)
    keys = {k: v for k, v in (recipe.env.model_extra or {}).items() if k in table.get("env", ())}
    return recipe, given | {"keys": keys}
