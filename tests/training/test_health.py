"""Each warning, on a real run that is built to have its fault."""

import asyncio
import random
import string
import time

import pytest

import etude
from etude import control
from etude.dashboard.logs import RunLogs
from etude.dashboard.registry import RunRegistry
from etude.runs.health import health_check
from etude.runs.series import MetricColumns
from etude.sampler.engine import Engine
from tests.control.toys import QUICK, Faulty
from tests.training.toys import TASKS, lower_case


@pytest.fixture
def warning_kinds(caplog):
    """The kinds that the page shows, each of which the terminal has told too."""

    def of(run):
        (place,) = RunRegistry.under(run.path).runs.values()
        shown = RunLogs().summary(place)["health"]
        assert all(caplog.text.count(warning["advice"]) == 1 for warning in shown)
        logged = [record for record in caplog.records if record.name == "etude.runs.health"]
        caplog.clear()
        assert shown or not logged
        return {warning["kind"] for warning in shown}

    return of


def test_a_healthy_run_raises_none_though_it_becomes_sure(train, warning_kinds):
    settings = {"eval_data": [{"prompt": f"Other {i}"} for i in range(12)], "eval": {"every": 10}}
    run = train(steps=30, optimizer={"lr": 0.03}, **settings)
    assert run.metrics[-1]["reward"] > 0.9 and not warning_kinds(run)


def test_nor_does_one_that_its_kl_weight_holds_near_its_start(train, warning_kinds):
    run = train(steps=15, optimizer={"lr": 0.01}, algorithm={"kl_weight": 0.2})
    assert run.metrics[-1]["kl"] > 0.1 and not warning_kinds(run)


def test_entropy_collapse_no_signal_and_kl_drift(train, warning_kinds):
    settings = {"optimizer": {"lr": 0.5}, "algorithm": {"kl_weight": 1e-6}, "deterministic": True}
    prize = iter([5.0])  # paid once, so whichever reply it settles on is far from the best
    run = train(env=lambda reply: next(prize, lower_case(reply, None)), steps=20, **settings)
    assert warning_kinds(run) >= {"entropy", "no_signal", "kl"}


def test_a_sampler_that_keeps_its_old_cache(train, warning_kinds, monkeypatch):
    monkeypatch.setattr(Engine, "sleep", lambda self: None)
    monkeypatch.setattr(
        Engine, "update_weights", lambda self, version: setattr(self, "version", version)
    )
    assert "gap" in warning_kinds(train(steps=8, optimizer={"lr": 1e-5}))


def test_rising_truncation(train, warning_kinds):
    stops = {"stop": list(string.ascii_letters + string.digits), "max_tokens": 8}
    assert "truncated" in warning_kinds(
        train(env=lambda reply: len(reply), steps=15, rollout=stops)
    )


def test_a_rising_unscored_share(train, warning_kinds):
    def reward(reply):
        return None if (score := lower_case(reply, None)) > 0.4 else score

    assert "unscored" in warning_kinds(train(env=reward, steps=15))


def test_training_reward_rises_while_evaluation_falls(train, warning_kinds):
    def reward(reply, task):
        return lower_case(reply, task) * task["sign"]

    data, held_out = ([task | {"sign": sign} for task in TASKS] for sign in (1, -1))
    run = train(env=reward, data=data, eval_data=held_out, steps=15, eval={"every": 15})
    assert warning_kinds(run) == {"evaluation"}


def test_an_idle_learner(train, warning_kinds):
    async def slow(reply, task):
        await asyncio.sleep(0.8)
        return 1.0

    few = {"max_staleness": 1, "tasks_per_step": 1, "group_size": 2}
    assert "idle_learner" in warning_kinds(train(env=slow, steps=7, rollout=few))


def test_an_idle_sampler_whose_tokens_go_stale(train, warning_kinds, monkeypatch):
    from etude.learner.local import LocalLearner

    step, ends = LocalLearner.step, []

    def slow_step(*args):
        """Most of the loop's time, however busy the machine is."""
        rest = time.monotonic() - ends[-1] if ends else 0
        time.sleep(min(max(15 * rest, 0.8), 5))
        ends.append(time.monotonic())
        return step(*args)

    monkeypatch.setattr(LocalLearner, "step", slow_step)
    few = {"max_staleness": 1, "tasks_per_step": 1, "max_tokens": 2}
    settings = {"env": lambda reply: random.Random(reply).random(), "optimizer": {"lr": 0.15}}
    assert warning_kinds(train(steps=8, rollout=few, **settings)) >= {"idle_sampler", "drift"}


def test_a_control_run(warning_kinds, tmp_path):
    def run(out, lr, name="CartPole-v1", steps=12):
        return control.train(
            env=name, steps=steps, optimizer={"lr": lr}, out=tmp_path / out, **QUICK
        )

    assert not warning_kinds(run("healthy", 1e-3))
    assert "entropy" in warning_kinds(run("collapsed", 0.3))
    assert "kl" in warning_kinds(
        run("jumpy", 0.03, lambda num_envs: Faulty(num_envs, lambda _: None), 6)
    )


@pytest.mark.parametrize(("device", "kinds"), [("cuda:0", []), ("cpu", ["gap"])])
def test_an_adapter_that_vllm_serves_at_16_bits_may_differ_as_much(device, kinds):
    about = {"policies": {"default": {"device": device, "dtype": "float32"}}}
    recipe = {"sampler": {"backend": "vllm"}, "model": {"lora_rank": 8}}
    health = health_check(MetricColumns([{"step": 1, "logprob_gap": 0.03}]), [], about, recipe)
    assert [warning.kind for warning in health.warnings()] == kinds


def test_the_terminal_has_a_health_line_during_a_run_and_at_its_end(tiny, tmp_path, capsys):
    def reward(reply, task):
        if task["prompt"].endswith("1"):
            raise KeyError("answer")
        return lower_case(reply, task)

    rollout = {"max_tokens": 6, "tasks_per_step": 4, "group_size": 4}
    etude.train(model=tiny(), env=reward, data=TASKS[:4], steps=2, rollout=rollout, out=tmp_path)
    stderr = capsys.readouterr().err
    assert "health at step 1: errors in 25% of episodes (try " in stderr
    assert "Health:       errors in 25% of episodes (try " in stderr
