"""One user's jobs and another's training through Tinker's SDK, on one service at once: undisturbed,
with its processes killed, and on a disk that keeps filling. All must end with the same results.

python benchmarks/soak_service.py [--faults 8] [--growth]

The users do only what an error tells them to: they ask again, resume a job that has failed, and go
back to their last checkpoint. It needs Linux and root, for a tmpfs.
"""

import argparse
import logging
import os
import random
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psutil
import soak_checks as checks
import tinker
from common import print_row

import etude
from tests.service.running import Running
from tests.service.test_jobs import QA
from tests.service.test_tinker import ADAM, DATA, logprobs_of
from tests.tiny import save_model

STEPS, TINKER_STEPS, SAVE_EVERY = 20, 60, 5
TRAIN = QA | {"steps": STEPS, "deterministic": True, "checkpoint": {"every": 3}}
JOBS = [TRAIN, TRAIN | {"kind": "eval"}, TRAIN | {"workers": (1, 2)}]
VICTIMS = ("jobs", "models", "server", "all")
FULL_SECONDS = 4


class Users:
    def __init__(self, service, size):
        self.service, self.size, self.errors = service, size, Counter()
        self.client, self.key = service.client(), service.user()
        self.tinker_step = 0

    def progress(self):
        """The mean of the two users' shares of their work."""
        logs = self.service.folder.glob("jobs/*/run/metrics.jsonl")
        steps = sum(log.read_bytes().count(b"\n") for log in logs)
        return (steps / (2 * STEPS) + self.tinker_step / TINKER_STEPS) / 2

    def insist(self, action):
        for _ in range(100):
            try:
                return action()
            except (etude.EtudeError, tinker.TinkerError, ValueError) as error:  # the SDK's too
                self.errors[
                    re.sub(r"/\S+|( for self.request_id|, .type.: ).*", "...", str(error))
                ] += 1
                time.sleep(1)
        raise RuntimeError(f"It never worked: {self.errors}")

    def run_jobs(self):
        def finish(i):
            job = self.client.submit(**JOBS[i % len(JOBS)], idempotency_key=str(i))
            if job.status()["state"] == "failed":
                job.resume()
            if (status := job.wait())["state"] != "finished":
                raise etude.EtudeError(status["reason"])
            return checks.records(self.service.run_of(job).path)

        count = self.size * len(JOBS)
        found = {f"job {i}": self.insist(lambda i=i: finish(i)) for i in range(count)}
        return found | {"jobs": len(self.client.jobs(limit=1000))}

    def train(self):
        """A step samples from the newest weights, as RL does. Returns what each step gave."""
        saved, found = (0, None), {}
        client = self.insist(lambda: tinker.ServiceClient(api_key=self.key))

        def carry_on():
            nonlocal saved
            if saved[1]:
                training = client.create_training_client_from_state_with_optimizer(saved[1])
            else:
                training = client.create_lora_training_client("tiny", 2, seed=1)
            training = training.result()
            for step in range(saved[0] + 1, self.size * TINKER_STEPS + 1):
                futures = (
                    training.forward_backward(DATA, "cross_entropy"),
                    training.optim_step(ADAM),
                )
                metrics, _ = (future.result().metrics for future in futures)
                sampler = training.save_weights_and_get_sampling_client().result()
                greedy = tinker.SamplingParams(max_tokens=4, temperature=0)
                reply = sampler.sample(DATA[0].model_input, 1, greedy).result().sequences[0]
                found[f"step {step}"] = metrics, reply.tokens
                self.tinker_step = step
                if step % SAVE_EVERY == 0:
                    saved = step, training.save_state(str(step)).result().path
            return logprobs_of(training)

        return {"weights": self.insist(carry_on)} | found


def kill(users, disk, number, before):
    """Returns the processes that outlive a killed server."""
    service, victim = users.service, VICTIMS[number % len(VICTIMS)]
    everything = set(checks.processes()) - set(before)
    for process in everything:
        with suppress(psutil.NoSuchProcess):
            if victim == "all" or process.cwd().startswith(str(service.folder / victim)):
                process.kill()
    if victim not in ("server", "all"):
        return []
    service.stop()
    service.start()
    return checks.left_running(lambda process: process in everything)


def fill(users, disk, number, before):
    """Every fourth time, the server is also stopped while the disk is full."""
    with disk.full(int(10 ** random.Random(number).uniform(3, 5))):
        time.sleep(FULL_SECONDS)
        if stops := number % 4 == 3:
            users.service.stop(signal.SIGTERM)
    if stops:
        users.service.start()
    return []


def trial(folder, name, fault=None, faults=0, size=1):
    """Returns the results, the errors that users saw, and what was left behind."""
    before, chance, left = checks.processes(), random.Random(0), []
    with checks.Disk(folder, name) as disk, disk.log.open("w") as log:
        options = {"env": os.environ | disk.environment, "stderr": log}
        with Running(disk.path / "data", f"models=tiny={folder}/tiny", **options) as service:
            os.environ["TINKER_BASE_URL"] = service.url
            users, pool = Users(service, size), ThreadPoolExecutor()
            work = pool.submit(users.run_jobs), pool.submit(users.train)
            for i, share in enumerate(sorted(chance.uniform(0, 0.9) for _ in range(faults))):
                while users.progress() < share:
                    for ended in wait(work, 0.1).done:
                        ended.result()
                left += fault(users, disk, i, before)
            found = work[0].result() | work[1].result()
        left += checks.left_running(lambda process: process not in before) + disk.litter()
    return found, users.errors, left


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=8, help="kills, and as many full disks")
    parser.add_argument(
        "--growth", action="store_true", help="ten times the jobs and Tinker's steps"
    )
    parser.add_argument("--keep", action="store_true", help="leave the logs and the results")
    args = parser.parse_args()
    checks.enter_namespace()
    logging.disable(logging.WARNING)
    with checks.workplace(args.keep) as folder:
        os.environ |= {"TINKER_TELEMETRY": "0", "XDG_STATE_HOME": str(folder / "state")}
        save_model(folder / "tiny")
        if args.growth:
            used = []
            for size in (1, 10):
                with checks.measured(used):
                    trial(folder, f"size-{size}", size=size)
            print_row(checks.growth_row(used), header=True)
            return
        expected, _, _ = trial(folder, "whole")
        for fault in (kill, fill):
            found, errors, left = trial(folder, fault.__name__, fault, args.faults)
            print(f"{fault.__name__}:", checks.listed(left + checks.differences(found, expected)))
            for message, count in errors.items():
                print(f"  {count} x {message}", flush=True)


if __name__ == "__main__":
    main()
