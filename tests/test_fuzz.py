"""Etude's own parsers. Any input gives a result or a clear error, never a traceback."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

import etude
from etude.chat.thinking import split_thinking
from etude.chat.tool_parsers import KNOWN_PARSERS
from etude.control import recipe as control
from etude.control.config import ControlRecipe
from etude.data.chats import ChatColumns
from etude.data.columns import Columns
from etude.data.tasks import fingerprint
from etude.envs.workload import read_tasks
from etude.runs.recipes import fixed_settings, parse_overrides, to_toml
from etude.skills.skill import BadEdit, Skill
from etude.training.config import Recipe
from etude.training.recipe import load_recipe

SIGNS = [*"\n\r\t ,;:=\"'\\[]{}#-.\0\ufeff", "1", "1e999", "nan", "null", "true", "é"]
WORDS = ["prompt", "answer", "messages", "role", "content", "user", "assistant", "id", "image"]
WORDS += ["tool_calls", "function", "name", "arguments", "history", "tools", "system", "type"]
WORDS += ["text", "data", "from", "value", "function_call", "weight", "url", "completion"]


def soup(*words):
    return st.lists(st.sampled_from([*SIGNS, *words]) | st.text(max_size=2), max_size=25).map(
        "".join
    )


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | soup(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4)
    ),
    max_leaves=10,
)
EXTRAS = st.dictionaries(st.sampled_from(WORDS), VALUES, max_size=3)
MESSAGES = st.builds(
    lambda role, more: {"role": role, "content": "Hi."} | more,
    st.sampled_from(["user", "assistant", "system", "tool"]),
    EXTRAS,
)
ROWS = st.builds(
    lambda chat, more: {"prompt": chat} | more, st.lists(MESSAGES, max_size=3) | VALUES, EXTRAS
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read(path):
    for columns in (Columns(), ChatColumns()):
        with suppress(etude.InputError):
            tasks = read_tasks(path, columns)
            assert fingerprint(tasks) == fingerprint(read_tasks(path, columns))
            for message in (m for task in tasks if task.prompt for m in task.messages):
                assert isinstance(message["content"], str)


@given(
    st.sampled_from(["csv", "tsv", "jsonl", "json", "txt", "xlsx", "parquet"]),
    st.sampled_from(["", "prompt,answer\n", '{"prompt": ']),
    soup(*WORDS, "sep=;\n", "PK\3\4", "PAR1"),
    st.sampled_from(["utf-8", "utf-16", "utf-16-le", "cp1252"]),
    st.binary(max_size=3),
)
def test_a_task_file(folder, ending, opening, text, encoding, tail):
    (path := folder / f"tasks.{ending}").write_bytes(
        (opening + text).encode(encoding, "replace") + tail
    )
    read(path)


@given(st.lists(ROWS, min_size=1, max_size=2))
def test_rows_of_any_shape(folder, rows):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    read(path)


@pytest.mark.parametrize(
    ("settings", "load", "name"),
    [(Recipe, load_recipe, "calculator"), (ControlRecipe, control.load_recipe, "cartpole")],
    ids=["language", "control"],
)
@given(st.data())
def test_overrides(settings, load, name, data):
    keys = [*fixed_settings(load(name, {})), *settings.model_fields, "policies.a.name", "env.data"]
    keys += [
        "env.parts.a",
        "env.parts.a.name",
        "roles.a",
        "env.columns.prompt",
        "env.mcp.a",
        "eval.env",
    ]
    key = st.builds(str.__add__, st.sampled_from(keys), st.sampled_from(["", "", "", ".x"]))
    value = soup("inf", "none", "a.py:b", "{a=1}", "[1]", "2024-01-01", "~", "\udcff", "sft", "mix")
    value |= st.sampled_from(
        ["0", "-1", "2", "true", "none", "[]", "{}", "[[1]]", "{a=1}", "9" * 30]
    )
    overrides = data.draw(st.lists(st.builds("{}={}".format, key, value), min_size=1, max_size=3))
    with suppress(etude.InputError):
        assert to_toml(load(name, parse_overrides(overrides, settings))).encode()


TAGS = [
    "<tool_call>",
    "</tool_call>",
    '{"name": "f", "arguments": ',
    '{"name": "f", "parameters": ',
    "f",
]
TAGS += [
    "<arg_key>a</arg_key><arg_value>",
    "</arg_value>",
    "<function=f>",
    "<parameter=a>",
    "</parameter>",
]
TAGS += ["<|python_tag|>", "<|message|>", " to=functions.f", "<|end|>", "[TOOL_CALLS]", "[ARGS]"]
TAGS += ["<think>", "</think>", "<|channel|>", "[" * 2000, "9" * 5000, '"\\ud800"', "{}", '{"a": ']
SCHEMAS = [
    {},
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "integer"}]},
    {"$ref": "#/x"},
    True,
]


@given(soup(*TAGS, *TAGS), st.sampled_from(SCHEMAS))
def test_tool_calls(reply, schema):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}}}}]
    assert all(isinstance(part, str) for part in split_thinking(reply))
    for own in KNOWN_PARSERS:
        text, calls = own.read(reply, tools)
        assert isinstance(text, str)
        for call in calls:
            assert isinstance(call.name, str) and isinstance(call.arguments, dict)
            json.dumps(call.arguments, allow_nan=False, ensure_ascii=False).encode()


YAML = [
    "description: ",
    "name: a\n",
    "---\n",
    "...\n",
    "&a ",
    "*a",
    "!!binary ",
    "!x ",
    ">\n ",
    "? ",
    "<<: ",
]


@given(soup(*YAML, *YAML, "2024-13-45", "[" * 900), soup(*YAML), soup(*YAML))
def test_a_skill_file(head, content, description):
    try:
        skill = Skill.read("a", f"---\n{head}\n---\nText.")
    except ValueError:
        skill = Skill.new("a", "Text.")
    assert isinstance(skill.description, str)
    with suppress(BadEdit):
        changed = skill.changed(content, description)
        assert changed.description.split() == description.split()
