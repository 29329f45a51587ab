"""One environment server, holding many calculator episodes at once.

python benchmarks/env_server.py

The client is Etude's own. No episode gets a reply until every one of them is open and waiting.
"""

import argparse
import asyncio
import os
import re
import secrets
import subprocess
import sys
import time

import psutil
from common import print_row

from etude.envs.workload import load_workload
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.groups import play_groups
from etude.rollout.policies.scripted import TextPolicy
from etude.training.recipe import load_recipe
from etude.training.replay import context_without_model
from etude.training.resources import RunResources


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    count = parser.parse_args().episodes
    os.environ["ETUDE_ENV_TOKEN"] = secrets.token_urlsafe()
    command = [sys.executable, "-m", "etude", "env", "serve", "calculator", "--port=0"]
    with subprocess.Popen(
        [*command, f"--max-episodes={count}"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().split()[-1]
            for wave in range(2):
                print_row(play(url, count, psutil.Process(server.pid)), header=not wave)
        finally:
            server.terminate()


def play(url, count, server):
    recipe = load_recipe(None, {"env": {"name": url}, "rollout": {"concurrency": count}})
    (part,), shared = load_workload(recipe.env).parts, RunResources(recipe)
    (home,) = load_workload(load_recipe("calculator", {}).env).parts
    answers = {task.prompt: task.answer for task in home.train}
    everyone, seen = asyncio.Barrier(count), {}

    async def speak(messages, tools):
        said = messages[-1]["content"]
        if result := re.fullmatch(r"Result: (\d+)", said):
            return f"<answer>{result[1]}</answer>"
        if await everyone.wait() == 0:
            seen["open"], seen["memory"] = time.perf_counter(), server.memory_info().rss
            seen["connections"] = sum(c.status == "ESTABLISHED" for c in server.net_connections())
        return f"<calc>{answers[said]}+0</calc>"

    ctx = context_without_model(recipe, shared, part, lambda role: (role, TextPolicy(speak)))
    with EventLoopThread(60) as background:
        background.closers.append(shared.close)
        started = time.perf_counter()
        groups = background.wait(background.submit(play_groups(ctx, part.train[:count], 1, 0)))
        ended = time.perf_counter()
    time.sleep(1)
    return {
        "open at once": seen["connections"],
        "earned 1": sum(episode.reward == 1 for (episode,) in groups),
        "to open them, s": f"{seen['open'] - started:.1f}",
        "steps a second": f"{2 * count / (ended - seen['open']):.0f}",
        "server's MB": f"{seen['memory'] / 1e6:.0f}",
        "threads, descriptors after": f"{server.num_threads()}, {server.num_fds()}",
    }


if __name__ == "__main__":
    main()
