"""Services that are killed, doubled, stopped or upgraded."""

import os
import signal
import sqlite3
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import tinker
from alembic import command

import etude
from etude.service import processes
from etude.service.store.database import Database, migrations
from tests.cluster.project import assert_ended
from tests.service.running import Running, reaches, until
from tests.service.test_jobs import QA
from tests.service.test_tinker import ADAM, DATA, logprobs_of

FAKE_SMI = """#!/bin/sh
case "$1" in
    --query-gpu=index,uuid) printf '0, GPU-a\\n1, GPU-b\\n' ;;
    --query-gpu=uuid,memory.used) printf 'GPU-a, 3\\nGPU-b, 3\\n' ;;
    *) cat "$(dirname "$0")/busy" ;;
esac
"""


def pid_of(service, job):
    return int((service.folder / "jobs" / job.id / "lock").read_text())


@pytest.mark.parametrize(
    "kills",
    [["job and service"], pytest.param(["job", "service"], marks=pytest.mark.slow)],
    ids=" then ".join,
)
def test_jobs_outlast_the_killing_of_their_process_the_service_and_both(tiny, tmp_path, kills):
    steps, last_start = 10 + 15 * len(kills), 1 + len(kills)
    settings = QA | {"steps": steps, "deterministic": True, "checkpoint": {"every": 5}}
    with Running(tmp_path / "data", f"models=tiny={tiny()}", "cpus=1") as service:
        client = service.client()
        job, behind = client.submit(**settings), client.submit(**settings)
        for starts, victims in enumerate(kills, 1):
            until(lambda n=starts: (now := job.status())["starts"] == n and now["step"] > 6 * n)
            everything = psutil.Process(service.process.pid).children(recursive=True)
            if "job" in victims:
                os.kill(pid_of(service, job), signal.SIGKILL)
            if "service" in victims:
                service.stop()
                service.start()
                assert_ended(everything)
        assert [job.wait()["starts"], behind.wait()["starts"]] == [last_start, 1]
        runs = [service.run_of(job), service.run_of(behind)]
        assert [row["step"] for row in runs[0].metrics] == list(range(1, steps + 1))
        last = f"checkpoints/step-{steps:06}/default/model.safetensors"
        assert (runs[0].path / last).read_bytes() == (runs[1].path / last).read_bytes()

        service.stop()
        with sqlite3.connect(service.folder / "service.db") as database:  # as if it never heard
            database.execute("UPDATE jobs SET state = 'running'")
        service.preload = False
        service.start()
        assert reaches(job, "finished")["starts"] == last_start


@pytest.mark.slow
def test_an_adapter_outlasts_an_idle_model_and_a_restart_and_its_loss_is_said(
    tiny, tmp_path, connect
):
    with Running(tmp_path / "data", f"models=tiny={tiny()}", "idle_seconds=1", "cpus=1") as service:
        client = connect(service)
        restarted, unbroken = (
            client.create_lora_training_client("tiny", 2, seed=1).result() for _ in "ab"
        )
        unbroken.forward_backward(DATA, "cross_entropy")
        unbroken.optim_step(ADAM).result()
        restarted.forward_backward(DATA, "cross_entropy").result()
        job = service.client().submit(**QA, steps=1)
        assert job.wait()["state"] == "finished"  # in the one CPU, which the model has given up
        service.stop()
        service.start()
        restarted.optim_step(ADAM).result()
        assert logprobs_of(restarted) == logprobs_of(unbroken)

        restarted.forward_backward(DATA, "cross_entropy").result()
        os.kill(int(next(service.folder.glob("models/*/lock")).read_text()), signal.SIGKILL)
        with pytest.raises(tinker.RequestFailedError, match="newest state was lost"):
            restarted.optim_step(ADAM).result()


@pytest.mark.slow
def test_a_full_disk_is_named_and_costs_an_adapter_nothing(tiny, tmp_path, connect, isolation):
    isolation()
    mount = f'mount -t tmpfs -o size=16m none {tmp_path} && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    settings = f"models=tiny={tiny()}", "cpus=2"
    with Running(tmp_path / "data", *settings, inside=inside) as service:
        disk = Path(f"/proc/{service.process.pid}/root{tmp_path}")
        client = connect(service)
        pressed, unbroken = (
            client.create_lora_training_client("tiny", 2, seed=1).result() for _ in "ab"
        )
        with suppress(OSError):
            (disk / "ballast").write_bytes(bytes(16 << 20))
        with pytest.raises(tinker.RequestFailedError, match="disk is full"):
            pressed.save_state("a").result(60)
        with service.http() as http:
            refused = http.post("/api/v1/create_session", json={})
        for training in (pressed, unbroken):
            training.forward_backward(DATA, "cross_entropy")
            training.optim_step(ADAM).result(60)
            (disk / "ballast").unlink(missing_ok=True)
        pressed.save_state("a").result(60)
        assert logprobs_of(pressed) == logprobs_of(unbroken)
        assert len(list(disk.glob("data/checkpoints/*"))) == 1
        assert refused.status_code == 503 and "disk is full" in refused.text


@pytest.mark.slow
def test_a_process_that_cannot_write_is_not_taken_for_one_that_was_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "CAN_FORK", False)
    (tmp_path / processes.OUTCOME_FILE / "in-the-way").mkdir(parents=True)
    outcome = until(processes.SupervisedProcess(tmp_path, dict, 1, []).poll, 30)
    assert outcome["state"] == "failed" and "disk may be full" in outcome["error"]


def test_a_gpu_that_another_process_is_using_is_not_handed_out(tiny, tmp_path):
    """There is no GPU here, so a script answers for nvidia-smi."""
    (tmp_path / "nvidia-smi").write_text(FAKE_SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "busy").write_text("GPU-a\nGPU-b\n")
    path = {k: v for k, v in os.environ.items() if "CUDA" not in k} | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}"
    }
    with Running(tmp_path / "data", f"models=tiny={tiny()}", env=path, preload=False) as service:
        (tmp_path / "own").mkdir()
        (tmp_path / "own/env.py").write_text(
            "import os\nprint('It sees', os.environ.get('CUDA_VISIBLE_DEVICES'))\n"
            "def reward(reply): return 0"
        )
        settings = QA | {"env": f"{tmp_path}/own/env.py:reward", "upload": True}
        job = service.client(runs_code=True).submit(**settings)
        until(lambda: "Outside processes are using 2 GPUs" in job.status()["reason"])
        (tmp_path / "busy").write_text("GPU-a\n")
        until(lambda: "It sees GPU-b\n" in "".join(job.logs()))


def test_tls_and_one_service_to_a_folder(tmp_path, cli, monkeypatch):
    names = "-subj /CN=etude -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    making = f"openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 {names}"
    subprocess.run(making.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = f"--tls-cert={tmp_path}/cert.pem", f"--tls-key={tmp_path}/key.pem"
    with Running(tmp_path / "data", *tls, preload=False) as service:
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE"):
            httpx.get(f"{service.url}/health", trust_env=False, verify=ssl.create_default_context())
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert etude.Client(service.url, service.key).about()["user"] == "admin"
        assert "Another service" in cli("serve", "--data", "data", "--port=0", status=2).stderr


def test_the_migrations_make_the_tables_and_a_newer_database_is_refused(tmp_path):
    with Database(tmp_path).engine.begin() as connection:
        command.check(migrations(connection))
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(etude.InputError, match="from a newer Etude"):
        Database(tmp_path)
