"""A user's folder, whose environment can kill one of its own run's workers."""

import json
import subprocess
import sys
import time

import psutil
import pytest
import torch

import etude
from tests.tiny import DEVICE

HELPER = """
def lower_case(text):
    return sum("a" <= character <= "z" for character in text) / max(len(text), 6)
"""
ENV = """
import json, os, pathlib, signal, threading, time
import etude
from letter_counts import lower_case

class Twice(etude.Env):
    def __init__(self, words: pathlib.Path, kills: list[str] = [], holds: bool = False):
        self.again, self.kills, self.holds = words.read_text(), kills, holds

    def step(self, action):
        for step, name in enumerate(self.kills, 3):
            kill_once(name, step)
        while self.holds and os.path.exists("run/episodes/step-000003.jsonl"):
            if os.path.exists("go"):
                break
            time.sleep(0.1)
        done = action.messages[-2]["content"] == self.again
        metrics, info = {"pid": os.getpid()}, {"not for pickling": threading.Lock()}
        return etude.Step(self.again, lower_case(action.text), done, metrics=metrics, info=info)

def kill_once(name, step):
    if os.path.exists(f"run/episodes/step-{step:06}.jsonl"):
        try:
            pathlib.Path(f"killed {name}").touch(exist_ok=False)
        except FileExistsError:
            return
        workers = json.loads(pathlib.Path("run/run.json").read_text())["workers"]
        os.kill(next(w["pid"] for w in workers if w["name"] == name), signal.SIGKILL)

def loss(scores, inputs):
    assert lower_case("abcdef") == 1
    if os.path.exists("kill in the loss"):  # so that the transfer is the first to miss it
        kill_once("sampler 1", 3)
    return -(scores.logprobs * inputs["advantages"] * inputs["weights"]).sum()
"""
RECIPE = """
steps = 6
model.name = "{model}"
model.device = "{device}"
model.dtype = "float32"
env = {{name = "env.py:Twice", data = "tasks.csv", words = "again.txt"}}
rollout = {{max_tokens = 6, max_context = 256, tasks_per_step = 3, group_size = 4}}
optimizer.lr = 1e-2
eval.every = 0
checkpoint.every = 2
"""
TRAIN = ["train", "recipe.toml", "--out", "run"]


def set_up(folder, model):
    (folder / "letter_counts.py").write_text(HELPER)
    (folder / "env.py").write_text(ENV)
    (folder / "again.txt").write_text("Again.")
    (folder / "recipe.toml").write_text(RECIPE.format(model=model, device=DEVICE))
    (folder / "tasks.csv").write_text("prompt\n" + "".join(f"Task {i}\n" for i in range(20)))
    return folder / "recipe.toml"


def skip_without_enough_gpus(settings):
    own = dict(str(setting).partition("=")[::2] for setting in settings)
    apart = own.get("cluster.placement") == "disaggregated"
    count = int(own.get("cluster.learners", 1)) + apart * int(own.get("cluster.samplers", 1))
    if DEVICE == "cuda" and count > torch.cuda.device_count():
        pytest.skip(f"needs {count} GPUs")


@pytest.fixture
def cli(cli):
    return lambda *words, **options: skip_without_enough_gpus(words) or cli(*words, **options)


def start_held(folder, *settings, inside=(), **options):
    """A run that waits in its fourth step, until there is a file `go` beside its environment."""
    skip_without_enough_gpus(settings)
    command = [*inside, sys.executable, "-m", "etude", *TRAIN, "env.holds=true", *settings]
    run = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True, **options)
    while not (folder / "run/episodes/step-000003.jsonl").exists():
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.1)
    return run


def workers_of(folder):
    return {w["name"]: w for w in json.loads((folder / "run/run.json").read_text())["workers"]}


def assert_whole(folder, steps=6):
    run = etude.Run(folder / "run")
    assert json.loads((run.path / "run.json").read_text())["state"] == "finished"
    assert [row["step"] for row in run.metrics] == list(range(1, steps + 1))
    assert all(row["unscored"] == 0 and (row["logprob_gap"] or 0) < 1e-4 for row in run.metrics)
    assert all(len(run.episodes(step)) == 12 for step in range(1, steps + 1))
    assert not list(run.path.glob(".*partial"))
    return run


def assert_ended(processes):
    alive = psutil.wait_procs(processes, timeout=10)[1]
    left = [p.cmdline() for p in alive if p.status() != psutil.STATUS_ZOMBIE]
    assert processes and not left, left
