"""The service's queue: durability and fairness under kills, and its latency when it is full.

python benchmarks/service_queue.py kills     # 1,000 jobs from 20 users, and 20 SIGKILLs
python benchmarks/service_queue.py latency   # 10,000 jobs stored, and the calculator training

A short job is a real evaluation, of a random model with two small layers. Its reward function
writes down when it runs, and checks by a lock of its own that no copy of its job is running.
A user's share is the time from the start of each of its jobs' processes to the end of their work.
"""

import argparse
import io
import json
import random
import sys
import tempfile
import time
import zipfile
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles

import httpx
from common import HERE, MODEL, print_row
from serving import Service

import etude

WITNESS = """
import fcntl, os, time, psutil

def reward(reply, task, log: str, job: str, seconds: float):
    def note(what):
        with open(log, "a") as file:
            print(job, what, time.time(), psutil.Process().create_time(), file=file)

    lock = os.open(f"{log}.{job}", os.O_CREAT)  # held until the process ends
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        note("doubled")
    note("began")
    time.sleep(seconds)
    note("ended")
    return 1.0
"""
SLOTS = 4


def tiny_model(folder):
    sys.path.append(str(HERE.parent))
    from tests.tiny import save_model

    return save_model(folder / "tiny")


def sender(service, name, log, **rights):
    http = service.http(service.user(name, runs_code=True, **rights))
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("code/witness.py", WITNESS)
        for split in ("train", "eval"):
            archive.writestr(f"tasks/0-{split}.jsonl", json.dumps({"prompt": split}))
    upload = http.post("/api/uploads", content=data.getvalue()).json()["id"]

    def send(job, seconds, **more):
        env = {"name": "code/witness.py:reward", "log": str(log), "job": job, "seconds": seconds}
        recipe = {
            "model": {"name": "tiny"},
            "env": env,
            "rollout": {"max_tokens": 1, "timeout": 3600},
        }
        spec = {"kind": "eval", "name": job, "recipe": recipe, "upload": upload, "runs_code": True}
        spec |= {"cpus": 1, "memory_gb": 1} | more
        sent = http.post("/api/jobs", json=spec, headers={"Idempotency-Key": job})
        return sent.raise_for_status().json()["id"]

    return send


def count(admin, state):
    lines = admin.get("/metrics").text.splitlines()
    return next((float(x.split()[-1]) for x in lines if f'state="{state}"' in x), 0)


def kills(folder, jobs=1000, users=20, times=20):
    rng, log = random.Random(0), folder / "log"
    # Half of the users have twice the share, and each user's jobs take a time of their own.
    shares = {f"user{i}": 1 + i % 2 for i in range(users)}
    lengths = {name: rng.uniform(0.3, 0.9) for name in shares}
    with Service(folder / "data", f"models=tiny={tiny_model(folder)}", f"cpus={SLOTS}") as service:
        admin, senders = (
            service.http(),
            {k: sender(service, k, log, share=v) for k, v in shares.items()},
        )
        gate = sender(service, "gate", log, max_priority=1)("gate", 3000, cpus=SLOTS, priority=1)
        ids = [
            senders[name](f"{name}-{i}", lengths[name])
            for name in shares
            for i in range(jobs // users)
        ]
        admin.post(f"/api/jobs/{gate}/cancel")
        for mark in [*sorted(rng.sample(range(jobs), times)), jobs]:
            while count(admin, "finished") + count(admin, "failed") < mark:
                time.sleep(0.2)
            if mark < jobs:
                time.sleep(rng.random())
                service.kill()
                service.start()
                with suppress(httpx.TransportError):  # its connection was the old service's
                    admin.get("/health")
        rows = [admin.get(f"/api/jobs/{id}").json() for id in ids]
    notes = defaultdict(list)
    for job, what, *_ in map(str.split, log.open()):
        notes[job].append(what)
    again = [r for r in rows if notes[r["name"]].count("ended") > 1]
    # Shares count while every user still has jobs waiting.
    until = min(max(r["started"] for r in rows if r["user"] == name) for name in shares)
    had = Counter()
    for job, what, when, born in map(str.split, log.open()):
        if what == "ended" and (user := job.partition("-")[0]) in shares:
            had[user] += max(min(float(when), until) - float(born), 0)
    fair = sum(had.values()) / sum(shares.values())
    furthest = max(abs(had[name] / share / fair - 1) for name, share in shares.items())
    print_row(
        {
            "finished": sum(r["state"] == "finished" and "ended" in notes[r["name"]] for r in rows),
            "two at once": sum("doubled" in own for own in notes.values()),
            "started again after a kill": sum(r["starts"] > 1 for r in rows),
            "whose work was done twice": len(again),
            "furthest from fair": f"{furthest:.1%}",
            "over jobs": sum(r["ended"] < until for r in rows),
        },
        True,
    )


def latency(folder, stored=10_000, calls=1000):
    models = f'models=["tiny={tiny_model(folder)}", "{MODEL}"]'
    with Service(folder / "data", models, "cpus=2", "requests_per_second=100000") as service:
        admin, send = service.http(), sender(service, "user", folder / "log", max_jobs=stored)
        short = [send(f"short{i}", 0.2, cpus=2) for i in range(30)]
        while count(admin, "finished") < len(short):
            time.sleep(1)
        times = defaultdict(dict)
        for job, what, when, _ in map(str.split, (folder / "log").open()):
            times[job][what] = float(when)
        gaps = [b["began"] - a["ended"] for a, b in pairwise(times.values())]

        gate = send("gate", 3000, cpus=2)
        ids = []
        for i in range(stored - len(short)):  # a tenth are left waiting
            ids.append(send(f"stored{i}", 0))
            if i % 10:
                admin.post(f"/api/jobs/{ids[-1]}/cancel")
        training = etude.Client(service.url, service.key).submit(
            "calculator", steps=1000, priority=1, eval={"every": 0}
        )
        admin.post(f"/api/jobs/{gate}/cancel")
        while not training.status()["step"]:
            time.sleep(1)
        first, seconds = training.status()["step"], defaultdict(list)
        while len(seconds["a job"]) < calls or training.status()["step"] < first + 2:
            for name, path in {
                "a job": f"/api/jobs/{random.choice(ids)}",
                "the job in training": f"/api/jobs/{training.id}",
                "the list": "/api/jobs",
            }.items():
                started = time.perf_counter()
                admin.get(path).raise_for_status()
                seconds[name].append(1000 * (time.perf_counter() - started))
    for i, (name, own) in enumerate(seconds.items()):
        figures = {"median, ms": f"{median(own):.1f}", "99th": f"{quantiles(own, n=100)[98]:.1f}"}
        print_row({"status of": name} | figures, not i)
    print(f"Between two jobs' work: {median(gaps):.2f} s, at most {max(gaps):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "latency"])
    with tempfile.TemporaryDirectory() as scratch:
        globals()[parser.parse_args().what](Path(scratch))
