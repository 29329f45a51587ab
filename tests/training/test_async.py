"""Sampling that goes on while the learner works."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from statistics import fmean

import pytest

import etude
from etude.sampler.engine import Engine
from etude.sampler.runners import TreeRunner
from tests.tiny import plain_scores, stock
from tests.training.toys import TASKS, lower_case


class SlowFirst(etude.Env):
    def reset(self, task):
        self.wait = 1.0 if task.id == 0 else 0.0
        return task.messages

    async def step(self, action):
        await asyncio.sleep(self.wait)
        return etude.Step(reward=lower_case(action.text, None), done=True)


@pytest.mark.parametrize(
    "model", [{}, pytest.param({"lora_rank": 8}, marks=pytest.mark.slow)], ids=["full", "lora"]
)
def test_the_reward_rises_and_drift_is_kept_apart_from_the_gap(train, model):
    run = train(steps=60 if model else 40, model=model, rollout={"max_staleness": 2})
    rows = run.metrics
    assert fmean(row["reward"] for row in rows[-5:]) > rows[0]["reward"] + 0.25
    assert all(row["logprob_gap"] < 1e-3 for row in rows[3::4])
    assert max(row["drift"] or 0 for row in rows) > 1e-2
    assert max(row["staleness_max"] for row in rows) == 2


def test_a_slow_task_is_trained_in_its_turn_and_the_bound_holds(train):
    run = train(env=SlowFirst, steps=6, rollout={"max_staleness": 2})
    played = Counter()
    for row in run.metrics:
        episodes = run.episodes(row["step"])
        played.update(episode["task_id"] for episode in episodes)
        versions = {v for e in episodes for turn in e["turns"] for v in turn["versions"]}
        assert versions <= set(range(row["step"] - 3, row["step"])) and row["dropped_tasks"] == {}
        assert row["staleness_max"] == row["step"] - 1 - min(versions)
    assert played == dict.fromkeys(range(len(TASKS)), 16)


def test_weights_change_in_the_middle_of_a_reply_and_each_token_keeps_its_own(
    train, tiny, monkeypatch
):
    def one_token_beside_the_learner(engine, step=Engine.step):
        if threading.current_thread() is threading.main_thread():
            return step(engine)
        if not begun.is_set() and step(engine):
            begun.set()
        return False

    def waits_for_that_token(scores, inputs):
        begun.wait()
        return scores.logprobs.mean()

    begun = threading.Event()
    monkeypatch.setattr(Engine, "step", one_token_beside_the_learner)
    rollout = {"max_staleness": 3, "max_tokens": 40, "tasks_per_step": 1, "concurrency": 8}
    settings = {"algorithm": {"loss": waits_for_that_token}, "checkpoint": {"every": 1, "keep": 9}}
    run = train(steps=4, rollout=rollout, **settings)
    nets = [
        stock(tiny()),
        *(stock(run.path / f"checkpoints/step-{i:06}/default") for i in (1, 2, 3)),
    ]
    episodes = [episode for step in (1, 2, 3, 4) for episode in run.episodes(step)]
    assert any(len(set(episode["turns"][0]["versions"])) > 1 for episode in episodes)
    for episode in episodes:
        (turn,), (tokens,) = episode["turns"], episode["branches"]
        scores = [plain_scores(net, tokens, range(turn["start"], turn["end"]))[0] for net in nets]
        expected = [scores[version][i].item() for i, version in enumerate(turn["versions"])]
        assert turn["logprobs"] == pytest.approx(expected, abs=1e-3)


def test_sampling_goes_on_while_the_learner_works(train):
    finished = []

    def reward(reply):
        finished.append(reply)
        return lower_case(reply, None)

    def waits_for_the_next_batch(scores, inputs):
        while len(finished) < 64:  # the test's time limit ends a wait that is in vain
            time.sleep(0.01)
        return -(scores.logprobs * inputs["advantages"]).sum()

    settings = {"rollout": {"max_staleness": 1, "concurrency": 8}, "env": reward}
    run = train(algorithm={"loss": waits_for_the_next_batch}, **settings)
    assert [row["staleness"] for row in run.metrics] == [0, 1]


def test_nothing_is_sampled_after_a_signal_has_torn_the_cache(train, monkeypatch, tmp_path):
    def torn(runner, *arguments, compute=TreeRunner._compute):
        on_main = threading.current_thread() is threading.main_thread()
        if tears or (on_main and (tmp_path / "run/episodes/step-000001.jsonl").exists()):
            tears.append(on_main)
            raise KeyboardInterrupt
        time.sleep(0 if on_main else 0.1)
        return compute(runner, *arguments)

    tears = []
    monkeypatch.setattr(TreeRunner, "_compute", torn)
    with pytest.raises(KeyboardInterrupt):
        train(steps=9, rollout={"max_staleness": 2}, sampler={"max_batch": 2})
    assert tears == [True] and list(tmp_path.glob("run/checkpoints/step-*"))


def test_evaluation_and_training_share_the_limit_on_episodes_in_flight(train):
    class Counted(etude.Env):
        async def step(self, action):
            counts.append(counts[-1] + 1)
            await asyncio.sleep(0.05)
            counts.append(counts[-1] - 1)
            return etude.Step(reward=len(action.text), done=True)

    counts, rollout = [0], {"max_staleness": 2, "concurrency": 4, "group_size": 2}
    train(env=Counted, steps=3, rollout=rollout, eval_data=TASKS[:8], eval={"every": 1})
    assert max(counts) <= 4


def test_each_sides_waiting_adds_up_to_a_synchronous_step(train):
    for row in train().metrics:
        assert 0 < row["sampler_wait"] < row["seconds"] and 0 < row["learner_wait"] < row["seconds"]
        assert (row["staleness_max"], row["drift"]) == (0, None)


HELD = """
import os, time

def reward(reply, task):
    if str(task.id) == os.environ.get("HOLD"):
        time.sleep(600)
    with open("marks", "a") as file:
        file.write(f"{task.id}\\n")
    return len(set(reply))
"""


@pytest.mark.parametrize(
    "number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_finished_episodes_survive_a_restart_and_each_task_is_trained_once(
    tiny, tmp_path, cli, train, number
):
    slow = train("order", steps=2, rollout={"tasks_per_step": 2}).episodes(2)[0]["task_id"]
    (tmp_path / "env.py").write_text(HELD)
    (tmp_path / "tasks.json").write_text(json.dumps(TASKS))
    (tmp_path / "r.toml").write_text(
        f"steps = 6\nmodel.name = '{tiny()}'\n"
        "env = {name = 'env.py:reward', data = 'tasks.json'}\n"
        "rollout = {max_tokens = 4, tasks_per_step = 2, max_staleness = 2}\ncheckpoint.every = 1\n"
    )
    arguments = ["train", "r.toml", "--out", "run"]

    def kept():
        files = (tmp_path / "run/pending").glob("step-00000[234].jsonl")
        return sum(path.read_text().count("\n") for path in files)

    held = os.environ | {"HOLD": str(slow)}
    with subprocess.Popen(
        [sys.executable, "-m", "etude", *arguments], cwd=tmp_path, env=held
    ) as run:
        try:
            while kept() < 5 * 8:  # steps 2 to 4, but for the slow task
                assert run.poll() is None
                time.sleep(0.05)
        finally:
            run.send_signal(number)
    assert "40 episodes had finished" in cli(*arguments).stderr
    run = etude.Run(tmp_path / "run")
    trained = Counter(str(e["task_id"]) for step in range(1, 7) for e in run.episodes(step))
    assert trained == Counter((tmp_path / "marks").read_text().split())
    assert trained == {str(i): 8 for i in range(12)} and not list(run.path.glob("pending/*"))
