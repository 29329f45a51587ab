"""From `[env]` to a batched environment."""

import hashlib
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import torch
from pydantic import ValidationError

from etude.control.config import ControlRecipe
from etude.control.env import BatchEnv
from etude.control.envs.gymnasium import GymnasiumBatch
from etude.control.envs.maintenance import Maintenance
from etude.control.envs.quadruped import Quadruped
from etude.control.envs.rsl_rl import RslRlBatch
from etude.control.recipe import BUILT_IN as RECIPES
from etude.control.seeds import seeded
from etude.core.errors import InputError, locate, suggest
from etude.core.settings import explain
from etude.runs.recipes import storable, validate
from etude.system import user_code
from etude.system.signatures import arguments_of, parameters_model

log = logging.getLogger(__name__)

BUILT_IN: dict[str, type[BatchEnv]] = {"maintenance": Maintenance, "quadruped": Quadruped}
SUPPLIED = {"num_envs": "rollout.envs", "device": "device"}
"""Parameters that Etude gives a constructor, with the key that sets each."""
NONE_MARK, OBJECT_MARK = "<None>", "<object "


def find(name: str) -> Callable[..., Any]:
    """The constructor that `env.name` stands for."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if user_code.is_code(name):
        found: Callable[..., Any] = user_code.find(name)
        if not callable(found):
            raise InputError(f"{name} is not a class or a function.")
        return found
    if ":" not in name and name not in gymnasium.registry:  # with a colon, it imports a package
        hint = suggest(name, {*BUILT_IN, *RECIPES, *gymnasium.registry})
        hint = hint if hint.startswith("Did") else f"The built-in recipes are {', '.join(RECIPES)}."
        raise InputError(f"{name!r} is no recipe, environment or Gymnasium id. {hint}")
    return partial(_by_id, name)


class EnvFactory:
    """Checks a recipe's `[env]` keys, and makes its environments for training and evaluation."""

    def __init__(self, recipe: ControlRecipe, make: Callable[..., Any] | None = None) -> None:
        self._recipe = recipe
        self._make = make or find(recipe.env.name)
        self._parameters = inspect.signature(self._make).parameters
        keys = recipe.env.model_extra or {}
        self.keys = self._checked(keys, "env.")
        self.eval_keys = self._checked(keys | recipe.eval.env, "eval.env.")

    @property
    def version(self) -> str:
        """A hash of the user's own code, and of the files that its keys name."""
        code = user_code.is_code(self._recipe.env.name) and user_code.version_of(self._make)
        digests = [hashlib.sha256(part.encode()) for part in str(code).split("-")]
        for path in self.keys.values():
            if isinstance(path, Path) and path.is_file():
                with path.open("rb") as file:
                    content = hashlib.file_digest(file, "sha256").digest()
                for digest in digests:
                    digest.update(content)
        return "-".join(digest.hexdigest()[:16] for digest in digests)

    def resolved(self) -> ControlRecipe:
        """The recipe as it is stored: with the environment's own defaults."""
        table = self._recipe.model_dump()
        table["env"] |= {key: self._stored(key, value) for key, value in self.keys.items()}
        table["eval"]["env"] = {
            key: self._stored(key, self.eval_keys[key]) for key in self._recipe.eval.env
        }
        return validate(table, ControlRecipe)

    def make(self, device: torch.device, evaluation: bool = False, step: int = 0) -> BatchEnv:
        recipe = self._recipe
        count = recipe.eval.episodes if evaluation else recipe.rollout.envs
        supplied = {"num_envs": count, "device": device}
        keys = self.eval_keys if evaluation else self.keys
        make = partial(
            self._make, **keys, **{k: supplied[k] for k in SUPPLIED if k in self._parameters}
        )
        seed_parts = ("evaluation",) if evaluation else ("making", step)
        try:
            with seeded(recipe, *seed_parts):
                env = make()
                if isinstance(env, gymnasium.Env):
                    return GymnasiumBatch([env, *(make() for _ in range(count - 1))])
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{recipe.env.name} could not be made: {locate(error)}") from error
        if not isinstance(env, BatchEnv):
            if hasattr(env, "get_observations"):
                return RslRlBatch(env, evaluation, make, step * recipe.rollout.length)
            raise InputError(
                f"{recipe.env.name} makes a {type(env).__name__}. It should make one "
                "gymnasium.Env, an etude.control.BatchEnv or an rsl_rl VecEnv."
            )
        if "num_envs" not in self._parameters and not hasattr(env, "num_envs"):
            raise InputError(f"{type(env).__name__}.__init__ needs a parameter num_envs.")
        env.num_envs = getattr(env, "num_envs", count)
        return env

    def for_evaluation(self, trained: BatchEnv, device: torch.device) -> tuple[BatchEnv, bool]:
        """An environment to evaluate in, and whether it is the instance that `trained` runs.

        Many simulators allow only one in a process.
        """
        config = self._recipe.eval
        if not isinstance(trained, RslRlBatch):
            if config.shared:
                raise InputError("eval.shared is only for an rsl_rl environment.")
            return self.make(device, evaluation=True), False
        if not config.shared:
            try:
                if not trained.allows_another:
                    raise InputError("its simulator allows only one")
                second = self.make(device, evaluation=True)
                if getattr(second, "env", None) is trained.env:
                    raise InputError("it gave the first again")
                return second, False
            except InputError as error:
                reason = f"There is no second instance of the environment ({error})."
                if config.env:
                    raise InputError(f"{reason} eval.env needs one, so leave that out.") from error
                log.warning(
                    "%s The one that trains is evaluated, and only at the start and the end, since "
                    "that disturbs a curriculum. eval.shared=true keeps to eval.every.",
                    reason,
                )
        return RslRlBatch(trained.env, evaluation=True), True

    def _stored(self, key: str, value: Any) -> Any:
        """A key's value as the recipe stores it. What TOML would change is marked as such."""
        parameter, stored = self._parameters.get(key), storable(value)
        if value is None:
            return None if parameter and parameter.default is None else NONE_MARK
        typed = parameter and parameter.annotation not in (parameter.empty, Any, "Any")
        if _is_plain(value) or (typed and stored != f"<{type(value).__name__}>"):
            return stored
        return f"{OBJECT_MARK}{type(value).__name__}: {stored}>"

    def _checked(self, keys: Mapping[str, Any], where: str) -> dict[str, Any]:
        texts = {key: value for key, value in keys.items() if isinstance(value, str)}
        for key, text in texts.items():
            if text.startswith(OBJECT_MARK):
                raise InputError(f"{where}{key} was a Python object. Give it again, from Python.")
        keys = {**keys, **{key: None for key, text in texts.items() if text == NONE_MARK}}
        for key, setting in SUPPLIED.items():
            if key in keys:
                raise InputError(f"{where}{key} is Etude's to give. Set {setting}.")
        model = parameters_model(self._make, leave_out=SUPPLIED)
        names = [str(field.alias) for field in model.model_fields.values()]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        unchecked = {key: value for key, value in keys.items() if takes_any and key not in names}
        try:
            return (
                arguments_of(model, {k: v for k, v in keys.items() if k not in unchecked})
                | unchecked
            )
        except ValidationError as error:
            raise InputError(explain(error, dict.fromkeys(names), where)) from None


@contextmanager
def closing_env(env: BatchEnv) -> Iterator[BatchEnv]:
    """A simulator that fails to close costs no result, and hides no earlier error."""
    try:
        yield env
    finally:
        try:
            env.close()
        except Exception as error:
            log.warning("The environment failed to close: %s", locate(error))


def _by_id(id: str, /, **keys: Any) -> Any:
    return gymnasium.make(id, disable_env_checker=True, **keys)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | Path)
