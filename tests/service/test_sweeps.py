"""What a service lets go of, so that it does not grow for ever."""

import asyncio
import time

import pytest

from etude.dashboard.registry import RunLocation
from etude.model.source import Source
from etude.service.config import ServiceConfig
from etude.service.errors import Refusal
from etude.service.models.requests import id_of
from etude.service.state import Service
from etude.service.store.tables import Session
from etude.service.tinker.bodies import Weights


@pytest.fixture
def parts(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    service = Service(tmp_path, ServiceConfig(models=[f"tiny={tiny()}"]))
    service.accounts.admin_key()
    yield service
    service.home.sockets.close()


def test_samplers_go_a_day_after_their_session_was_heard_from(parts):
    library, weights = parts.library, Weights(base_model="tiny")
    old, new = (library.open("admin", {}) for _ in "ab")
    gone, kept = (library.add_sampler("admin", session, 0, weights) for session in (old, new))
    library.finish("admin", new)
    with parts.database.session() as db:
        db.get(Session, old).seen = time.time() - 25 * 3600
    asyncio.run(parts.training.sweep())
    assert library.sampler("admin", kept) == weights
    with pytest.raises(Refusal):
        library.sampler("admin", gone)


def test_an_unloaded_checkpoints_folder_goes(parts, monkeypatch):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(parts.fleet.call(Source("/own"), "admin", "any"), 0.01))
    (folder := parts.home.model(id_of(Source("/own")))).mkdir(parents=True)
    parts.fleet.sweep()
    assert folder.exists()
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
    parts.fleet.sweep()
    assert not folder.exists()


def test_the_dashboard_lets_go_of_idle_runs_and_of_a_deleted_ones_words(parts, tmp_path):
    memory, place = parts.memory, RunLocation(tmp_path / "run", tmp_path / "run", "run")
    logs = memory.logs(place)
    memory.sweep()
    assert memory.logs(place) is logs
    memory.sweep()
    memory.sweep()
    assert memory.logs(place) is not logs
    memory.index(place).refresh(None)
    assert list(tmp_path.glob("cache/**/*.sqlite"))
    memory.forget(place.path)
    assert not list(tmp_path.glob("cache/**/*.sqlite*"))
