"""A service whose jobs' engines are on a Ray cluster of two nodes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.cluster.nodes import ADDRESS, HOSTS, two_nodes
from tests.cluster.project import set_up
from tests.conftest import give_up
from tests.service.running import Running

pytestmark = pytest.mark.cluster


def test_a_job_runs_across_the_nodes_with_its_environment_on_the_client(tiny, tmp_path):
    if os.getuid() or not shutil.which("ip"):
        give_up("network namespaces need root, and iproute2")
    recipe = set_up(tmp_path, "tiny")
    recipe.write_text(recipe.read_text().replace('model.device = "cpu"', ""))
    settings = f"models=tiny={tiny()}", f"ray={ADDRESS}", "cpus=none"
    with (
        two_nodes([tmp_path, tiny()], cpus=(3, 3)) as nodes,
        Running(tmp_path / "data", *settings, inside=nodes.on_the_first) as service,
    ):

        def submit(*more):
            command = [
                *nodes.on_the_first,
                f"ETUDE_URL={service.url}",
                f"ETUDE_API_KEY={service.key}",
            ]
            command += [sys.executable, "-m", "etude", "submit", "recipe.toml", *more]
            return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

        assert "the service has 6 CPUs" in submit("--cpus=7").stderr
        done = submit("--cpus=6", "cluster.learners=2")
        assert done.returncode == 0, done.stderr
    about = json.loads((service.folder / "jobs" / done.stdout.strip() / "run/run.json").read_text())
    assert about["state"] == "finished" and {own["host"] for own in about["workers"]} == set(HOSTS)
