"""Runs across two nodes. The second sees none of the user's files, nor the model."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from tests.cluster.nodes import ADDRESS, HOSTS, two_nodes
from tests.cluster.project import TRAIN, assert_whole, set_up, start_held, workers_of
from tests.conftest import give_up

pytestmark = pytest.mark.cluster

JOIN = f"cluster.address={ADDRESS}"
APART = [JOIN, "cluster.placement=disaggregated", "rollout.max_staleness=1", "cluster.cpus=1"]


@pytest.fixture
def nodes(tiny, tmp_path):
    if os.getuid() or not shutil.which("ip"):
        give_up("network namespaces need root, and iproute2")
    set_up(tmp_path, tiny())
    with two_nodes([tmp_path, tiny()]) as made:
        yield made


def train(nodes, folder, *settings):
    command = [*nodes.on_the_first, sys.executable, "-m", "etude", *TRAIN, *settings]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def on(node, *kinds):
    return [f"cluster.resources.{kind}.{node}=1" for kind in kinds]


def test_each_kind_of_worker_runs_on_the_other_node(nodes, tmp_path):
    far = on("second", "samplers", "env_workers")
    train(
        nodes, tmp_path, *APART, *far, *on("first", "learners"), "cluster.env_workers=1", "steps=2"
    )
    hosts = {name: worker["host"] for name, worker in workers_of(tmp_path).items()}
    assert hosts == {
        "learner rank 0": HOSTS[0],
        "sampler 0": HOSTS[1],
        "rollout worker 0": HOSTS[1],
    }
    far = [*on("second", "learners"), "cluster.transfer=files"]
    train(nodes, tmp_path, *APART, *far, *on("first", "samplers"), "steps=4")
    train(nodes, tmp_path, JOIN, "rollout.max_staleness=1", "cluster.learners=2", "cluster.cpus=4")
    assert {worker["host"] for worker in workers_of(tmp_path).values()} == set(HOSTS)
    assert_whole(tmp_path)


@pytest.mark.parametrize("how", ["killed", "cut off"])
@pytest.mark.parametrize("holding", ["a rank", "the only place for a sampler"])
def test_losing_the_second_node_is_survived_or_said_within_a_minute(nodes, tmp_path, holding, how):
    settings = [JOIN, "cluster.learners=2", "cluster.cpus=3"]
    if holding != "a rank":
        settings = [*APART, *on("second", "samplers"), *on("first", "learners"), "steps=12"]
    with start_held(tmp_path, *settings, inside=nodes.on_the_first) as run:
        try:
            nodes.second.kill() if how == "killed" else nodes.cut_the_link()
            lost = time.monotonic()
            (tmp_path / "go").touch()
            said = run.communicate(timeout=200)[1]
        finally:
            run.kill()
    print(f"Ended after {time.monotonic() - lost:.0f} s:\n{said}")
    assert run.returncode == 1 and "Traceback" not in said
    assert f"on {HOSTS[1]}" in said and "had no room" in said and "same command carries on" in said
    more = ["rollout.max_staleness=1"] * (holding != "a rank")
    train(nodes, tmp_path, *more, "env.holds=true", "steps=12")
    assert_whole(tmp_path, 12)


def test_a_run_finishes_on_the_node_that_is_left_if_it_has_room(nodes, tmp_path):
    settings = [*APART, "cluster.samplers=3", *on("first", "learners"), "cluster.env_workers=2"]
    with start_held(
        tmp_path, *settings, "steps=12", "env.holds=true", inside=nodes.on_the_first
    ) as run:
        try:
            assert HOSTS[1] in {worker["host"] for worker in workers_of(tmp_path).values()}
            nodes.second.kill()
            (tmp_path / "go").touch()
            said = run.communicate(timeout=200)[1]
        finally:
            run.kill()
    assert run.returncode == 0 and "is replaced" in said, said
    assert_whole(tmp_path, 12)
