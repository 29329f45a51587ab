"""Real processes that are stopped, killed, doubled or starved of disk."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import etude
from etude.system import files

ENV = """
import os, pathlib, random, time
import etude
from etude.graders.math import shared_grader

class Jittery(etude.Env):
    def step(self, action):
        time.sleep(random.random() / 50)
        if os.environ.get("HOLD") and pathlib.Path("run/episodes/step-000003.jsonl").exists():
            shared_grader().grade(r"\\sqrt{4}", "2")  # a child process, which must not outlive us
            pathlib.Path("held").touch()
            time.sleep(600)
        reward = sum(map(str.islower, action.text))
        return etude.Step("Again.", reward=reward, done=len(action.messages) > 2)
"""
RECIPE = """
steps = 6
deterministic = true
model.name = "{model}"
env = {{name = "env.py:Jittery", data = "tasks.csv", eval_fraction = 0.3}}
rollout = {{max_tokens = 6, tasks_per_step = 2}}
optimizer = {{lr = 1e-2, schedule = "linear"}}
eval.every = 2
checkpoint.every = 2
"""
TRAIN = ["train", "recipe.toml", "--out", "run"]
FINAL = "checkpoints/step-000006/default/model.safetensors"


def set_up(folder, model):
    (folder / "env.py").write_text(ENV)
    (folder / "recipe.toml").write_text(RECIPE.format(model=model))
    (folder / "tasks.csv").write_text("prompt\n" + "".join(f"Task {i}\n" for i in range(20)))
    return folder / "recipe.toml"


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return etude.train(set_up(folder, tiny()), out=folder / "run", quiet=True)


def assert_same_run(path, unbroken):
    run = etude.Run(path)
    assert (path / FINAL).read_bytes() == (unbroken.path / FINAL).read_bytes()
    for found, expected in ((run.metrics, unbroken.metrics), (run.evals, unbroken.evals)):
        assert [(r["step"], r["reward"]) for r in found] == [
            (r["step"], r["reward"]) for r in expected
        ]


@pytest.mark.parametrize(
    ("number", "saved"),
    [
        (signal.SIGKILL, 2),
        pytest.param(signal.SIGINT, 3, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, 3, marks=pytest.mark.slow),
    ],
)
def test_a_run_that_is_ended_by_a_signal_carries_on_to_the_same_weights(
    tiny, tmp_path, cli, unbroken, number, saved
):
    set_up(tmp_path, tiny())
    command, held = [sys.executable, "-m", "etude", *TRAIN], os.environ | {"HOLD": "1"}
    with subprocess.Popen(
        command, cwd=tmp_path, env=held, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            while not (tmp_path / "held").exists():
                assert run.poll() is None, run.stderr.read()
                time.sleep(0.05)
            assert "Another process is writing" in cli(*TRAIN, status=2).stderr
            children = psutil.Process(run.pid).children(recursive=True)
            run.send_signal(number)
            said = run.communicate(timeout=60)[1]
        finally:
            run.kill()
    alive = psutil.wait_procs(children, timeout=10)[1]
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    if number != signal.SIGKILL:
        assert run.returncode == 130 and "Traceback" not in said
        assert json.loads((tmp_path / "run/run.json").read_text())["state"] == "stopped"
    assert f"Carrying on from step {saved}" in cli(*TRAIN).stderr
    assert_same_run(tmp_path / "run", unbroken)


def test_a_write_that_fails_inside_a_checkpoint_leaves_the_last_one_whole(
    tiny, tmp_path, cli, unbroken
):
    set_up(tmp_path, tiny())
    steps = ["optimizer.decay_steps=6"]
    cli(*TRAIN, *steps, "steps=2")
    # The kernel refuses the optimiser's file, the largest, part of the way through.
    limit = (unbroken.path / FINAL).stat().st_size + 4096
    script = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n"
        "from etude.cli.main import main; main()"
    )
    command = [sys.executable, "-B", "-c", script, *TRAIN, *steps]
    failed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert "Could not write run/checkpoints/step-000004" in failed.stderr
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    cli(*TRAIN, *steps)
    assert_same_run(tmp_path / "run", unbroken)


def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(tmp_path, unbroken, caplog):
    run = shutil.copytree(unbroken.path, tmp_path / "run")
    weights = bytearray((run / FINAL).read_bytes())
    weights[-9] ^= 1  # safetensors would load this
    (run / FINAL).write_bytes(weights)
    with pytest.raises(etude.InputError, match=r"model\.safetensors is not as it was saved"):
        etude.Run(run).export(tmp_path / "model")
    etude.train(run / "recipe.toml", quiet=True)
    assert "goes back to step 4" in caplog.text
    assert (run / FINAL.replace("step", "damaged-step")).read_bytes() == weights
    assert_same_run(run, unbroken)
    for path in run.glob("checkpoints/step-*/schedule.json"):
        path.unlink()
    with pytest.raises(etude.InputError, match=r"schedule\.json is missing\. There is no earlier"):
        etude.train(run / "recipe.toml", steps=7)


def test_a_full_disk_is_called_that(tmp_path):
    (tmp_path / "file").write_text("old")
    with (
        pytest.raises(etude.RunError, match="the disk is full"),
        files.atomic_write(tmp_path / "file") as new,
    ):
        new.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
