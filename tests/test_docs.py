"""The manual's examples run, on a tiny model in place of the real one."""

import re
import runpy
import shutil
import tomllib
from pathlib import Path

import pytest

import etude
from etude.cli.main import app
from etude.runs.recipes import merge, validate
from etude.training.config import Recipe
from etude.training.stages import is_staged, split_stages
from tests.service.running import Running

ROOT = Path(__file__).parents[1]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.fixture
def checkout(tiny, tmp_path, monkeypatch):
    """A local folder wins over the hub model of the same name."""
    shutil.copytree(tiny(), tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_reference_is_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]():
        assert path.read_text() == text


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_a_script(checkout, page):
    (script,) = examples(page)
    exec(script, {"__name__": "example"})
    assert (checkout / "my-model/model.safetensors").exists()


def run_commands(text):
    for command in re.findall(r"^etude ([^#\n]*)", text, re.M):
        assert not app(re.sub(r"steps=\d+", "steps=1", command).split(), standalone_mode=False)


def test_the_readmes_commands_and_then_the_tutorial(checkout, monkeypatch):
    run_commands((ROOT / "README.md").read_text())
    assert (checkout / "capitals-model/model.safetensors").exists()
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, content in re.findall(r"as `([\w.]+)`[^`]*```\w+\n(.*?)```", text, re.S):
        (checkout / name).write_text(content)
    monkeypatch.setenv("XDG_CACHE_HOME", str(checkout / "cache"))
    run_commands(text)
    assert (checkout / "brief-model/model.safetensors").exists()
    assert etude.Run("runs/atlas").metrics[0]["unscored"] == 0


@pytest.mark.slow
def test_the_experiments(checkout):
    text = (ROOT / "docs/experiments.md").read_text()
    (checkout / "xquad.toml").write_text(*re.findall(r"```toml\n(.*?)```", text, re.S))
    for name in ("train", "test"):
        (checkout / f"{name}.jsonl").write_text(f'{{"prompt": "Why {name}?", "answer": "So."}}\n')
    run_commands(text.replace("seed=1,2,3", "seed=1"))
    assert (checkout / "runs/lr/sweep.csv").read_text("utf-8").count("\n") == 3


def test_each_recipe_that_is_shown_is_valid():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    tables = map(tomllib.loads, re.findall(r"```toml\n(.*?)```", text, re.S))
    recipes = [merge({"env": {"name": "chat"}}, t) for t in tables if "project" not in t]
    checked = [split_stages(r, {}) if is_staged(r) else validate(r, Recipe) for r in recipes]
    assert len(checked) > 10


def test_each_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, path, anchor)


def test_the_contents_name_every_page():
    contents = (ROOT / "docs/README.md").read_text()
    missing = [page.name for page in ROOT.glob("docs/*.md") if f"({page.name})" not in contents]
    assert missing == ["README.md"]


def test_the_services_examples(checkout, monkeypatch):
    name, found = "HuggingFaceTB/SmolLM2-135M-Instruct", {}
    with Running(checkout / "data", f"models={name}={checkout / name}") as service:
        monkeypatch.setenv("ETUDE_URL", service.url)
        monkeypatch.setenv("ETUDE_API_KEY", service.key)
        monkeypatch.setenv("XDG_STATE_HOME", str(checkout / "state"))
        for script in examples("docs/service.md") + examples("docs/apis.md"):
            exec(script, found)
    assert len(found["run"].metrics) == 2 and found["reply"].usage.completion_tokens


def test_the_control_example(checkout):
    exec(*examples("docs/control.md"), {"__name__": "example"})
    assert (checkout / "parity.onnx").exists()


def test_the_example_with_images(tiny, checkout):
    (checkout / "own.py").write_text(*examples("docs/images.md"))
    settings = {"data": [{"answer": "red"}], "rollout": {"max_tokens": 3}, "quiet": True}
    assert etude.evaluate(model=tiny("idefics3"), env="own.py:Swatch", **settings)["unscored"] == 0


def test_the_example_of_ones_own_algorithm(checkout):
    (checkout / "own.py").write_text(examples("docs/algorithms.md")[0])
    run = etude.train(
        env=lambda reply: len(set(reply)),
        data=[{"prompt": "Go."}],
        algorithm={"advantage": "own.py:advantage", "loss": "own.py:loss"},
        rollout={"max_tokens": 9},
        steps=1,
    )
    assert run.metrics[0]["grad_norm"] > 0


def test_the_examples_folder(checkout):
    assert len(runpy.run_path("examples/own_reward.py")["run"].metrics) == 10
    assert etude.train("examples/capitals.toml", steps=1).evals


@pytest.mark.parametrize(
    "script",
    examples("docs/environments.md") + examples("docs/sandbox.md") + examples("docs/agents.md"),
    ids=lambda s: s.split()[3],
)
def test_an_environment(checkout, script, isolation):
    if "sandbox" in script:
        isolation()
    (checkout / "own.py").write_text(script)
    name = re.findall(r"^(?:async def |def |class )?(\w+)(?:\(| =)", script, re.M)[-1]
    data = [{"prompt": "Go.", "answer": "3"}]
    result = etude.evaluate(env=f"own.py:{name}", data=data, rollout={"max_tokens": 3}, quiet=True)
    assert result["unscored"] == 0 and result["turns"] >= 1
