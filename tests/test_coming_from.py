"""Each of Etude's keys and each of TRL's in docs/coming-from.md exists."""

import inspect
import re
import tomllib
import typing
import warnings
from pathlib import Path

import pytest

from etude.envs.adapters.trl_environment import TRLEnvironment
from etude.runs.recipes import merge, validate
from etude.training.config import Recipe

PAGE = (Path(__file__).parents[1] / "docs/coming-from.md").read_text()
TABLES = [
    [row.split(" | ") for row in re.findall(r"^\| (.*) \|$", table, re.M)]
    for table in re.findall(r"(?:^\|.*\n)+", PAGE, re.M)
]


def names_in(cell):
    return re.findall(r"`(\w[\w.]*)(?: ?=[^`]*)?`", re.sub(r"`etude [^`]*`", "", cell))


def is_key(key):
    if key.removeprefix("env.") in inspect.signature(TRLEnvironment).parameters:
        return True
    table, parts = Recipe, iter(key.split("."))
    for part in parts:
        if part not in getattr(table, "model_fields", ()):
            return False
        table = table.model_fields[part].annotation
        if typing.get_origin(table) is dict and next(parts, None):  # any name may follow
            table = typing.get_args(table)[1]
    return True


def test_each_of_etudes_keys_exists():
    keys = {key for table in TABLES for _, ours in table for key in names_in(ours)}
    keys.discard("env.id")  # the skyrl adapter's own
    assert len(keys) > 80 and not is_key("optimizer.rate")
    assert [key for key in keys if not is_key(key)] == []


def test_each_algorithm_that_is_named_is_one():
    settings = re.findall(r'`(algorithm\.name = "[^"]+")`', PAGE)
    tables = [merge({"env": {"name": "chat"}}, tomllib.loads(text)) for text in settings]
    for table in tables:
        distils = table["algorithm"]["name"] == "distill"
        validate(table | ({"policies": {"teacher": {"name": "big"}}} if distils else {}), Recipe)
    assert len(tables) > 10


@pytest.mark.slow
def test_each_of_trls_keys_exists():
    with warnings.catch_warnings(action="ignore"):
        import trl
        from transformers import TrainingArguments
        from trl.experimental.sdft import SDFTConfig

    others = {"TrainingArguments": TrainingArguments, "SDFTConfig": SDFTConfig}
    tables = {table[0][0].strip("`"): table[1:] for table in TABLES if table[0][0][0] == "`"}
    assert len(tables) == 10
    for name, rows in tables.items():
        known = inspect.signature(others.get(name) or getattr(trl, name)).parameters
        assert [key for theirs, _ in rows for key in names_in(theirs) if key not in known] == []
