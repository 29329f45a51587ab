"""Why a job waits, and what the service says of its GPUs, as a client sees them.

The GPUs are an `nvidia-smi` of the test's own, on the service's PATH.
"""

import os
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

import etude
from tests.service.gated import SETTINGS, Gated
from tests.service.running import Running, reaches, until

pytestmark = pytest.mark.slow

NVIDIA_SMI = """#!/bin/sh
cd "$(dirname "$0")"
while [ -e stalls ]; do touch stalled; sleep 0.05; done
[ "$2" = --format=csv,noheader,nounits ] || exit 2
case $1 in
--query-gpu=index,uuid) printf '0, GPU-aaa\\n1, GPU-bbb\\n' ;;
--query-gpu=uuid,memory.used) cat memory ;;
--query-compute-apps=gpu_uuid) cat apps ;;
*) exit 2 ;;
esac
"""


class Gpus:
    def __init__(self, folder):
        self.folder = folder
        (folder / "nvidia-smi").write_text(NVIDIA_SMI)
        (folder / "nvidia-smi").chmod(0o755)
        self.show()

    def show(self, memory="GPU-aaa, 3\nGPU-bbb, 3\n", apps=""):
        for name, text in (("memory", memory), ("apps", apps)):
            (self.folder / "new").write_text(text)
            (self.folder / "new").replace(self.folder / name)


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return Gpus(tmp_path_factory.mktemp("gpus"))


@pytest.fixture(scope="module")
def lab(tiny, gpus, tmp_path_factory):
    env = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    env["PATH"] = f"{gpus.folder}:{env['PATH']}"
    settings = f"models=tiny={tiny()}", "cpus=2", "memory_gb=16", "lease_seconds=3"
    with Running(tmp_path_factory.mktemp("service"), *settings, env=env) as running:
        yield running


@pytest.fixture
def submit(lab, gpus, tmp_path):
    jobs = []

    def submit(client=None, **settings):
        client = client or lab.client(runs_code=True, max_priority=1)
        jobs.append(Gated(lab, client, tmp_path, **{"gpus": 0} | settings))
        return jobs[-1]

    yield submit
    for gated in reversed(jobs):
        if gated.job.status()["state"] in ("queued", "running"):
            gated.job.cancel()
        gated.open()
    for gated in jobs:
        gated.job.wait()
    gpus.show()


def gauge(lab, name, label):
    with lab.http() as http:
        families = text_string_to_metric_families(http.get("/metrics").text)
    samples = next(family.samples for family in families if family.name == name)
    return next(sample.value for sample in samples if label in sample.labels.values())


def test_a_job_waits_for_room_for_those_ahead_and_for_its_users_quota(lab, submit):
    client = lab.client(runs_code=True, cpus=2)
    until(submit(client).pids)
    first = submit(cpus=2)
    assert first.says("It is next") == (
        "It is next. It needs 2 CPUs, 4 GB, 0 GPUs, and 1 CPU, 12 GB, 2 GPUs are free."
    )
    assert submit(cpus=2).says("behind") == "It is behind 1, by priority and fair share."
    own = submit(client, cpus=2)
    assert own.says("quota") == "Your quota is 2 CPUs, and your jobs hold 1 CPU, 4 GB, 0 GPUs."
    with lab.http() as admin:
        admin.patch(f"/api/users/{client.about()['user']}", json={"cpus": 1}).raise_for_status()
    assert own.says("It needs") == "It needs 2 CPUs, 4 GB, 0 GPUs. Your quota is 1 CPU."
    assert [gauge(lab, "etude_jobs", state) for state in ("running", "queued")] == [1, 3]


def test_a_job_waits_while_another_saves_and_that_one_says_it_was_stopped(submit):
    long = submit(cpus=2, steps=3)
    (pid,) = until(long.pids)
    os.kill(pid, signal.SIGSTOP)  # or it would have stopped before anyone could ask
    try:
        urgent = submit(priority=1)
        assert urgent.says("next") == "It is next, and others are stopping to make room."
    finally:
        os.kill(pid, signal.SIGCONT)
    assert long.says("It is next").startswith("It was stopped, and will carry on. It is next.")
    until(urgent.pids)
    assert urgent.job.pause()["reason"] == "It is saving, and will then be paused."


def test_a_job_waits_for_its_client_and_then_pauses(lab):
    job = lab.client().submit(**SETTINGS, env="qa", here=True, gpus=0)
    assert job.status()["reason"] == "It waits for its client."
    assert "`etude attach JOB` carries on" in reaches(job, "paused")["reason"]


@pytest.mark.parametrize(
    "outside",
    [
        {"apps": "GPU-aaa\nGPU-aaa\n"},
        {"memory": "GPU-aaa, 1024\nGPU-bbb, [N/A]\n"},
        {"memory": "GPU-bbb, 1023\n"},
    ],
    ids=["a process", "memory", "no answer"],
)
def test_a_gpu_that_is_used_outside_is_not_handed_out(lab, gpus, submit, outside):
    gpus.show(**outside)
    assert submit(gpus=2).says("There are") == (
        "It needs 1 CPU, 4 GB, 2 GPUs. There are 2 CPUs, 16 GB, 1 GPU. "
        "Outside processes are using 1 GPU."
    )
    assert (gauge(lab, "etude_capacity", "gpus"), gauge(lab, "etude_held", "gpus")) == (2, 0)


def test_the_gauge_follows_the_gpus_that_jobs_are_given(lab, gpus, submit):
    gpus.show(apps="GPU-aaa\n")
    first = submit(gpus=1)
    assert first.visible_gpus() == "GPU-bbb" and gauge(lab, "etude_held", "gpus") == 1
    gpus.show(apps="GPU-aaa\nGPU-bbb\n")  # The second of these is the job's own.
    second = submit(gpus=1)
    assert second.says("next").endswith("0 GPUs are free. Outside processes are using 1 GPU.")

    (gpus.folder / "stalls").touch()
    until((gpus.folder / "stalled").exists)
    unseen = submit(gpus=2)
    assert unseen["reason"] == "It is about to be considered."
    unseen.job.cancel()
    (gpus.folder / "stalls").unlink()

    gpus.show(apps="GPU-bbb\n")
    assert second.visible_gpus() == "GPU-aaa" and gauge(lab, "etude_held", "gpus") == 2
    first.finish()
    second.finish()
    until(lambda: gauge(lab, "etude_held", "gpus") == 0)


def test_a_job_waits_beside_a_loaded_model(lab, submit):
    until(submit().pids)
    with lab.http() as http:
        body = {"model": "tiny", "prompt": "Hello", "max_tokens": 1}
        http.post("/v1/completions", json=body).raise_for_status()
    assert submit(cpus=2).says("It is next").endswith("A model is loaded for the APIs.")
    assert etude.Client(lab.url, lab.key).about()["held"] == {"cpus": 2, "memory_gb": 8, "gpus": 1}
