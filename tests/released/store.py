"""Writes what users store, as this version does, into a new folder."""

import shutil
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import etude
from etude import control
from tests.service.running import Running
from tests.tiny import save_model

PLACE = "/stored"
"""Stands for the folder, in the paths that are recorded."""
TEXTS = (".json", ".jsonl", ".toml", ".sql")
SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 2}


def moved(folder, old, new):
    for path in (path for path in folder.rglob("*") if path.suffix in TEXTS):
        path.write_text(path.read_text().replace(str(old), str(new)))


def write(root):
    model = save_model(root / "model", **SMALL)
    (tasks := root / "tasks.csv").write_text("prompt,answer\nOne?,a\nTwo?,b\n")
    own = {"env": "qa", "data": tasks, "eval_data": tasks, "algorithm": {"entropy_weight": 0.1}}
    own |= {"steps": 2, "rollout": {"max_tokens": 3, "tasks_per_step": 1, "group_size": 2}}
    etude.train(model=model, out=root / "run", **own)
    small = {
        "policy": {"hidden": [4]},
        "rollout": {"envs": 2, "length": 16},
        "eval": {"episodes": 2},
    }
    control.train("cartpole", steps=2, out=root / "control", **small)
    skills = etude.Skills(root / "skills")
    skills.insert("tea", "Boil water.")
    skills.update("tea", "Boil fresh water.")
    with Running(root / "service", f"models=tiny={model}") as service:
        with service.http() as admin:
            admin.patch("/api/users/reader", json={"share": 2, "max_jobs": 5}).raise_for_status()
        client = etude.Client(service.url, service.key)
        client.submit(kind="eval", name="first", model="tiny", **own).wait()
    with closing(sqlite3.connect(root / "service/service.db")) as database:
        (root / "service.sql").write_text("\n".join(database.iterdump()) + "\n")
    shutil.rmtree(root / "service")
    for path in [*root.glob("*/curve.png"), *root.rglob("*.lock")]:
        path.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
        moved(Path(scratch), scratch, PLACE)
        shutil.copytree(scratch, sys.argv[1])
