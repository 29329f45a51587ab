import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.cluster.project")

# No test reaches a hub, and tiny models gain nothing from a second thread.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
# Some test modules import Ray before Etude can tell it to stay on this machine.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# On a GPU, "auto" is bfloat16, which is less exact.
if os.environ.get("ETUDE_TEST_DEVICE") != "cuda":
    os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("fuzz", settings.get_profile("seeded"), max_examples=5000)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Tests that need a delegated cgroup run wherever there is one, or if they are asked for."""
    from etude.system import cgroups

    needing = [item for item in items if item.get_closest_marker("cgroup")]
    try:
        if needing and "cgroup" not in config.option.markexpr:
            cgroups.delegated()
    except cgroups.NotDelegated:
        config.hook.pytest_deselected(items=needing)
        items[:] = [item for item in items if item not in needing]


def give_up(why):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)


@pytest.fixture(scope="session")
def isolation():
    """`isolation(backend)` skips the test if this machine lacks that back end."""
    from etude.sandbox.config import SandboxConfig
    from etude.sandbox.pool import find_fault

    fault_of = functools.cache(lambda backend: find_fault(SandboxConfig(backend=backend)))
    return lambda backend="bubblewrap": fault_of(backend) and give_up(fault_of(backend))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family)` is the folder of a tiny random model."""
    from tests.tiny import save_model, save_qwen_vision_model, save_vision_model

    root = tmp_path_factory.mktemp("models")

    def folder(family="llama"):
        path = root / family
        if path.exists():
            return path
        with_vision = {"idefics3": save_vision_model, "qwen3_5": save_qwen_vision_model}
        return with_vision[family](path) if family in with_vision else save_model(path, family)

    return folder


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("ETUDE_DATA", "no-data")).resolve()
    if not folder.is_dir():
        give_up(
            "ETUDE_DATA does not name a folder of the public data sets (see docs/development.md)"
        )
    return folder


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in the test's own folder."""

    def run(*arguments, status=0, stdin=""):
        command = [sys.executable, "-m", "etude", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run
