"""Failing, stalling and hanging: none may look like success, or cost more than its episode."""

import asyncio
import contextlib
import itertools
import signal
import subprocess
import sys
import threading
import time

import pytest

import etude
from etude.core.errors import SandboxError
from etude.runs.best import best_of, rewards_with_failures
from etude.system import watchdog
from tests.chat.test_chat import USER, ContextFull, Talk
from tests.rollout.test_machine import play

LOOK = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a watchdog interrupt")


def echo(messages):
    return messages[0]["content"]


def evaluate(env, prompts, **settings):
    """The model always says its prompt."""
    rows = [{"prompt": prompt} for prompt in prompts]
    model = {"script": f"{__file__}:echo"}
    return etude.evaluate(env=env, data=rows, model=model, quiet=True, **settings)


def test_an_episode_that_fails_counts_as_the_worst_and_one_with_no_reward_is_missing():
    class Env(etude.Env):
        def step(self, action):
            reward = None if action.text == "none" else int(action.text)
            return etude.Step(reward=reward, done=True, metrics={"right": reward == 1, "size": 9})

    row = evaluate(Env, ["1", "x", "y", "z"])
    assert [row[key] for key in ("reward", "pass@1", "env/right", "env/size")] == [0.25] * 3 + [9]
    row = evaluate(Env, ["1", "-2", "x", "none"], eval={"samples": 2})
    assert [row[key] for key in ("reward", "failed", "missing")] == [-1, 2, 2]
    assert row["pass@2"] == pytest.approx(1 / 3)


def test_only_an_outage_is_played_again():
    calls = {"flaky": 0, "down": 0, "wrong": 0}

    def reward(reply):
        calls[reply] += 1
        if reply == "down" or (reply == "flaky" and calls[reply] < 3):
            raise SandboxError("it did not start")
        return 1 / (reply == "flaky")

    row = evaluate(reward, list(calls))
    assert calls == {"flaky": 3, "down": 3, "wrong": 1}
    assert [row[key] for key in ("reward", "failed", "missing")] == [0.5, 1, 1]


def test_errors_do_not_make_a_checkpoint_the_best():
    def rows(reward, errors, steps):
        counts = {"episodes": 8, "unscored": errors, "errors": errors}
        return [{"step": step, "reward": reward, **counts} for step in steps]

    trained = rows(0.8, 0, range(1, 11)) + rows(1.0, 7, range(11, 21))
    assert best_of([10, 20], [], lambda: trained) == 10
    assert best_of([10, 20], rows(0.95, 0, [10]) + rows(1.0, 1, [20]), list) == 10


class Costs(etude.Env):
    """A wrong answer costs 1, and so would an empty one. A "hm" only passes."""

    def tools(self):
        return [self.look]

    def look(self) -> str:
        """Look."""
        return "."

    def step(self, action):
        if action.text == "hm":
            return etude.Step("Well?")
        return etude.Step(reward=1 if action.text == "right" else -1, done=True)


def test_stalling_never_beats_the_worst_ending():
    assert evaluate(Costs, [LOOK])["reward"] == -1
    assert evaluate(Costs, ["hm", "wrong", "right"])["reward"] == pytest.approx(-1 / 3)

    turns = itertools.count()

    class OneStalls(Costs):
        def reset(self, task):
            self.stalls = next(turns) == 0

        def step(self, action):
            return etude.Step("Well?") if self.stalls else super().step(action)

    assert [episode.reward for episode in play(OneStalls, size=3)] == [-1] * 3


def test_stalling_is_not_paid_what_an_empty_answer_would_earn():
    class Generous(Costs):
        def step(self, action):
            return etude.Step(reward=1, done=True)

    assert play(Generous, [LOOK] * 9).reward == 0


@pytest.mark.parametrize(("limit", "pause"), [("turns", 0), ("time", 9)])
def test_an_environment_judges_an_episode_that_a_limit_cut(limit, pause):
    class Judges(Costs):
        async def look(self) -> str:
            """Look."""
            await asyncio.sleep(pause)

        def on_limit(self, limit):
            return etude.Step(reward=0.5, metrics={limit: 1})

    episode = play(Judges, [LOOK] * 9, timeout=0.3)
    assert (episode.reward, episode.metrics, episode.truncated) == (0.5, {limit: 1}, True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, GeneratorExit, BaseException])
def test_any_exception_costs_only_its_episode(error):
    def plain(reply):
        if reply == "bad":
            raise error
        return 1

    async def later(reply):
        return plain(reply)

    for reward in (plain, later):
        row = evaluate(reward, ["bad", "good"], rollout={"timeout": 5})
        assert (row["reward"], row["failed"]) == (0.5, 1)


def test_async_code_that_swallows_its_cancellation_is_overdue(monkeypatch):
    monkeypatch.setattr("etude.rollout.timeouts.CLEAN_UP_SECONDS", 0.2)

    async def reward(reply):
        for _ in range(int(reply)):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.to_thread(time.sleep, 1000)
        return 1

    row = evaluate(reward, ["0", "1", "9"], rollout={"timeout": 0.3})
    assert (row["reward"], row["failed"]) == (1 / 3, 2)


def test_evaluations_are_held_to_the_same_worst_score(tmp_path):
    def reward(reply):
        return int(reply)

    honest = evaluate(reward, ["1", "-1", "-1"], out=tmp_path / "honest")
    failing = evaluate(reward, ["1", "x", "y"]) | {"step": 1}
    assert failing["reward"] > honest["reward"]
    assert rewards_with_failures([honest, failing]) == pytest.approx({0: -1 / 3, 1: -1 / 3})


def test_a_loop_with_no_end_is_stopped():
    stopped = threading.Event()

    def reward(reply):
        try:
            while reply == "bad":
                pass
        finally:
            if reply == "bad":
                stopped.set()
        return 1

    assert evaluate(reward, ["bad", "good"], rollout={"timeout": 0.3})["failed"] == 1
    assert stopped.wait(30)


def test_this_python_keeps_its_main_thread_where_the_watchdog_looks():
    assert watchdog.main_thread_record().value == threading.main_thread().ident


HOLDS_THE_GIL = """
import itertools, re, signal, sys, time
import etude
from tests.rollout.test_machine import play

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have it ignored
calls = itertools.count()

class Env(etude.Env):
    def step(self, action):
        time.sleep(0.1)
        if next(calls) == 0:
            print("stuck", flush=True)
            try:
                re.fullmatch("(a+)+", "a" * 60 + "!")
            except Exception:
                pass
        time.sleep(0.3)
        return etude.Step(reward=1, done=True)

print(sorted(str(episode.reward) for episode in play(Env, size=3, timeout=float(sys.argv[1]))))
"""


@linux
def test_a_reward_that_holds_the_gil_costs_only_its_episode_and_obeys_a_signal(request):
    command = [sys.executable, "-c", HOLDS_THE_GIL]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    options["cwd"] = request.config.rootpath
    with (
        subprocess.Popen([*command, "2"], **options) as times_out,
        subprocess.Popen([*command, "300"], **options) as stopped,
    ):
        try:
            assert stopped.stdout.readline() == "stuck\n"
            time.sleep(0.3)
            stopped.send_signal(signal.SIGINT)
            assert stopped.communicate(timeout=60)[1].strip().endswith("KeyboardInterrupt")
            assert times_out.communicate(timeout=60)[0] == "stuck\n['1.0', '1.0', 'None']\n"
        finally:
            times_out.kill(), stopped.kill()


def test_a_huge_observation_is_never_tokenised_whole_or_on_the_event_loop(monkeypatch):
    talk, seen = Talk("qwen3", max_context=1000), []
    encode = talk.template.tokenizer.encode

    def noting(text, *more):
        seen.append((len(text), threading.current_thread()))
        return encode(text, *more)

    monkeypatch.setattr(talk.template.tokenizer, "encode", noting)
    with pytest.raises(ContextFull, match="5,000,000 characters"):
        talk.turn([USER | {"content": "word " * 1_000_000}], "cat")
    length, thread = max(seen, key=lambda call: call[0])
    assert length == 6000 and thread is not threading.current_thread()
