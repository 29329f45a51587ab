"""A long asynchronous run with sandboxed tools, killed at random moments; then a full disk.

python benchmarks/soak.py [--steps 2000] [--kills 50]
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import psutil
from common import HERE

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


def outliving(children):
    alive = psutil.wait_procs(children, timeout=5)[1]
    return [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]


def killed_often(folder, steps, kills):
    """The kills fall in the first half, so that one process lives long enough to show a leak."""
    run, chance, left, torn, seen = folder / "run", random.Random(0), [], 0, set()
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
        children = process.children(recursive=True)
        while i % 3 == 1 and not any(run.glob("checkpoints/.*.partial")):
            time.sleep(0.001)
        process.send_signal(signal.SIGKILL)
        process.wait()
        torn += any(run.glob("checkpoints/.*.partial")) and i % 10 != 0
        left += outliving(children)
    process, memory = start(folder, f"steps={steps}", "--out=run"), []
    first = made(run)
    while process.poll() is None:
        try:
            if first + 50 < (step := made(run)) < steps:
                memory.append((step, process.memory_info().rss / 1e6, process.num_fds()))
                seen.update(process.children(recursive=True))
        except psutil.Error:
            pass
        time.sleep(0.5)
    left += outliving(list(seen))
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
    """A small tmpfs in a mount namespace of its own, which the run fills."""
    (folder / "disk").mkdir()
    train = f"{sys.executable} -m etude train recipe.toml steps=200 --out=disk/run 2>> full.txt"
    script = f"mount -t tmpfs -o size=3m none disk && {train}; echo $? && "
    script += f"mount -o remount,size=64m disk && {train}; echo $? && cp -r disk/run filled"
    said = subprocess.check_output(
        ["unshare", "--mount", "sh", "-c", script], cwd=folder, text=True
    )
    lines, run = (folder / "full.txt").read_text().splitlines(), folder / "filled"
    print("On a full disk:", *(line for line in lines if line.startswith(("Error", "Traceback"))))
    print("Exit statuses, before and after making room:", *said.split())
    print("Each step once:", [r["step"] for r in etude.Run(run).metrics] == list(range(1, 201)))
    print("Damage:", *map(find_damage, run.glob("checkpoints/step-*")))
    print("State:", json.loads((run / "run.json").read_text())["state"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    sys.path.append(str(HERE.parent))
    from tests.tiny import save_model

    with tempfile.TemporaryDirectory() as scratch:
        save_model((folder := Path(scratch)) / "model")
        (folder / "env.py").write_text(ENV)
        (folder / "recipe.toml").write_text(RECIPE)
        (folder / "tasks.csv").write_text("prompt\n" + "".join(f"Task {i}\n" for i in range(100)))
        killed_often(folder, args.steps, args.kills)
        on_a_full_disk(folder)
