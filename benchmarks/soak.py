"""A long asynchronous run with sandboxed tools, killed at random moments; then a full disk.

python benchmarks/soak.py [--steps 2000] [--kills 50]
"""

import argparse
import json
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import psutil
from soak_checks import Disk, enter_namespace, left_running

import etude
from etude.runs.checksums import find_damage

ENV = """
import etude

class Counts(etude.Env):
    needs_sandbox = True

    async def step(self, action):
        if len(action.messages) > 2:
            letters = sum("a" <= sign <= "z" for sign in action.text)
            return etude.Step(reward=letters / max(len(action.text), 4), done=True)
        box = await self.sandbox()
        await box.write("reply", action.text)
        return etude.Step((await box.run("wc -c < reply")).stdout)
"""
RECIPE = """
model.name = "model"
env = {name = "env.py:Counts", data = "tasks.csv", eval_fraction = 0.1}
rollout = {max_tokens = 4, tasks_per_step = 1, group_size = 4, max_staleness = 2}
algorithm.entropy_weight = 0.05
optimizer.lr = 3e-3
eval.every = 100
checkpoint.every = 5
"""


def start(folder, *words):
    command = [sys.executable, "-m", "etude", "train", "recipe.toml", *words]
    with (folder / "log.txt").open("a") as log:
        return psutil.Popen(command, cwd=folder, stderr=log)


def made(run):
    return max((int(path.stem[5:]) for path in run.glob("checkpoints/step-*")), default=0)


def killed_often(folder, steps, kills):
    """The kills fall in the first half, so that one process lives long enough to show a leak."""
    run, chance, left, torn = folder / "run", random.Random(0), [], 0
    for i, target in enumerate(sorted(chance.sample(range(1, steps // 2), kills))):
        process = start(folder, f"steps={steps}", "--out=run")
        if i % 10 == 0:  # while it starts, loads or cuts its logs back
            time.sleep(chance.uniform(0.5, 8))
        else:
            before = made(run)
            while made(run) < max(target, before + 1):
                assert process.poll() is None, (folder / "log.txt").read_text()[-2000:]
                time.sleep(0.02)
            time.sleep(chance.uniform(0, 0.5))
        while i % 3 == 1 and not any(run.glob("checkpoints/.*.partial")):
            time.sleep(0.001)
        process.send_signal(signal.SIGKILL)
        process.wait()
        torn += any(run.glob("checkpoints/.*.partial")) and i % 10 != 0
        left += left_running(lambda _: True)
    process, memory = start(folder, f"steps={steps}", "--out=run"), []
    first = made(run)
    while process.poll() is None:
        try:
            if first + 50 < (step := made(run)) < steps:
                memory.append((step, process.memory_info().rss / 1e6, process.num_fds()))
        except psutil.Error:
            pass
        time.sleep(0.5)
    left += left_running(lambda _: True)
    result, tenth = etude.Run(run), max(len(memory) // 10, 1)
    rows = result.metrics
    print(f"Kills: {kills}, of which {torn} were inside a checkpoint.")
    print("Exit status:", process.returncode)
    print("Each step once:", [row["step"] for row in rows] == list(range(1, steps + 1)))
    print("Each evaluation once:", [r["step"] for r in result.evals] == [*range(0, steps + 1, 100)])
    print("Each step's episodes:", all(len(result.episodes(r["step"])) == 4 for r in rows))
    print("Unscored:", sum(row["unscored"] for row in rows))
    print(f"Largest logprob_gap: {max(row['logprob_gap'] or 0 for row in rows):.2g}")
    print(
        "Reward, first and last 50 steps:",
        *(f"{fmean(r['reward'] for r in part):.2f}" for part in (rows[:50], rows[-50:])),
    )
    for part in (memory[:tenth], memory[-tenth:]):
        print(
            "Step {:.0f}: {:.0f} MB, {:.0f} descriptors".format(
                *map(median, zip(*part, strict=True))
            )
        )
    print(f"Left running: {len(left)}. Left half-written: {len(list(run.rglob('*.partial')))}")


def on_a_full_disk(folder):
    with Disk(folder, "disk") as disk:
        run = disk.path / "run"
        words = "steps=200", f"--out={run}"
        (folder / "log.txt").unlink()
        with disk.full(room=3 << 20):
            statuses = [start(folder, *words).wait()]
        statuses.append(start(folder, *words).wait())
        lines = (folder / "log.txt").read_text().splitlines()
        print("On a full disk:", *(x for x in lines if x.startswith(("Error", "Traceback"))))
        print("Exit statuses, before and after making room:", *statuses)
        print("Each step once:", [r["step"] for r in etude.Run(run).metrics] == [*range(1, 201)])
        print("Damage:", *map(find_damage, run.glob("checkpoints/step-*")))
        print("State:", json.loads((run / "run.json").read_text())["state"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    enter_namespace()
    from tests.tiny import save_model

    with tempfile.TemporaryDirectory() as scratch:
        save_model((folder := Path(scratch)) / "model")
        (folder / "env.py").write_text(ENV)
        (folder / "recipe.toml").write_text(RECIPE)
        (folder / "tasks.csv").write_text("prompt\n" + "".join(f"Task {i}\n" for i in range(100)))
        killed_often(folder, args.steps, args.kills)
        on_a_full_disk(folder)
