"""What a service lets go of, so that it does not grow for ever."""

import asyncio
import time

import pytest

from etude.dashboard.registry import RunLocation
from etude.model.source import Source
from etude.service.config import ServiceConfig
from etude.service.errors import HttpError
from etude.service.models.manager import model_id
from etude.service.state import Service
from etude.service.store.tables import SessionRow
from etude.service.tinker.bodies import WeightsRef


@pytest.fixture
def state(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    service = Service(tmp_path, ServiceConfig(models=[f"tiny={tiny()}"]))
    service.accounts.new_admin_key()
    yield service
    service.data_dir.sockets.close()


def test_samplers_go_a_day_after_their_session_was_heard_from(state):
    store, weights = state.tinker, WeightsRef(base_model="tiny")
    old, new = (store.add_session("admin", {}) for _ in "ab")
    gone, kept = (store.add_sampler("admin", session, 0, weights) for session in (old, new))
    store.finish_session("admin", new)
    with state.database.session() as db:
        db.get(SessionRow, old).seen = time.time() - 25 * 3600
    asyncio.run(state.training.sweep())
    assert store.sampler("admin", kept) == weights
    with pytest.raises(HttpError):
        store.sampler("admin", gone)


def test_an_unloaded_checkpoints_folder_goes(state, monkeypatch):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(state.models.call(Source("/own"), "admin", "any"), 0.01))
    (folder := state.data_dir.model(model_id(Source("/own")))).mkdir(parents=True)
    state.models.sweep()
    assert folder.exists()
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 3600)
    state.models.sweep()
    assert not folder.exists()


def test_the_dashboard_lets_go_of_idle_runs_and_of_a_deleted_ones_words(state, tmp_path):
    cache, place = state.page_cache, RunLocation(tmp_path / "run", tmp_path / "run", "run")
    logs = cache.logs(place)
    cache.sweep()
    assert cache.logs(place) is logs
    cache.sweep()
    cache.sweep()
    assert cache.logs(place) is not logs
    cache.index(place).refresh(None)
    assert list(tmp_path.glob("cache/**/*.sqlite"))
    cache.forget(place.path)
    assert not list(tmp_path.glob("cache/**/*.sqlite*"))
