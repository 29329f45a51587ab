"""The walk over the recipe keys that name a path or code."""

from pathlib import Path

from etude.core.settings import Refers
from etude.envs.config import OneEnv
from etude.runs.references import rewrite
from etude.training.config import Recipe
from etude.training.recipe import anchored


def test_each_kind_of_key_is_resolved_against_the_recipes_folder(tmp_path):
    (tmp_path / "local").mkdir()
    part = {"name": "env.py:Env", "data": "owner/set", "eval_data": "held.csv"}
    part |= {"functions": ["r.py:f", "json:loads"], "mcp": {"tools": {"command": ["serve"]}}}
    table = {
        "model": {"name": "local", "chat_template": Path("chat.jinja")},
        "policies": {"hub": {"name": "owner/model"}, "api": {"name": "local", "base_url": "u"}},
        "env": {"name": "mix", "parts": {"a": part}},
        "algorithm": {"advantage": "grpo", "loss": "loss.py:f"},
        "cluster": {"files": ["notes"]},
        "sandbox": "not a table",
    }
    found = anchored(table, tmp_path)
    assert found["env"]["parts"]["a"] == {
        "name": f"{tmp_path}/env.py:Env",
        "data": "owner/set",
        "eval_data": f"{tmp_path}/held.csv",
        "functions": [f"{tmp_path}/r.py:f", "json:loads"],
        "mcp": {"tools": {"command": ["serve"], "cwd": str(tmp_path)}},
    }
    assert found["model"] == {
        "name": f"{tmp_path}/local",
        "chat_template": f"{tmp_path}/chat.jinja",
    }
    assert found["algorithm"] == {"advantage": "grpo", "loss": f"{tmp_path}/loss.py:f"}
    assert found["cluster"] == {"files": [f"{tmp_path}/notes"]}
    assert (found["policies"], found["sandbox"]) == (table["policies"], table["sandbox"])
    assert "cwd" not in part["mcp"]["tools"]


def test_validated_settings_are_rewritten_as_tables_are():
    def upper_files(reference):
        return reference.value.upper() if reference.kind is Refers.FILE else reference.value

    config = OneEnv(name="qa", skills={"library": "lib"}, level=[1])
    changed = rewrite(config, OneEnv, upper_files)
    assert (changed.name, changed.skills.library, changed.level) == ("qa", "LIB", [1])
    keys = []
    rewrite({"env": config}, Recipe, lambda reference: keys.append(reference.key))
    assert keys == ["env.name", "env.skills.library", "env.skills.embedding", "env.level"]
