"""The manual's examples run, on a tiny model in place of the real one."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

import etude
from tests.manual import MODEL, Manual, evaluate_example
from tests.service.running import Running

ROOT = Path(__file__).parents[1]
MANUAL = Manual(ROOT)


@pytest.fixture
def checkout(tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny(), tmp_path / MODEL)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_reference_is_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]():
        assert path.read_text() == text


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/control.md"])
def test_a_script(checkout, page):
    MANUAL.run_script(page)


def test_the_readmes_commands_and_then_the_tutorial(checkout, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(checkout / "cache"))
    MANUAL.follow_the_readme_and_the_tutorial()


@pytest.mark.slow
def test_the_experiments(checkout):
    (checkout / "xquad.toml").write_text(*MANUAL.blocks("docs/experiments.md", "toml"))
    for name in ("train", "test"):
        (checkout / f"{name}.jsonl").write_text(f'{{"prompt": "Why {name}?", "answer": "So."}}\n')
    MANUAL.run_commands("docs/experiments.md")
    assert (checkout / "runs/lr/sweep.csv").read_text("utf-8").count("\n") == 3


def test_each_recipe_that_is_shown_is_valid():
    MANUAL.check_recipes()


def test_each_link_leads_somewhere():
    for page in MANUAL.pages():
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
    with Running(checkout / "data", f"models={MODEL}={checkout / MODEL}") as service:
        monkeypatch.setenv("ETUDE_URL", service.url)
        monkeypatch.setenv("ETUDE_API_KEY", service.key)
        monkeypatch.setenv("XDG_STATE_HOME", str(checkout / "state"))
        MANUAL.use_the_service()


def test_the_example_of_ones_own_algorithm(checkout):
    MANUAL.train_with_its_algorithm()


def test_the_examples_folder(checkout):
    assert len(runpy.run_path("examples/own_reward.py")["run"].metrics) == 10
    assert etude.train("examples/capitals.toml", steps=1).evals


@pytest.mark.parametrize(
    "script",
    [
        script
        for page in ("environments", "sandbox", "agents", "images")
        for script in MANUAL.blocks(f"docs/{page}.md")
    ],
    ids=lambda s: s.split()[3],
)
def test_an_environment(checkout, script, tiny, isolation):
    if "sandbox" in script:
        isolation()
    evaluate_example(script, tiny)
