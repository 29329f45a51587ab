"""What was released keeps working, and what it stored keeps opening."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from sqlalchemy import select

import etude
from etude import control
from etude.dashboard.index import Filter
from etude.dashboard.pages import Memory, Pages
from etude.dashboard.shelf import Shelf
from etude.runs.recipes import validate
from etude.service.schemas import JobSpec, Rights
from etude.service.store.database import Database
from etude.service.store.tables import Job, User
from etude.training.config import Recipe
from tests.released.store import PLACE, moved
from tests.released.surface import PINNED, surface
from tests.tiny import stock


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    moved(root := shutil.copytree(request.param, tmp_path / "stored"), PLACE, root)
    return root


def test_the_public_surface_is_what_was_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), surface()
    assert sorted(pinned - found) == [], "programs rely on these"
    assert sorted(found - pinned) == [], "pin these with python -m tests.released.surface"


def test_a_run_is_read_shown_exported_and_carried_on(stored):
    run = etude.Run(stored / "run")
    before = run.metrics
    assert [row["step"] for row in before + run.evals] == [1, 2, 0, 2]
    pages = Pages(Shelf.under(stored), Memory())
    pages.memory.index(pages.shelf.run("run")).refresh(None)
    assert pages.run("run")["notes"] == [] and len(pages.episodes("run", Filter())["rows"]) == 8
    assert pages.group("run", 2, False, 0)["episodes"] == len(run.episodes(2)) == 2
    assert stock(run.export(stored / "exported")).config.hidden_size == 8
    etude.train(run.path / "recipe.toml", steps=3, quiet=True)
    assert run.metrics[:2] == before and run.metrics[2]["logprob_gap"] < 1e-4


def test_a_control_run_acts_as_it_did_and_carries_on(stored):
    run = control.Run(stored / "control")
    assert control.evaluate(run)["reward"] == run.evals[-1]["reward"]
    assert run.policy().act(torch.zeros(1, 4)).shape == (1,)
    assert len(control.train(run.path / "recipe.toml", steps=3, quiet=True).metrics) == 3


def test_a_skill_library_has_its_history(stored):
    skills = etude.Skills(stored / "skills")
    assert skills.get("tea").content == "Boil fresh water."
    skills.undo(2)
    assert skills.get("tea").content == "Boil water."


def test_a_services_database_opens_whole(stored):
    with closing(sqlite3.connect(stored / "service.db")) as old:
        old.executescript((stored / "service.sql").read_text())
    with Database(stored).session() as session:
        (job,) = session.scalars(select(Job))
        spec, rights = JobSpec(**job.spec), Rights(**session.get(User, "reader").rights)
    assert (spec.name, job.state, job.result["tasks"]) == ("first", "finished", 2)
    assert validate(spec.recipe, Recipe).algorithm.entropy_weight == 0.1
    assert (rights.share, rights.max_jobs) == (2, 5)
