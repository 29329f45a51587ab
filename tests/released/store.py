"""Writes what users store, as this version does, into a new folder."""

import hashlib
import json
import os
import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import patch

import tinker
import xxhash

import etude
from etude import control
from etude.runs import checksums
from etude.training.checkpointing import Checkpointing
from tests.service.running import Running, reaches, until
from tests.service.test_tinker import ADAM, DATA, logprobs_of
from tests.tiny import save_model

KEY = "tml-etude-for-tests"
PLACE = "/stored"
"""Stands for the folder, in the paths that are recorded."""
TEXTS = (".json", ".jsonl", ".toml", ".sql")
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}


def moved(folder, old, new):
    for path in (path for path in folder.rglob("*") if path.suffix in TEXTS):
        path.write_text(path.read_text().replace(str(old), str(new)))
    for path in folder.rglob(checksums.FILE):  # an adapter's settings name its base
        sums = json.loads(path.read_text())
        for name in (name for name in sums if name.endswith("adapter_config.json")):
            sums[name] = xxhash.xxh3_64((path.parent / name).read_bytes()).hexdigest()
        path.write_text(json.dumps(sums, indent=2) + "\n")


def settings(root):
    tasks = root / "tasks.csv"
    own = {"env": "qa", "data": tasks, "eval_data": tasks, "algorithm": {"entropy_weight": 0.1}}
    return own | {"steps": 2, "rollout": {"max_tokens": 3, "tasks_per_step": 1, "group_size": 2}}


def adapting(root):
    """From the other run's weights, and a step ahead, so that it has episodes pending."""
    own = settings(root) | {"model": {"name": root / "run", "lora_rank": 1}, "steps": 3}
    own["rollout"] |= {"max_staleness": 1}
    return own | {"out": root / "adapted", "checkpoint": {"every": 1, "keep": 1}}


def write_runs(root):
    etude.train(model=root / "model", out=root / "run", **settings(root))
    save = Checkpointing._save

    def save_and_stop(loop, *arguments, **more):
        save(loop, *arguments, **more)
        until(lambda: list(root.glob("adapted/pending/*2.jsonl")))
        raise SystemExit

    with patch.object(Checkpointing, "_save", save_and_stop), suppress(SystemExit):
        etude.train(**adapting(root))
    small = {"policy": {"hidden": [4]}, "rollout": {"envs": 2, "length": 16}}
    control.train("cartpole", steps=2, out=root / "control", eval={"episodes": 2}, **small)


def write_service(root):
    with Running(root / "service", f"models=tiny={root / 'model'}") as service:
        with service.http() as admin:
            admin.patch("/api/users/reader", json={"share": 2, "max_jobs": 5}).raise_for_status()
        client, own = etude.Client(service.url, service.key), settings(root) | {"model": "tiny"}
        client.submit(kind="eval", name="first", **own).wait()
        job = client.submit(name="paused", **own | {"steps": 1000})
        until(lambda: job.status()["step"])
        job.pause()
        reaches(job, "paused")
        os.environ |= {"TINKER_BASE_URL": service.url, "TINKER_TELEMETRY": "0"}
        session = tinker.ServiceClient(base_url=service.url, api_key=service.key)
        training = session.create_lora_training_client("tiny", 1).result()
        training.forward_backward(DATA, "cross_entropy")
        training.optim_step(ADAM).result()
        path = training.save_state("kept").result().path
        session.create_sampling_client(training.save_weights_for_sampler("kept").result().path)
        (root / "tinker.json").write_text(json.dumps([path, logprobs_of(training)]))
    with closing(sqlite3.connect(root / "service/service.db")) as database:
        database.execute("update keys set digest = ?", [hashlib.sha256(KEY.encode()).hexdigest()])
        (root / "service.sql").write_text("\n".join(database.iterdump()) + "\n")


def write(root):
    save_model(root / "model", **SMALL)
    (root / "tasks.csv").write_text("prompt,answer\nOne?,a\nTwo?,b\n")
    write_runs(root)
    skills = etude.Skills(root / "skills")
    skills.insert("tea", "Boil water.")
    skills.update("tea", "Boil fresh water.")
    write_service(root)
    for pattern in ("curve.png", "*.lock", "service.db*", "log.txt"):
        for path in [*root.rglob(pattern)]:
            path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        moved(Path(scratch), scratch, PLACE)
        shutil.copytree(scratch, sys.argv[1])
