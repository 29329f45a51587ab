"""How many episodes the driver can keep going, with engines that only wait.

python benchmarks/in_flight.py [--episodes 10000] [--seconds 20]

The loop, templates, tokenizer, routing, Ray's messages and the run folder are the real ones. The
simulated samplers take a random time for each reply, and the learner none at all.
"""

import argparse
import asyncio
import random
import resource
import tempfile
import threading
import time
from statistics import median

import numpy as np
from common import MODEL, print_row

import etude
from etude.core.engines import ForwardOutput, Sample
from etude.engines.spec import Engines, EngineSpec, ModelInfo
from etude.training import policies

TURNS, REPLY_TOKENS, GROUP, STALENESS = 3, 64, 8, 4
PROMPT = "Solve the problem below, and use the tool when you need it. " * 20


class Sampler:
    def __init__(self, seconds):
        self.seconds, self.version = seconds, 0

    async def sample(self, requests):
        await asyncio.sleep(self.seconds * random.uniform(0.5, 1.5))
        count = REPLY_TOKENS
        replies = ([*random.choices(range(300, 9000), k=count - 1), 2] for _ in requests)
        return [Sample(own, [-1.0] * count, [self.version] * count, "stop") for own in replies]

    def update_weights(self, version):
        self.version = version

    def counters(self):
        return {"tokens_sampler": 0}

    def step(self):
        return False


class Learner:
    is_rank0 = True

    def forward(self, data, *_):
        sizes = (sum(len(branch.targets) for branch in datum.branches) for datum in data)
        return ForwardOutput([np.full(size, -1.0, np.float32) for size in sizes])

    forward_backward = forward

    def step(self, lr):
        return 1.0

    def save(self, folder, *_):
        folder.mkdir(parents=True, exist_ok=True)

    export = save


class NoWeights(Engines):
    def update_weights(self, version, source=None):
        self.sampler.update_weights(version)


def simulated(seconds):
    class Simulated(EngineSpec):
        def build(self, learns, samples, *_):
            facts = ModelInfo("cpu", "float32", 49152, True, 1, 4096, [2], None, "")
            return NoWeights(
                facts, Learner() if learns else None, Sampler(seconds) if samples else None
            )

    return Simulated


class Counted(etude.Env):
    open = turns = 0

    async def reset(self, task):
        Counted.open += 1
        self.turn = 0
        return task.messages

    async def step(self, action):
        Counted.turns += 1
        self.turn += 1
        return etude.Step(f"The tool gave {self.turn}.", random.random(), self.turn == TURNS)

    async def close(self):
        Counted.open -= hasattr(self, "turn")


def watch(marks):
    while True:
        time.sleep(0.5)
        marks.append((time.perf_counter(), time.process_time(), Counted.turns, Counted.open))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=20, help="for a reply, on average")
    parser.add_argument("--steps", type=int, default=7)
    args = parser.parse_args()
    policies.Blueprint, marks = simulated(args.seconds), []
    threading.Thread(target=watch, args=(marks,), daemon=True).start()
    tasks = args.episodes // GROUP // 2
    # A group keeps its seats until its last episode ends, so there are more seats than episodes.
    rollout = {"tasks_per_step": tasks, "group_size": GROUP, "max_staleness": STALENESS}
    with tempfile.TemporaryDirectory() as scratch:
        rows = etude.train(
            model=MODEL,
            env=Counted,
            data=[{"prompt": f"{PROMPT}Problem {i}."} for i in range(tasks * args.steps)],
            steps=args.steps,
            rollout=rollout | {"concurrency": round(1.4 * args.episodes)},
            cluster={"placement": "disaggregated", "samplers": 4, "transfer": "files"},
            eval={"every": 0},
            out=f"{scratch}/run",
        ).metrics
    full = [i for i, mark in enumerate(marks) if mark[3] >= args.episodes]
    seconds, busy, turns = (marks[full[-1]][k] - marks[full[0]][k] for k in range(3))
    own = {
        "in flight, most": max(mark[3] for mark in marks),
        "in flight, median": round(median(mark[3] for mark in marks[full[0] : full[-1]])),
        "for seconds": round(seconds),
        "finished": sum(row["episodes"] - row["unscored"] for row in rows),
        "turns a second": round(turns / seconds),
        "driver's CPU, ms a turn": f"{1000 * busy / turns:.2f}",
        "driver's GB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f}",
    }
    print_row(own, True)


if __name__ == "__main__":
    main()
