"""An environment with its training and evaluation tasks. No model is needed for this."""

import logging
import os
from dataclasses import dataclass

from etude.core.env import Env
from etude.core.errors import InputError
from etude.core.task import Task
from etude.data.columns import Columns
from etude.data.sources import Data, open_splits
from etude.data.tasks import hold_out, question, to_tasks
from etude.envs.config import EnvConfig
from etude.envs.registry import Definition, Environment, load_environment
from etude.rollout.calls import locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Given:
    """Objects from Python, which stand in for the names in `[env]`."""

    env: Definition | None = None
    data: Data | None = None
    eval_data: Data | None = None


@dataclass(frozen=True)
class Workload:
    env: Environment
    train: list[Task]
    eval: list[Task]


def load_workload(config: EnvConfig, given: Given | None = None) -> Workload:
    given = given or Given()
    env = load_environment(config, given.env)
    columns = columns_for(env, config)
    data = config.data if given.data is None else given.data
    eval_data = config.eval_data if given.eval_data is None else given.eval_data
    rows, held_rows = open_splits(_generated(env) if data is None else data, columns.header_words())
    train = to_tasks(rows, columns, _label(data))
    if config.eval_fraction:
        return Workload(env, *hold_out(train, config.eval_fraction))
    if eval_data is not None:
        whole, held_rows = open_splits(eval_data, columns.header_words())
        held_rows = whole if held_rows is None else held_rows
    held = [] if held_rows is None else to_tasks(held_rows, columns, _label(eval_data, data))
    if shared := len(set(map(question, held)).intersection(map(question, train if held else ()))):
        log.warning("%d of the %d evaluation prompts are also trained on.", shared, len(held))
    return Workload(env, train, held)


def read_tasks(data: Data, columns: Columns) -> list[Task]:
    """One source's tasks, or those of its training split."""
    return to_tasks(open_splits(data, columns.header_words())[0], columns, _label(data))


def columns_for(env: Environment, config: EnvConfig) -> Columns:
    prompt = ["prompt"] if env.cls.reset is Env.reset else []
    return Columns({str(k): v for k, v in config.columns.items()}, [*prompt, *env.cls.requires])


def _generated(env: Environment) -> Data:
    if env.cls.tasks is Env.tasks:
        raise InputError(
            "This environment makes no tasks of its own. Name a task file in env.data."
        )
    try:
        splits = {split: list(env.make().tasks(split)) for split in ("train", "eval")}
    except Exception as error:
        raise InputError(f"The environment could not make its tasks: {locate(error)}") from error
    return splits if splits["eval"] else splits["train"]  # type: ignore[return-value]


def _label(*sources: Data | None) -> str:
    data = next((source for source in sources if source is not None), None)
    return str(data) if isinstance(data, str | os.PathLike) else "the data"
