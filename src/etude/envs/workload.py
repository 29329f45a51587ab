"""Loads a recipe's environments with their training and evaluation tasks. It needs no model."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from etude.core.env import Env
from etude.core.errors import InputError, locate
from etude.core.task import RowKind, Task
from etude.data.chats import ChatColumns
from etude.data.columns import Columns
from etude.data.draft import EVERY, EnvColumns
from etude.data.preferences import LabelColumns, PairColumns
from etude.data.sources import Data, Use, open_splits
from etude.data.tasks import hold_out, to_tasks
from etude.envs.config import EnvConfig, OneEnv
from etude.envs.overlap import Overlap
from etude.envs.reads import env_columns, reward_models_of
from etude.envs.registry import Definition, Environment, explained, load_environment
from etude.skills.grouping import streams

log = logging.getLogger(__name__)

OFFLINE_COLUMNS: dict[RowKind, type[Columns]] = {
    "chats": ChatColumns,
    "pairs": PairColumns,
    "labels": LabelColumns,
}


@dataclass(frozen=True)
class Overrides:
    """Objects from Python, which stand in for the names in a recipe."""

    env: Definition | None = None
    data: Data | None = None
    eval_data: Data | None = None
    parts: Mapping[str, "Overrides"] = field(default_factory=dict)
    algorithm: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    tasks: tuple[list[Task], list[Task]] | None = None
    """The training and evaluation tasks, if they have already been read."""
    plays: bool = True
    """False if only the tasks are wanted."""

    def of_part(self, name: str | None) -> "Overrides":
        return self if name is None else self.parts.get(name, Overrides())


@dataclass(frozen=True)
class EnvPart:
    """One environment with its tasks: a part of a mix, or the only one."""

    name: str | None
    """The part's name, which is None outside a mix."""
    env: Environment
    train: list[Task]
    eval: list[Task]
    weight: float = 1.0
    system_prompt: str | None = None
    with_repeats: list[Task] | None = None
    """The training tasks as they were read, if some were left out for being evaluation tasks."""


@dataclass(frozen=True)
class Workload:
    """All the environments and tasks of a run."""

    parts: list[EnvPart]

    @cached_property
    def train(self) -> list[Task]:
        return [task for part in self.parts for task in part.train]

    @cached_property
    def eval(self) -> list[Task]:
        return [task for part in self.parts for task in part.eval]

    @cached_property
    def roles(self) -> list[str]:
        return list(dict.fromkeys(role for part in self.parts for role in part.env.cls.roles))

    @property
    def is_duel(self) -> bool:
        """Whether every task is a game between the same two roles."""
        roles = self.roles
        return len(roles) == 2 and all(list(part.env.cls.roles) == roles for part in self.parts)

    def whole(self) -> "Workload":
        """The workload with the training tasks that repeat evaluation tasks put back."""
        return Workload([replace(p, train=p.with_repeats or p.train) for p in self.parts])


def load_workload(
    config: EnvConfig,
    overrides: Overrides | None = None,
    kind: RowKind = "tasks",
    whole: bool = False,
) -> Workload:
    """Load the environments and read their tasks. `kind` says what the rows hold.

    Training tasks that repeat evaluation tasks are left out, unless the `whole` data is wanted.
    """
    overrides = overrides or Overrides()
    loaded = _load_parts(config, overrides, kind)
    parts = []
    for part_config, part in zip(config.each(), loaded.parts, strict=True):
        if not overrides.of_part(part.name).tasks:
            with _naming(part.name):
                if not whole:
                    part = _without_repeats(part, loaded, kind)
                if part.env.wrapped:
                    part = _in_streams(part, part_config)
        parts.append(part)
    return Workload(parts)


def _without_repeats(part: EnvPart, workload: Workload, kind: RowKind) -> EnvPart:
    # A prompt is the same in any part of a mix, while a seed means something only in its own.
    others = [t for other in workload.parts if other is not part for t in other.eval if t.prompt]
    overlap = Overlap(part.env.wrapped or part.env, chats=kind != "tasks")
    unseen = overlap.unseen(part.train, [*part.eval, *others])
    if len(unseen) == len(part.train):
        return part
    where = f" of env.parts.{part.name}" if part.name else ""
    if not unseen:
        log.warning(
            "Every training task%s is an evaluation task, so the score is not on unseen tasks.",
            where,
        )
        return part
    log.warning(
        "%d of the %d training tasks%s are also evaluation tasks, and are left out of training.",
        len(part.train) - len(unseen),
        len(part.train),
        where,
    )
    return replace(part, train=unseen, with_repeats=part.train)


def _in_streams(part: EnvPart, config: OneEnv) -> EnvPart:
    return replace(
        part,
        train=streams(part.train, config.skills),
        eval=streams(part.eval, config.skills),
        with_repeats=part.with_repeats and streams(part.with_repeats, config.skills),
    )


@contextmanager
def _naming(part: str | None) -> Iterator[None]:
    """Add the name of the part of a mix to any InputError."""
    try:
        yield
    except InputError as error:
        if part is None:
            raise
        raise InputError(f"In env.parts.{part}: {error}") from error


def _load_parts(config: EnvConfig, overrides: Overrides, kind: RowKind) -> Workload:
    if not config.parts:
        return Workload([_load_part(None, config, overrides, kind)])
    if overrides.data is not None or overrides.eval_data is not None:
        raise InputError("A mix has no data of its own. Give each part its data.")
    parts = []
    for name, part in config.parts.items():
        with _naming(name):
            parts.append(_load_part(name, part, overrides.of_part(name), kind, part.weight))
    return Workload(parts)


def _load_part(
    name: str | None, config: OneEnv, overrides: Overrides, kind: RowKind, weight: float = 1.0
) -> EnvPart:
    is_played = kind == "tasks"
    if not is_played:  # examples are not scored
        config = config.model_copy(update={"reward_models": {}, "judges": {}})
    env = load_environment(config, overrides.env, overrides.plays)
    if not is_played and env.cls._scores_by_models:
        env = replace(env, cls=type(env.cls.__name__, (env.cls,), {"_scores_by_models": False}))
    elif is_played and (models := reward_models_of(env)):
        versions = [env.version, *sorted({model.version for model in models})]
        env = replace(env, version=", ".join(filter(None, versions)))
    if overrides.tasks:
        return EnvPart(name, env, *overrides.tasks, weight, config.system_prompt)
    if kind != "tasks" and (config.skills.curate or config.skills.library):
        raise InputError(
            "Nothing is played, so [env.skills] does not apply. See `etude skills examples`."
        )
    train, eval_tasks = _load_tasks(env.wrapped or env, config, overrides, kind)
    return EnvPart(name, env, train, eval_tasks, weight, config.system_prompt)


def _load_tasks(
    env: Environment, config: OneEnv, overrides: Overrides, kind: RowKind
) -> tuple[list[Task], list[Task]]:
    data = config.data if overrides.data is None else overrides.data
    if kind == "chats" and data is None:
        raise InputError("sft learns from examples. Name a file of chats or answers in env.data.")
    if kind != "tasks" and data is None:
        raise InputError("This algorithm learns from preferences. Name a file of them in env.data.")
    columns = columns_for(env, config, kind, generated=data is None)
    read = partial(open_splits, words=columns.header_words(), encoding=config.encoding)
    eval_data = config.eval_data if overrides.eval_data is None else overrides.eval_data
    if config.eval_fraction and eval_data is not None:
        raise InputError("Set env.eval_data or env.eval_fraction, not both.")
    use: Use = "train" if config.eval_fraction or eval_data is not None else "both"
    rows, eval_rows = read(_generated(env) if data is None else data, use=use)
    train = to_tasks(rows, columns, _label(data))
    if config.eval_fraction:
        return hold_out(train, config.eval_fraction)
    if eval_data is not None:
        all_rows, eval_rows = read(eval_data, use="eval")
        eval_rows = all_rows if eval_rows is None else eval_rows
    eval_tasks = [] if eval_rows is None else to_tasks(eval_rows, columns, _label(eval_data, data))
    return train, eval_tasks


def validate_tasks(part: EnvPart) -> None:
    """Also loads the reward models: a wrong one is refused now, and a card is divided after."""
    if part.env.cls.validate is not Env.validate and (part.train or part.eval):
        with explained(f"env.parts.{part.name}" if part.name else "The environment"):
            part.env.make().validate([*part.train, *part.eval])
    with _naming(part.name):
        part.env.loaded[:] = [model.load() for model in reward_models_of(part.env)]


def read_tasks(data: Data, columns: Columns, encoding: str | None = None) -> list[Task]:
    """One source's tasks, or those of its training split."""
    rows, _ = open_splits(data, columns.header_words(), encoding, use="train")
    return to_tasks(rows, columns, _label(data))


def columns_for(
    env: Environment, config: OneEnv, kind: RowKind = "tasks", generated: bool = False
) -> Columns:
    """How to read a row as a task. In `generated` rows, the environment handles every column."""
    named = {str(field): name for field, name in config.columns.items()}
    handled = EnvColumns(frozenset([EVERY])) if generated else env_columns(env)
    if kind != "tasks":
        return OFFLINE_COLUMNS[kind](named, (), env.cls.column_names, handled)
    prompt = ["prompt"] if env.cls.reset is Env.reset and env.cls.play is Env.play else []
    return Columns(named, [*prompt, *env.cls.requires], env.cls.column_names, handled)


def _generated(env: Environment) -> Data:
    if env.cls.tasks is Env.tasks:
        raise InputError(
            "This environment makes no tasks of its own. Name a task file in env.data."
        )
    try:
        splits = {split: list(env.make().tasks(split)) for split in ("train", "eval")}
    except InputError:
        raise
    except Exception as error:
        cause = str(error) if type(error) is ValueError else locate(error)
        raise InputError(f"The environment could not make its tasks: {cause}") from error
    return splits if splits["eval"] else splits["train"]  # type: ignore[return-value]


def _label(*sources: Data | None) -> str:
    data = next((source for source in sources if source is not None), None)
    return str(data) if isinstance(data, str | os.PathLike) else "the data"
