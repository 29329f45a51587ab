"""What was released keeps working, and what it stored keeps opening."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import tinker
import torch

import etude
from etude import control
from etude.dashboard.filters import Filter
from etude.dashboard.pages import PageCache, Pages
from etude.dashboard.registry import RunRegistry
from tests.released.store import KEY, PLACE, adapting, moved, settings
from tests.released.surface import PINNED, surface
from tests.service.running import Running, until
from tests.service.test_tinker import logprobs_of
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
    pages = Pages(RunRegistry.under(stored), PageCache())
    pages.cache.index(pages.registry.run("run")).refresh(None)
    assert pages.run("run")["notes"] == [] and len(pages.episodes("run", Filter())["rows"]) == 8
    assert pages.group("run", 2, False, 0)["episodes"] == len(run.episodes(2)) == 2
    assert stock(run.export(stored / "exported")).config.hidden_size == 8
    etude.train(model=stored / "model", out=run.path, **settings(stored) | {"steps": 3})
    assert run.metrics[:2] == before and run.metrics[2]["logprob_gap"] < 1e-4


def test_a_stopped_adapter_carries_on_with_the_episodes_that_it_had(stored):
    shutil.rmtree(stored / "run/checkpoints")
    pending = (stored / "adapted/pending/step-000002.jsonl").read_text()
    run = etude.train(**adapting(stored))
    assert [row["step"] for row in run.metrics] == [1, 2, 3]
    assert all(str(e["turns"][0]["logprobs"][0]) in pending for e in run.episodes(2))
    assert stock(run.export(stored / "exported")).config.hidden_size == 8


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


def test_a_service_has_its_users_jobs_and_checkpoints(stored, monkeypatch):
    with closing(sqlite3.connect(stored / "service/service.db")) as old:
        old.executescript((stored / "service.sql").read_text())
    with Running(stored / "service", f"models=tiny={stored / 'model'}") as service:
        client = etude.Client(service.url, KEY)
        paused, first = client.jobs()
        assert (first["name"], first["state"], first["result"]["tasks"]) == ("first", "finished", 2)
        with service.http(KEY) as admin:
            reader = admin.get("/api/users").json()["reader"]
        assert (reader["share"], reader["max_jobs"]) == (2, 5)
        before = service.run_of(job := client.job(paused["id"])).metrics
        job.resume()
        until(lambda: job.status()["step"] > len(before) > 0)
        assert service.run_of(job).metrics[: len(before)] == before
        job.cancel()
        monkeypatch.setenv("TINKER_BASE_URL", service.url)
        monkeypatch.setenv("TINKER_TELEMETRY", "0")
        path, logprobs = json.loads((stored / "tinker.json").read_text())
        session = tinker.ServiceClient(base_url=service.url, api_key=KEY)
        training = session.create_training_client_from_state_with_optimizer(path).result()
        assert logprobs_of(training) == [pytest.approx(own, abs=1e-4) for own in logprobs]
