"""How many turns a second the rollouts can play, when the engines take no time.

python benchmarks/rollouts.py [--workers 0 2] [--in-flight 100 1000 10000] [--episodes 10000]

It times one whole training step. The loop, chat template, tokenizer, environments, advantages and
run folder are the real ones. The scripted sampler answers at once, and the learner does nothing.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
from unittest.mock import patch

import numpy as np
import psutil
from common import MODEL, measure, print_row

import etude
from etude.core.engines import ForwardOutput, Sample

TURNS, REPLY_TOKENS, GROUP, STOP_ID = 3, 64, 8, 2
PROMPT = "Solve the problem below, and use the tool when you need it. " * 20
REPLIES = [[*random.choices(range(300, 9000), k=REPLY_TOKENS - 1), STOP_ID] for _ in range(997)]


class ScriptedSampler:
    version = 0

    async def sample(self, requests):
        await asyncio.sleep(0)
        replies = (list(REPLIES[request.seed % len(REPLIES)]) for request in requests)
        logprobs = [-1 - random.random() / 1000 for _ in range(REPLY_TOKENS)]
        return [Sample(reply, logprobs, [0] * REPLY_TOKENS, "stop") for reply in replies]

    def counters(self):
        """The step's row has the difference of each counter, so it gets the CPU time too."""
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        seconds = [sum(process.cpu_times()[:2]) for process in processes]
        return {"tokens_sampler": 0, "cpu_all": sum(seconds), "cpu_trainer": seconds[0]}

    def update_weights(self, version):
        pass

    def sleep(self):
        pass


class IdleLearner:
    def forward(self, data, *_):
        sizes = (sum(len(branch.targets) for branch in datum.branches) for datum in data)
        return ForwardOutput([np.full(size, -1.0, np.float32) for size in sizes])

    forward_backward = forward

    def step(self, lr):
        return 1.0

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)


class ThreeTurns(etude.Env):
    async def reset(self, task):
        self.turn = 0
        return task.messages

    async def step(self, action):
        self.turn += 1
        return etude.Step(f"The tool gave {self.turn}.", random.random(), self.turn == TURNS)


def trial(workers, in_flight, episodes):
    from etude.engines.deployment import Deployment
    from etude.engines.local import PolicyEngines
    from etude.engines.spec import ModelInfo

    info = ModelInfo("cpu", "float32", 49152, True, 1, 4096, [STOP_ID], None, "", {})
    engines = {"default": PolicyEngines(info, ScriptedSampler(), IdleLearner())}
    tasks = episodes // GROUP
    rollout = {"tasks_per_step": tasks, "group_size": GROUP}
    with tempfile.TemporaryDirectory() as out:
        with patch.object(Deployment, "start_engines", return_value=engines):
            run = etude.train(
                model=MODEL,
                env=ThreeTurns,
                data=[{"prompt": f"{PROMPT}Problem {i}."} for i in range(tasks)],
                # The evaluation before the step waits for the workers to start.
                eval_data=[{"prompt": f"Warm up {i}."} for i in range(GROUP)],
                steps=1,
                rollout=rollout | {"concurrency": in_flight, "workers": workers},
                out=f"{out}/run",
                quiet=True,
            )
        print(json.dumps(run.metrics[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--in-flight", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--episodes", type=int, default=10_000)
    args = parser.parse_args()
    cases = [(workers, count) for workers in args.workers for count in args.in_flight]
    for i, (workers, in_flight) in enumerate(cases):
        output, _, peak = measure(__file__, "trial", workers, in_flight, args.episodes)
        row = json.loads(output)
        turns = row["turns"] * row["episodes"]
        assert turns == TURNS * args.episodes and not row["unscored"]
        figures = {
            "workers": workers,
            "in flight": f"{in_flight:,}",
            "turns a second, rollouts": f"{turns / row['learner_wait']:,.0f}",
            "whole step": f"{turns / row['seconds']:,.0f}",
            "CPU ms a turn": f"{1000 * row['cpu_all'] / turns:.2f}",
            "in the trainer": f"{1000 * row['cpu_trainer'] / turns:.2f}",
            "peak GB": f"{peak:.1f}",
        }
        print_row(figures, i == 0)


if __name__ == "__main__":
    if sys.argv[1:2] == ["trial"]:
        trial(*map(int, sys.argv[2:]))
    else:
        main()
