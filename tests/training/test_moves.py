"""A run knows its model by content, and its files by where they lie beside it."""

import json
import shutil
from pathlib import Path

import pytest

import etude
from tests.tiny import CHATML, save_model

RECIPE = """
[model]
name = "models/base"
lora_rank = 2
chat_template = "chat.jinja"
[env]
name = "reward.py:length"
data = "tasks.jsonl"
eval_data = "tasks.jsonl"
[rollout]
max_tokens = 3
group_size = 2
tasks_per_step = 1
[eval]
every = 0
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The working directory, with a LoRA run of one step."""
    save_model((root := tmp_path / "project") / "models/base")
    (root / "mine.toml").write_text(RECIPE)
    (root / "chat.jinja").write_text(CHATML)
    (root / "reward.py").write_text("def length(reply):\n    return len(reply)\n")
    (root / "tasks.jsonl").write_text('{"prompt": "Go."}\n')
    monkeypatch.chdir(root)
    train(1)
    return root


def train(steps, recipe="mine.toml", **settings):
    return etude.train(recipe, steps=steps, quiet=True, **settings)


def base_of(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]


def test_other_weights_in_the_same_folder_are_refused(project):
    run = etude.Run("runs/mine")
    adapter = run.export("adapter", adapter=True)
    save_model(project / "models/base", seed=1)
    for use in (
        lambda: train(2),
        lambda: run.export("merged"),
        lambda: run.export("again", adapter=True),
        lambda: etude.evaluate("mine.toml", model=run, quiet=True),
        lambda: etude.evaluate("mine.toml", model=adapter, quiet=True),
    ):
        with pytest.raises(etude.InputError, match="models/base holds other weights"):
            use()
    save_model(project / "models/base")
    assert len(train(2).metrics) == 2


@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_project_works_in_another_place(project, tmp_path, monkeypatch, how):
    etude.Run("runs/mine").export("adapter", adapter=True)
    before = etude.evaluate("mine.toml", model="adapter", quiet=True)["reward"]
    monkeypatch.chdir(moved := how(project, tmp_path / "deeper/renamed"))
    if project.exists():
        save_model(project / "models/base", seed=1)
    assert etude.evaluate("mine.toml", model="adapter", quiet=True)["reward"] == before
    assert base_of(etude.Run("runs/mine").export("new", adapter=True)) == f"{moved}/models/base"
    assert len(train(2).metrics) == 2


def test_a_moved_run_carries_on_from_its_own_recipe(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.move(project, tmp_path / "renamed"))
    assert len(train(2, "runs/mine/recipe.toml").metrics) == 2


def test_a_renamed_base_is_known_by_its_weights_and_another_file_is_not(project):
    Path("models/base").rename("other-name")
    with pytest.raises(etude.InputError, match="is missing"):
        etude.Run("runs/mine").export("merged")
    run = train(2, model="other-name")
    assert base_of(run.export("old", checkpoint=1, adapter=True)) == f"{project}/other-name"
    Path("another.jinja").write_text("Hm. " + CHATML)
    with pytest.raises(etude.InputError, match=r"model\.chat_template"):
        train(3, model={"name": "other-name", "chat_template": "another.jinja"})
