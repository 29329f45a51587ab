"""Each page of `etude view`, over a run of 10,000 steps and 1,000,000 episodes.

python benchmarks/dashboard.py RUN FOLDER

RUN is a real run, such as runs/demo. Its rows and episodes are repeated into FOLDER, under new
steps, tasks and rewards, and each episode gains a word of its own. That takes about 4 GB.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from itertools import cycle
from pathlib import Path

import httpx
from common import print_row
from playwright.sync_api import sync_playwright

import etude

STEPS, EPISODES, GROUP, TASKS = 10_000, 100, 10, 5_000
PAGES = {
    "the list of runs": "runs",
    "curves": "run?run=big",
    "two runs overlaid": "compare?run=big&run=real",
    "episodes": "episodes?run=big",
    "by step": "episodes?run=big&step=17",
    "by task": "episodes?run=big&task=t42",
    "by a rare reward": "episodes?run=big&least=0.9999",
    "by a common reward": "episodes?run=big&most=0.5",
    "by a role that none has": "episodes?run=big&role=judge",
    "by a rare word": "episodes?run=big&text=w4242",
    "by a common word": "episodes?run=big&text=the",
    "by a phrase that none has": "episodes?run=big&text=the the",
    "by a common word and a task": "episodes?run=big&text=the&task=t42",
    "by a common word and an early step": "episodes?run=big&text=the&step=3",
    "by a common word and a rare reward": "episodes?run=big&text=the&least=0.9999",
    "an episode's tokens": "episode?run=big&step=5000&evaluation=0&line=99&tokens=1",
    "a group's tree": "group?run=big&step=5000&evaluation=0&group=9",
    "before and after": "task?run=big&task=t42&evaluation=0",
}


def grow(source, big):
    run, chance = etude.Run(source), random.Random(0)
    small = shutil.ignore_patterns("checkpoints", "pending")
    for dest in (big.with_name("real"), big):
        shutil.copytree(source, dest, ignore=small, dirs_exist_ok=True)
    real = [e for row in run.metrics for e in run.episodes(row["step"])]
    tails = cycle(
        json.dumps({k: v for k, v in e.items() if k not in ("step", "group", "task_id", "reward")})
        for e in real
    )
    with (big / "metrics.jsonl").open("w") as metrics:
        for step, row in zip(range(1, STEPS + 1), cycle(run.metrics)):
            print(json.dumps(row | {"step": step}), file=metrics)
            with (big / f"episodes/step-{step:06}.jsonl").open("w") as file:
                for i in range(EPISODES):
                    number = step * EPISODES + i
                    task = f"t{number // GROUP % TASKS}"
                    head = {"step": step, "group": i // GROUP, "task_id": task}
                    tail = next(tails).replace('"content": "', f'"content": "w{number} ', 1)
                    print(
                        json.dumps(head | {"reward": chance.random()})[:-1],
                        tail[1:],
                        sep=", ",
                        file=file,
                    )


def main(source, folder):
    if not (folder / f"big/episodes/step-{STEPS:06}.jsonl").exists():
        grow(source, folder / "big")
    command = [sys.executable, "-m", "etude", "view", folder, "--port=0"]
    own = os.environ | {"XDG_CACHE_HOME": str(folder / ".cache")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=own) as viewer:
        try:
            measure(viewer.stdout.readline().split()[-1])
            status = Path(f"/proc/{viewer.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) / 1000
            print(f"The viewer's peak: {peak:.0f} MB")
        finally:
            viewer.terminate()


def measure(url):
    started = time.perf_counter()
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        while http.get("/view/api/episodes?run=big").json()["indexing"]:
            time.sleep(2)
    print(f"Indexing: {time.perf_counter() - started:.0f} s")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for i, (name, address) in enumerate(PAGES.items()):
            page.goto("about:blank")
            started = time.perf_counter()
            page.goto(f"{url}/#{address}")
            page.wait_for_selector("main[data-ready]")
            shown = time.perf_counter() - started
            assert page.locator("#trouble").is_hidden(), page.locator("#trouble").inner_text()
            row = {
                "page": name,
                "seconds until it shows": f"{shown:.2f}",
                "and its first curve": "",
            }
            if page.locator(".plot").count():
                page.wait_for_selector(".plot .scatterlayer path", state="attached")
                row["and its first curve"] = f"{time.perf_counter() - started:.2f}"
            print_row(row, i == 0)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
