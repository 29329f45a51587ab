"""The recipes of SkillOS's size, which `etude plan` must fit on the paper's 16 H100s."""

import json

import pytest

from etude.cli.main import app
from etude.training.recipe import load_recipe
from tests.cluster.real_configs import write_configs


@pytest.mark.slow
@pytest.mark.parametrize("task", ["alfworld", "webshop", "math"])
def test_a_recipe_has_the_layout_that_the_plan_gives(task, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_configs(tmp_path))
    app(["plan", f"skills-{task}-8b", "--gpus", "16xH100", "--json"], standalone_mode=False)
    keys = json.loads(capsys.readouterr().out)["keys"]
    assert not [key for key in keys if key.startswith(("cluster.", "sampler.", "model."))]
    assert load_recipe(f"skills-{task}-8b", {}).cluster.learners == 16
