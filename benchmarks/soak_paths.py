"""Each kind of work is done three times: undisturbed, killed again and again, and on a disk that
keeps filling. All three must leave the same records and weights, and nothing else.

python benchmarks/soak_paths.py [CASE]... [--faults 8] [--growth]

With --growth, each is instead done undisturbed at its size and at ten times it. It needs Linux and
root, for a tmpfs; `make sandbox images` for containers; and for vLLM, its folder in ETUDE_VLLM.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import soak_checks as checks
from common import print_row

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
rollout = {max_tokens = 4, tasks_per_step = 2, group_size = 4}
optimizer.lr = 1e-3
eval = {every = 10, tasks = 4}
checkpoint.every = 3
"""
LETTERS = 'env = {name = "env.py:letters", data = "tasks.jsonl", eval_fraction = 0.1}'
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
AGENT = """
algorithm.entropy_weight = 0.1
[env]
name = "harbor"
data = "harbor"
eval_fraction = 0.1
agent = '''
asked='{"model": "etude", "messages": [{"role": "user", "content": "'$TASK'"}]}'
key="Authorization: Bearer $OPENAI_API_KEY"
wget -qO- --header "$key" --post-data "$asked" $OPENAI_BASE_URL/chat/completions \\
    | grep -o '"content": *"[a-z]' > reply; true
'''
"""
HARBOR = {
    "task.toml": "",
    "instruction.md": "Task {number}",
    "tests/test.sh": "grep -c . reply > /logs/verifier/reward.txt",
    "solution/solve.sh": "echo yes > reply",
}
DOCKERFILE = """
FROM scratch
COPY files /
RUN ["/bin/busybox", "--install", "-s", "/bin"]
WORKDIR /app
"""
GAME = """
env = {name = "gomoku", size = 3, row = 3, opponent = "policy", view = "moves", legal_only = true}
policies.earlier = {past = "default", pool_every = 4}
roles.opponent = "earlier"
"""
CURATOR = """
algorithm.entropy_weight = 0.1
env.name = "parcels"
env.skills = {curate = true, group_by = "town", stream = 3, judge_weight = 0}
policies.executor.name = "qwen3"
roles.executor = "executor"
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
    "containers": "train agent.toml steps={steps} rollout.tasks_per_step=1 rollout.group_size=2",
    "workers": f"{TRAIN} rollout.workers=2",
    "self-play": "train game.toml steps={steps} eval.games=4 rollout.tasks_per_step=1",
    "curator": "train curator.toml steps={steps} rollout.tasks_per_step=1 "
    "env.skills.executor_max_tokens=4",
    "control": "control train quadruped steps={steps} rollout.envs=4 checkpoint.every=3 "
    "eval.every=10 eval.episodes=2 eval.env.seconds=1",
    "vLLM": f"{TRAIN} model.name=wide deterministic=false sampler.backend=vllm "
    f"sampler.venv={os.path.abspath(os.environ.get('ETUDE_VLLM', 'vllm-env'))}",
}
INEXACT = ("control", "vLLM")
CHILDREN = {"workers": "etude.workers.process", "vLLM": "vllm.entrypoints"}
"""Part of the command of the children that every other kill is aimed at."""
STEPS, ROWS_A_STEP = 20, 20
START = multiprocessing.get_context("forkserver")


def write_files(folder):
    from tests.sampler.vllm_servers import WIDE
    from tests.sandbox.containers import copy_with_libraries
    from tests.tiny import save_model

    for family in ("llama", "qwen3", "qwen3_next"):
        save_model(folder / family, family, max_position_embeddings=8192)
    save_model(folder / "wide", **WIDE)
    recipes = {"recipe": LETTERS, "stages": LETTERS + STAGES}
    for name, text in (recipes | {"agent": AGENT, "game": GAME, "curator": CURATOR}).items():
        (folder / f"{name}.toml").write_text(RECIPE + text)
    (folder / "env.py").write_text(ENV)
    with suppress(OSError):  # only containers need them
        copy_with_libraries(folder / "image/files", "/bin/busybox", "/bin/bash")
        (folder / "image/Dockerfile").write_text(DOCKERFILE)


def write_data(folder, steps):
    rows = [{"prompt": f"Task {i}"} for i in range(steps * ROWS_A_STEP)]
    columns = {"tasks": {}, "chats": {"answer": "yes"}, "pairs": {"chosen": "y", "rejected": "N"}}
    for name, more in columns.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r | more) + "\n" for r in rows))
    for number in range(2 * steps):
        for name, text in HARBOR.items():
            (path := folder / f"harbor/{number}/{name}").parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.format(number=number))
        with suppress(FileExistsError):
            (folder / f"harbor/{number}/environment").symlink_to(folder / "image")


def work(disk, command):
    """One `etude` command, forked from a process that has made its imports."""
    from etude.cli.main import main

    os.chdir(disk.path.parent)
    os.environ |= disk.environment | {"BUILDAH_ISOLATION": "chroot"}
    tempfile.tempdir = None
    with disk.log.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["etude", *command.split(), f"--out={disk.path}/run"]
    main()


class Trial:
    """A case's command, which is given again whenever a fault has ended it."""

    def __init__(self, case, disk, steps=STEPS):
        self.case, self.disk, self.command = case, disk, CASES[case].format(steps=steps)
        self.chance, self.faults, self.wrong = random.Random(0), 0, []
        self._process, self._before = None, checks.processes()

    def progress(self):
        with suppress(FileNotFoundError):  # a resume is cutting its logs back
            logs = [*self.disk.path.glob("run/**/*episodes/step-*.jsonl")]
            return sum(p.stat().st_size for p in logs or self.disk.path.glob("run/metrics.jsonl"))
        return 0

    def reaches(self, progress):
        """False if it finishes first."""
        if self._process is None:
            self._process = START.Process(target=work, args=(self.disk, self.command))
            self._process.start()
        while self._process.is_alive() and self.progress() < progress:
            self._process.join(0.02)
        self._process.join(self.chance.uniform(0, 0.2))
        if self._process.exitcode:
            sys.exit(self.disk.log.read_text()[-3000:])
        return self._process.is_alive()

    def kill(self):
        victims = [psutil.Process(self._process.pid)]
        if is_child := self.case in CHILDREN and self.faults % 2:
            while not (victims := self._children()) and self._process.is_alive():
                time.sleep(0.02)
        with suppress(IndexError, psutil.NoSuchProcess):  # it has finished
            self.chance.choice(victims).kill()
            self.faults += 1
        if not is_child:
            self._wait()

    def fill(self):
        said = self.disk.log.stat().st_size if self.disk.log.exists() else 0
        with self.disk.full(int(10 ** self.chance.uniform(3, 6))):
            self.faults += (has_failed := self._wait())
        log = self.disk.log.read_bytes()[said:].decode(errors="replace")
        error = log.rpartition("Error: ")[2]
        if has_failed and ("Traceback" in log or not checks.says_full(error)):
            self.wrong.append(f"UNEXPLAINED {error[-200:]!r}")

    def finish(self):
        """Returns the records."""
        self.reaches(float("inf"))
        self._wait()
        self.wrong += self.disk.litter()
        return checks.records(self.disk.path / "run", self.case not in INEXACT)

    def _children(self):
        found = {p: checks.command_of(p) for p in checks.processes()}
        return [
            p for p, line in found.items() if CHILDREN[self.case] in line and "reaper" not in line
        ]

    def _wait(self):
        """Returns whether it failed."""
        process, self._process = self._process, None
        process.join()
        self.wrong += checks.left_running(lambda process: process not in self._before)
        return process.exitcode != 0


def soak(folder, case, faults):
    """Faults fall at random shares of the work, and the first as it starts."""
    write_data(folder, STEPS)
    with checks.Disk(folder, "whole") as disk:
        expected = (trial := Trial(case, disk)).finish()
        whole, row = trial.progress(), {"wrong": checks.listed(trial.wrong)}
    for name, fault in {"kills": Trial.kill, "full disks": Trial.fill}.items():
        with checks.Disk(folder, fault.__name__) as disk:
            trial = Trial(case, disk)
            for share in [0, *sorted(trial.chance.uniform(0, 0.9) for _ in range(faults - 1))]:
                if trial.reaches(share * whole):
                    fault(trial)
            found = trial.finish()
            wrong = trial.wrong + checks.differences(found, expected)
        row |= {name: trial.faults, f"wrong after {name}": checks.listed(wrong)}
    return row


def growth(folder, case):
    used = []
    for steps in (STEPS, 10 * STEPS):
        write_data(folder, steps)
        with checks.Disk(folder, f"steps-{steps}") as disk, checks.measured(used):
            Trial(case, disk, steps).finish()
    return checks.growth_row(used)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"from {'; '.join(CASES)}")
    parser.add_argument("--faults", type=int, default=8, help="kills, and as many full disks")
    parser.add_argument("--growth", action="store_true")
    parser.add_argument("--keep", action="store_true", help="leave the logs and the results")
    args = parser.parse_args()
    checks.enter_namespace()
    START.set_forkserver_preload(["__main__", "etude.cli.main", "etude.service.preload"])
    (first := START.Process()).start()  # which waits for those imports
    first.join()
    for i, case in enumerate(args.cases or CASES):
        with checks.workplace(args.keep) as folder:
            write_files(folder)
            row = growth(folder, case) if args.growth else soak(folder, case, args.faults)
        print_row({"case": case, **row}, header=i == 0)


if __name__ == "__main__":
    main()
