import pytest

from etude.service.client import job
from tests.envs.in_process import cli_in_process  # noqa: F401
from tests.service.running import Running


def pytest_itemcollected(item):
    """One service serves them all."""
    if "service" in item.fixturenames:
        item.add_marker(pytest.mark.xdist_group("service"))


@pytest.fixture(scope="session")
def service(tiny, tmp_path_factory):
    models = f'models=["tiny={tiny()}", "untied={tiny("qwen3")}"]'
    limits = [
        "lease_seconds=2",
        "max_adapters=2",
        "body_mb=1",
        "upload_mb=2",
        "max_request_tokens=50000",
    ]
    endpoint = "endpoints=http://127.0.0.1:9/v1=LAB_KEY"
    with Running(tmp_path_factory.mktemp("service"), models, endpoint, *limits) as running:
        yield running


@pytest.fixture(autouse=True)
def client_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "POLL_SECONDS", 0.1)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def connect(monkeypatch):
    """A real Tinker client, which can reach nothing but the service."""
    import tinker

    clients = []

    def to(service, key=None):
        monkeypatch.setenv("TINKER_BASE_URL", service.url)
        monkeypatch.setenv("TINKER_TELEMETRY", "0")
        clients.append(tinker.ServiceClient(base_url=service.url, api_key=key or service.user()))
        return clients[-1]

    return to
