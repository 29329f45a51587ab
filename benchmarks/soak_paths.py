"""Each kind of work is done three times: undisturbed, killed again and again, and on a disk that
keeps filling. All three must leave the same records and weights, bit for bit.

unshare --mount python benchmarks/soak_paths.py [CASE]... [--kills 12] [--growth]

With --growth, each is instead done undisturbed at its size and at ten times it. It needs root, for
a small tmpfs, and Linux.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from common import HERE, print_row
from safetensors.torch import load_file
from soak import outliving

ENV = """
import etude

def letters(reply):
    return sum("a" <= sign <= "z" for sign in reply) / 4

class Diary(etude.Env):
    turns = 0

    def step(self, action):
        self.turns += 1
        return etude.Step("What happened next?", letters(action.text), done=self.turns == 5)

    async def on_context_full(self, conversation):
        return await conversation.summarize("Sum up.")
"""
RECIPE = """
deterministic = true
model.name = "llama"
env = {name = "env.py:letters", data = "tasks.jsonl", eval_fraction = 0.1}
rollout = {max_tokens = 4, tasks_per_step = 2, group_size = 4}
optimizer.lr = 1e-3
eval = {every = 10, tasks = 4}
checkpoint.every = 3
"""
STAGES = """
[stages.sft]
algorithm.name = "sft"
env = {name = "chat", data = "chats.jsonl", eval_fraction = 0.1}
rollout.max_tokens = 64
[stages.play]
trains = false
rollout = {regex = "[a-zA-Z]", temperature = 20}
[stages.rm]
algorithm.name = "reward"
env = {name = "chat", data = "stage:play", eval_fraction = 0.2}
[stages.rl]
env.reward_models.learned = {name = "stage:rm", weight = 0.1}
"""
TRAIN, PAIRS = "train recipe.toml steps={steps}", "env.name=chat env.data=pairs.jsonl"
CASES = {
    "hybrid experts, top-p": f"{TRAIN} model.name=qwen3_next rollout.top_p=0.9",
    "QLoRA": f"{TRAIN} model.quantization=nf4 model.lora_rank=4",
    "format": f"{TRAIN} rollout.regex=[a-zA-Z]{{{{3}}}}",
    "summaries": f"{TRAIN} env.name=env.py:Diary rollout.max_context=160 rollout.tasks_per_step=1",
    "DPO": f"{TRAIN} {PAIRS} algorithm.name=dpo rollout.max_tokens=64",
    "KTO": f"{TRAIN} {PAIRS} algorithm.name=kto rollout.max_tokens=64",
    "distillation": f"{TRAIN} algorithm.name=distill algorithm.loss=forward_kl "
    "policies.teacher.name=qwen3",
    "stages": "train stages.toml steps={steps}",
    "evaluation": "eval recipe.toml eval.tasks={steps} eval.samples=16 rollout.concurrency=16",
}
STEPS, ROWS_A_STEP = 20, 20
TIMES = ("seconds", "_wait")
"""The ends of the keys that may differ."""
START = multiprocessing.get_context("forkserver")


def write_data(folder, steps):
    rows = [{"prompt": f"Task {i}"} for i in range(steps * ROWS_A_STEP)]
    columns = {"tasks": {}, "chats": {"answer": "yes"}, "pairs": {"chosen": "y", "rejected": "N"}}
    for name, more in columns.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r | more) + "\n" for r in rows))


def work(folder, words):
    """One `etude` command, forked from a process that has made its imports."""
    from etude.cli.main import main

    os.chdir(folder)
    with open("log.txt", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["etude", *words]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        main()
    finally:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        used = [usage.ru_utime + usage.ru_stime, (usage.ru_maxrss - before) / 1000]
        Path("used.json").write_text(json.dumps(used))


def start(folder, command, out):
    process = START.Process(target=work, args=(folder, [*command.split(), f"--out={out}"]))
    process.start()
    return process


def finish(folder, command, out):
    """Returns the processor's seconds, and the peak of memory above the imports'."""
    (process := start(folder, command, out)).join()
    if process.exitcode:
        sys.exit((folder / "log.txt").read_text()[-3000:])
    return json.loads((folder / "used.json").read_text())


def records(run):
    """All that a run keeps of its steps, evaluations and episodes, and its last weights."""
    found = {}
    for pattern in ("metrics.jsonl", "evals.jsonl", "*episodes/step-*.jsonl"):
        for path in run.rglob(pattern):
            rows = map(json.loads, path.read_bytes().splitlines())
            kept = [{k: v for k, v in row.items() if not k.endswith(TIMES)} for row in rows]
            if not (run / "checkpoints").exists() and (run / "eval_tasks.jsonl").exists():
                # A stored evaluation carries on with an empty KV cache, which rounds otherwise.
                for turn in (t for row in kept if "branches" in row for t in row["turns"]):
                    del turn["logprobs"]
            found[path.relative_to(run)] = kept
    for checkpoints in run.rglob("checkpoints"):
        for path in max(checkpoints.glob("step-*")).rglob("*model*.safetensors"):
            weights = {name: x.float().tolist() for name, x in load_file(path).items()}
            found[path.relative_to(run)] = weights
    return found


def differences(run, expected):
    found = records(run)
    names = [name for name in {*found, *expected} if found.get(name) != expected.get(name)]
    names += [path.relative_to(run) for path in run.rglob("*.partial")]
    return ", ".join(sorted(map(str, names))[:4]) or "none"


def progress(run):
    return sum(p.stat().st_size for p in run.rglob("*episodes/step-*.jsonl"))


def killed(folder, command, kills):
    """Kills fall at random shares of the work. Returns their number, and the processes left."""
    chance, whole, made, left = random.Random(0), progress(folder / "whole"), 0, []
    for share in sorted(chance.random() for _ in range(kills)):
        process = start(folder, command, "killed")
        time.sleep(chance.uniform(0, 1))
        while process.is_alive() and size_or_zero(folder / "killed") < share * whole:
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.1))
        try:
            children = psutil.Process(process.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            break
        process.kill()
        process.join()
        made += process.exitcode < 0
        left += outliving(children)
    finish(folder, command, "killed")
    return made, len(left)


def size_or_zero(run):
    try:
        return progress(run)
    except FileNotFoundError:  # a resume is cutting its logs back
        return 0


def filled(folder, command, times):
    """The disk grows a little whenever it is full. Returns the stops, and how many said why."""
    (disk := folder / "disk").mkdir(exist_ok=True)
    needed = sum(p.stat().st_size + 4096 for p in (folder / "whole").rglob("*"))
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4096", "none", disk], check=True)
    try:
        for stops in range(4 * times):
            room = f"remount,size={8192 + stops * needed // times}"
            subprocess.run(["mount", "-o", room, disk], check=True)
            (process := start(folder, command, "disk/run")).join()
            if not process.exitcode:
                break
        shutil.copytree(disk / "run", folder / "filled")
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    log = (folder / "log.txt").read_text()
    errors = [line for line in log.splitlines() if line.startswith("Error:")]
    return stops, 0 if "Traceback" in log else sum("full" in e or "space" in e for e in errors)


def soak(folder, command, kills):
    write_data(folder, STEPS)
    command = command.format(steps=STEPS)
    finish(folder, command, "whole")
    expected = records(folder / "whole")
    made, left = killed(folder, command, kills)
    stops, explained = filled(folder, command, kills)
    return {
        "kills": made,
        "processes left": left,
        "differences after kills": differences(folder / "killed", expected),
        "full disks, and those explained": f"{stops}, {explained}",
        "differences after those": differences(folder / "filled", expected),
    }


def growth(folder, command):
    used = []
    for steps in (STEPS, 10 * STEPS):
        write_data(folder, steps)
        used.append(finish(folder, command.format(steps=steps), f"steps-{steps}"))
    seconds, memory = zip(*used, strict=True)
    return {
        "processor's seconds": "{:.1f} to {:.1f}".format(*seconds),
        "MB": "{:.0f} to {:.0f}".format(*memory),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"from {'; '.join(CASES)}")
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--keep", action="store_true", help="leave the folders, to read them")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    START.set_forkserver_preload(["__main__", "etude.cli.main", "etude.service.preload"])
    sys.path.append(str(HERE.parent))
    from tests.tiny import save_model

    for i, case in enumerate(args.cases or CASES):
        folder = Path(tempfile.mkdtemp(prefix="soak-"))
        for family in ("llama", "qwen3", "qwen3_next"):
            save_model(folder / family, family)
        files = {"env.py": ENV, "recipe.toml": RECIPE, "stages.toml": RECIPE + STAGES}
        for name, text in files.items():
            (folder / name).write_text(text)
        command = CASES[case]
        row = growth(folder, command) if args.growth else soak(folder, command, args.kills)
        print_row({"case": case, **row}, header=i == 0)
        if not args.keep:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
