"""A recipe with `[stages.NAME]` tables, as one ordinary recipe for each stage.

A stage's table is made of layers: the file's shared tables, the file's stage, the overrides for all
stages, and those for that stage. It names earlier stages as `stage:NAME`, until `Stages.recipe`
puts paths in their place.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic import Field

from etude.algorithms.config import renamed
from etude.core.errors import InputError, suggest
from etude.core.settings import Settings
from etude.model.config import DEFAULT_POLICY, ModelConfig
from etude.runs.recipes import Table, merge, validate
from etude.runs.stages import DATA, EVALS, PREFIX, START
from etude.training.config import Recipe

STAGES, COMMON_EVAL = "stages", "common_eval"
STAGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
REFERENCE = re.compile(rf"{PREFIX}([\w-]+)(@[\w:-]+)?")
ADAPTER_KEYS = ("lora_alpha", "lora_targets")
TRAINING_TABLES = ("steps", "optimizer", "curriculum", "checkpoint", "logging")
"""What an evaluation does not read."""


class EpisodesConfig(Settings):
    """How a stage draws its data from an earlier one: the options of `etude episodes`."""

    per_task: int = Field(1, ge=1)
    min_reward: float | None = None
    min_margin: float = Field(0.0, ge=0)
    held_out: bool = False


class _OwnKeys(Settings):
    trains: bool = True
    """If False, the stage only plays its training tasks, for a later one to learn from."""
    episodes: EpisodesConfig = EpisodesConfig()


class _StageKeys(Recipe, _OwnKeys):
    pass


class RecipeKeys(Recipe):
    """Every key that an override may name, with its type."""

    stages: dict[str, _StageKeys]
    common_eval: Recipe


@dataclass(frozen=True)
class RecipeStage:
    """One stage, or the common evaluation of one."""

    name: str
    table: Table
    trains: bool = True
    episodes: EpisodesConfig = field(default_factory=EpisodesConfig)
    named: frozenset[str] = frozenset()
    """The policies whose model it names in its own tables."""

    @cached_property
    def settings(self) -> Recipe:
        """Its recipe, with `stage:NAME` still in it."""
        return validate(self.table, Recipe)

    @property
    def trains_policy(self) -> bool:
        """Whether it leaves a `[model]` for the next stage to start from."""
        recipe = self.settings
        return self.trains and recipe.model.is_trainable and not recipe.algorithm.classifies

    @property
    def needs(self) -> set[str]:
        """The stages that it names."""
        return named_in(self.table) - {START}

    @property
    def draws(self) -> bool:
        """Whether its data is an earlier stage's episodes."""
        return any(str(env.data).startswith(PREFIX) for env in self.settings.env.each())

    def with_keys(self, keys: Mapping[str, Any]) -> "RecipeStage":
        return replace(self, table=merge(self.table, keys))


@dataclass(frozen=True)
class Stages:
    """The stages of a recipe, in order."""

    start: Table
    """The `name` and any `revision` of the model that the run begins with."""
    by_name: dict[str, RecipeStage]
    common_eval: Table | None
    """The recipe's own table. None if it is turned off."""

    @property
    def final(self) -> RecipeStage:
        """The stage whose model is the whole run's."""
        trained = [stage for stage in self.by_name.values() if stage.trains]
        return [*trained, *(stage for stage in trained if stage.trains_policy)][-1]

    def evaluation(self, of: str = START) -> RecipeStage:
        """The common evaluation of a stage: the final stage's own, with `[common_eval]` over it."""
        table = {k: v for k, v in self.final.table.items() if k not in TRAINING_TABLES}
        own = self.common_eval or {}
        if isinstance(env := own.get("env"), Mapping) and "name" in env:
            dropped = ["algorithm"]
            if env["name"] != self.final.settings.env.name:
                dropped += ["env", "roles", "policies"]
            elif self.final.settings.algorithm.is_offline:
                dropped += ["env"]
            table = {key: value for key, value in table.items() if key not in dropped}
        return RecipeStage(of, merge(layered(table, own), {"model": {"name": PREFIX + of}}), False)

    def recipe(self, stage: RecipeStage, out: Path) -> Recipe:
        """A stage's recipe in the run folder `out`. Where it draws data, it still names a stage."""
        return validate(self.located(stage, out), Recipe)

    def located(self, stage: RecipeStage, out: Path) -> Table:
        """The table of that recipe."""

        def path(key: str, name: str, which: str) -> str:
            if name == START:
                return str(self.start["name"])
            return PREFIX + name if is_data_key(key) else f"{out.absolute() / name}{which}"

        def as_loaded(policy: str, model: Table) -> Table:
            if model.get("name") == PREFIX + START:
                return model | self.start
            return self._continuing(policy, model) if stage.trains else model

        return dict(replaced(_with_models(stage.table, as_loaded), path))

    def as_at_start(self, stage: RecipeStage) -> Recipe:
        """A stage's recipe with each earlier stage's model replaced by the one that it came from.

        They have one shape and one tokenizer, so it can be planned and checked before any exists.
        """

        def ancestor(policy: str, model: Table) -> Table:
            first = [model, *self._lineage(policy, model)][-1]
            first = self.start if first.get("name") == PREFIX + START else first
            return model | {key: first[key] for key in ("name", "revision") if key in first}

        return validate(_with_models(stage.table, ancestor), Recipe)

    def _lineage(self, policy: str, model: Table) -> Iterator[Table]:
        """The tables of the earlier stages' models that a policy comes from, the latest first."""
        while (match := REFERENCE.fullmatch(str(model.get("name")))) and match[1] != START:
            table = self.by_name[match[1]].table
            model = table.get("policies", {}).get(policy, table["model"])
            yield model

    def _continuing(self, policy: str, model: Table) -> Table:
        """A policy's table, for training an earlier stage's adapter further if both have one."""
        adapters = [*takewhile(lambda table: table.get("lora_rank"), self._lineage(policy, model))]
        if not (model.get("lora_rank") and adapters):
            return model
        first = {"lora_alpha": 2 * int(adapters[-1]["lora_rank"])} | adapters[-1]
        for key in ("lora_rank", *ADAPTER_KEYS):
            if model.get(key) and model[key] != first.get(key):
                raise InputError(
                    f"It trains an earlier stage's adapter further, so {key} must stay "
                    f"{first.get(key, 'unset')}. With lora_rank = 0, the adapter is merged."
                )
        return _without(model, *ADAPTER_KEYS)


def _with_models(table: Table, change: Callable[[str, Table], Table]) -> Table:
    """A stage's table with each policy's replaced by `change(its name, its table)`."""
    policies = {name: change(name, model) for name, model in table.get("policies", {}).items()}
    return table | {"model": change(DEFAULT_POLICY, table["model"]), "policies": policies}


def is_staged(*tables: Mapping[str, Any]) -> bool:
    return any(STAGES in table for table in tables)


def is_data_key(key: str) -> bool:
    return bool(re.fullmatch(r"env\.(parts\.[^/]+\.)?data", key))


@contextmanager
def naming(stage: str) -> Iterator[None]:
    """Add a stage's table to the message of a refusal."""
    try:
        yield
    except InputError as error:
        where = stage if stage == COMMON_EVAL else f"{STAGES}.{stage}"
        raise InputError(f"In {where}: {error}") from error


def replaced(value: Any, change: Callable[[str, str, str], Any], key: str = "") -> Any:
    """A table with each `stage:NAME@WHICH` replaced by `change(key, NAME, "@WHICH")`."""
    if isinstance(value, Mapping):
        return {k: replaced(v, change, f"{key}.{k}" if key else k) for k, v in value.items()}
    if isinstance(value, list):
        return [replaced(item, change, key) for item in value]
    if isinstance(value, str) and (match := REFERENCE.fullmatch(value)):
        return change(key, match[1], match[2] or "")
    return value


def named_in(table: Table) -> set[str]:
    """The stages that a table names."""
    found: set[str] = set()
    replaced(table, lambda key, name, which: found.add(name))
    return found


def layered(base: Mapping[str, Any], over: Mapping[str, Any]) -> Table:
    """A stage's keys over shared ones. Another environment or algorithm inherits no keys."""
    table = dict(base)
    for name in ("env", "algorithm"):
        old, new = table.get(name), over.get(name)
        if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
            continue
        if "name" in old and new.get("name", old["name"]) != old["name"]:
            del table[name]
        elif str(new.get("data")).startswith(PREFIX):
            table[name] = _without(old, "eval_data", "columns", "encoding")
            if "eval_data" in new:
                table[name].pop("eval_fraction", None)
        elif new.keys() & {"eval_data", "eval_fraction"}:
            table[name] = _without(old, "eval_data", "eval_fraction")
    old, new = table.get("model"), over.get("model")
    if isinstance(old, Mapping) and isinstance(new, Mapping) and new.get("lora_rank") == 0:
        table["model"] = _without(old, *ADAPTER_KEYS)
    return merge(table, over)


def split_stages(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> Stages:
    """The stages of a recipe's table, with every setting checked. Both have absolute paths."""
    written, changed = _stage_tables(table), _stage_tables(overrides)
    if written and (unknown := sorted(changed.keys() - written.keys())):
        raise InputError(f"The recipe has no stage {unknown[0]!r}. {suggest(unknown[0], written)}")
    names = list(written or changed)
    _check_names(names)
    start: Table = {"name": ModelConfig().name}
    shared, for_all = (_without_start(layer, start) for layer in (table, overrides))
    if not isinstance(start["name"], str) or start["name"].startswith(PREFIX):
        raise InputError(f"model.name is where the first stage starts, not {start['name']!r}.")

    by_name: dict[str, RecipeStage] = {}
    previous = START
    for name in names:
        with naming(name):
            own = overridden(layered(shared, written.get(name, {})), for_all)
            join = overridden if written else layered
            stage = _stage(name, join(own, changed.get(name, {})), previous)
            _check_references(stage, by_name)
        policies = merge(written.get(name, {}), changed.get(name, {})).get("policies", {})
        by_name[name] = replace(
            stage, named=frozenset(k for k in policies if "name" in policies[k])
        )
        if stage.trains_policy:
            previous = name
    if not any(stage.trains for stage in by_name.values()):
        raise InputError("No stage trains. To only play tasks, use `etude eval`.")
    stages = Stages(start, by_name, _common_eval(table, overrides))
    with naming(COMMON_EVAL):
        _check_references(stages.evaluation(), by_name)
        if stages.common_eval and stages.evaluation().draws:
            raise InputError(
                "It needs tasks of its own, and not a stage's episodes. Set its [env]."
            )
    return stages


def _without(table: Mapping[str, Any], *keys: str) -> Table:
    return {key: value for key, value in table.items() if key not in keys}


def overridden(table: Table, overrides: Mapping[str, Any]) -> Table:
    algorithm, override = table.get("algorithm"), overrides.get("algorithm")
    if isinstance(algorithm, dict) and isinstance(override, Mapping) and "name" in override:
        table = table | {"algorithm": renamed(algorithm, override["name"])}
    return merge(table, overrides)


def _stage_tables(table: Mapping[str, Any]) -> Mapping[str, Table]:
    stages = table.get(STAGES, {})
    if not isinstance(stages, Mapping) or not all(isinstance(t, Mapping) for t in stages.values()):
        raise InputError("Each stage is a table with a name: [stages.NAME], or stages.NAME.KEY=...")
    return stages


def _check_names(names: Sequence[Any]) -> None:
    if not names:
        raise InputError("[stages] is empty. Add a table [stages.NAME] for each stage.")
    taken = {START, EVALS, DATA, COMMON_EVAL}
    for name in names:
        if not (isinstance(name, str) and STAGE_NAME.fullmatch(name)) or name.lower() in taken:
            raise InputError(
                f"stages.{name}: a stage's name is its folder's, so it is letters, digits, - and "
                f"_, and in any letter case is none of: {', '.join(sorted(taken))}."
            )
        taken.add(name.lower())


def _without_start(layer: Mapping[str, Any], start: Table) -> Table:
    """A layer's shared tables, with the first model's name and revision moved to `start`."""
    shared = _without(layer, STAGES, COMMON_EVAL)
    if isinstance(model := shared.get("model"), Mapping):
        if "name" in model:
            start.pop("revision", None)
        start |= {key: model[key] for key in ("name", "revision") if key in model}
        shared["model"] = _without(model, "name", "revision")
    return shared


def _common_eval(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> Table | None:
    """`[common_eval]`. Overrides for all stages apply to it too, but for those of `[env]`."""
    own, changed = table.get(COMMON_EVAL, {}), overrides.get(COMMON_EVAL, {})
    if not all(isinstance(each, bool | Mapping) for each in (own, changed)):
        raise InputError("common_eval is a table of a recipe's keys, or false.")
    if changed is False or (own is False and not changed):
        return None
    own, changed = (each if isinstance(each, Mapping) else {} for each in (own, changed))
    for_all = {key: overrides[key] for key in own if key in overrides and key != "env"}
    return merge(merge(own, for_all), changed)


def _stage(name: str, table: Table, previous: str) -> RecipeStage:
    own = validate({key: table[key] for key in _OwnKeys.model_fields if key in table}, _OwnKeys)
    table = {"env": {}, "model": {}} | _without(table, *_OwnKeys.model_fields)
    if isinstance(model := table["model"], Mapping) and not model.keys() & {"name", "script"}:
        if "revision" in model:
            raise InputError("model.revision needs a model.name beside it.")
        table["model"] = {**model, "name": PREFIX + previous}
    stage = RecipeStage(name, table, own.trains, own.episodes)
    if not stage.trains and stage.settings.algorithm.is_offline:
        raise InputError(
            f"With trains = false a stage plays episodes, which {stage.settings.algorithm.name} "
            "does not. Leave algorithm.name out."
        )
    return stage


def _check_references(stage: RecipeStage, earlier: Mapping[str, RecipeStage]) -> None:
    recipe = stage.settings

    def check(key: str, name: str, which: str) -> None:
        said = f"{key} = '{PREFIX}{name}{which}'"
        if name != START and name not in earlier:
            raise InputError(f"{said} names no earlier stage. {suggest(name, [START, *earlier])}")
        source = earlier.get(name)
        if key.endswith(".eval_data"):
            raise InputError(f"{said}: a stage's episodes are for training. Use env.eval_fraction.")
        if is_data_key(key):
            if which or not source or source.settings.algorithm.is_offline:
                raise InputError(
                    f"{said} must name a whole stage that plays episodes. One with trains = false "
                    "plays them with the model so far."
                )
            if not recipe.algorithm.is_offline:
                raise InputError(f"{said} gives examples, and {recipe.algorithm.name} takes tasks.")
        elif source and not source.trains:
            raise InputError(f"{said} needs weights, and that stage has trains = false.")
        elif which and not source:
            raise InputError(f"{said}: the first model has no checkpoints.")
        elif source and which:
            _check_checkpoint(said, which[1:].partition(":")[0], source.settings.steps)
        is_reward_model = source is not None and source.settings.algorithm.classifies
        is_policy = key == "model.name" and not recipe.algorithm.classifies
        if is_reward_model and (is_policy or key.startswith("policies.")):
            raise InputError(
                f"{said} is a reward model, which cannot be a policy. Name it in "
                "[env.reward_models.NAME]."
            )
        if not is_reward_model and re.search(r"\.reward_models\.[^.]+\.name$", key):
            raise InputError(f"{said} must name a stage with algorithm.name = 'reward'.")

    replaced(stage.table, check)
    names: list[str | None] = [model.name for model in recipe.models.values()]
    for env in recipe.env.each():
        names += [env.data, env.eval_data, *(model.name for model in env.reward_models.values())]
    for name in map(str, names):
        if name.lower().startswith(PREFIX) and not REFERENCE.fullmatch(name):
            raise InputError(f"{name!r} names no stage. Write {PREFIX}NAME, or {PREFIX}NAME@best.")
    if stage.episodes != EpisodesConfig() and not stage.draws:
        raise InputError(f"[episodes] has no effect unless env.data is '{PREFIX}NAME'.")
    if stage.episodes.min_margin and recipe.algorithm.learns_from == "chats":
        raise InputError("episodes.min_margin is for pairs, and sft takes single episodes.")


def _check_checkpoint(said: str, which: str, steps: int) -> None:
    if which not in ("", "best", "last") and not (which.isdecimal() and 0 < int(which) <= steps):
        raise InputError(f"{said}: a checkpoint is best, last or a step from 1 to {steps}.")
