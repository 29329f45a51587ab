"""The health line, on logs shaped like each fault and like the healthy runs that resemble it."""

import numpy as np
import pytest

from etude.algorithms.config import PRESETS, AlgorithmConfig
from etude.runs.health import health_check
from etude.runs.health.language import OFFLINE
from etude.runs.health.preferences import PER_TOKEN
from etude.runs.series import MetricColumns
from etude.training.display import show_evaluation

STEPS = 40


def ramp(first, last, until=10):
    return np.interp(range(STEPS), [0, until], [first, last])


def health(evals=(), kind="language", **columns):
    """A run that masters its tasks, but for `columns`."""
    healthy = {
        "reward": ramp(0.2, 1),
        "reward_max": 1,
        "entropy": ramp(0.53, 0.004),
        "episodes": 64,
    }
    healthy |= {"no_signal": ramp(0.2, 1), "stuck": ramp(0.2, 0), "logprob_gap": 1e-6}
    healthy |= {"truncated": 0, "errors": 0, "unscored": 0, "skipped": 0}
    series = {
        key: np.broadcast_to(values, STEPS).tolist() for key, values in (healthy | columns).items()
    }
    rows = [
        {"step": i + 1} | {key: values[i] for key, values in series.items()} for i in range(STEPS)
    ]
    about = {"kind": kind, "policies": {"default": {"dtype": "float32"}}}
    return health_check(MetricColumns(rows), list(evals), about, {})


def scores(*values, half=0.05, **more):
    steps = np.linspace(0, STEPS, len(values)).astype(int).tolist()
    return [
        {"step": step, "reward": value, "reward_interval": [value - half, value + half], **more}
        for step, value in zip(steps, values, strict=True)
    ]


PLATEAU = {"reward": ramp(0.2, 0.75), "entropy": ramp(0.53, 0.06), "no_signal": ramp(0.2, 0.78)}
SLOW = {"reward": ramp(0.2, 0.5), "entropy": 0.5, "no_signal": 0.3}


@pytest.mark.parametrize(
    "run",
    [
        {},
        {"evals": scores(0.2, 0.9, 0.95)},
        {"evals": scores(1, 1, 1)},
        {"evals": scores(0.3, 0.35, half=0.45)},
        {"reward": ramp(0.93, 0.96), "no_signal": 0.95, "stuck": 0.03},
        {"reward": ramp(-0.8, 0.4), "reward_max": 0.4, "stuck": ramp(0, 1)},
        {"reward": ramp(0.2, 0.97), "truncated": 64},
        {"errors": [1, *[0] * 38, 1], "unscored": [1, *[0] * 38, 1]},
        SLOW | {"stuck": 0.25},
        {"reward": ramp(0.2, 0.95, 35) + [0.1, -0.1] * 20, "stuck": 0.15, "no_signal": 0.5},
    ],
    ids=[
        *("mastered", "evaluation follows", "evaluation at its ceiling", "few evaluation tasks"),
        *("good from the start", "best is below solved", "cut replies are paid", "a rare error"),
        *("hard tasks with entropy left", "sure, and still climbing"),
    ],
)
def test_healthy(run):
    check = health(**run)
    assert check.line(check.warnings()) == "healthy"


@pytest.mark.parametrize(
    ("run", "kind", "setting"),
    [
        (PLATEAU | {"stuck": ramp(0.1, 0.22)}, "entropy", "algorithm.exploration"),
        (PLATEAU | {"stuck": None}, "entropy", "optimizer.lr"),
        (SLOW | {"reward": 0, "reward_max": 0, "no_signal": 1}, "no_signal", "algorithm.refill"),
        (SLOW | {"reward": 1, "no_signal": 1, "stuck": 0}, "no_signal", "harder tasks"),
        (SLOW | {"truncated": 28}, "truncated", "rollout.max_tokens"),
        ({"truncated": ramp(0, 40, STEPS)}, "truncated", "rollout.max_tokens"),
        ({"errors": 8, "unscored": 8}, "errors", "rollout.timeout"),
        ({"evals": scores(0.9, errors=9, episodes=50)}, "errors", "rollout.timeout"),
        ({"skipped": 8, "unscored": 8}, "skipped", "rollout.max_context"),
        ({"logprob_gap": ramp(1e-6, 5e-3, STEPS)}, "gap", "model.dtype"),
        ({"evals": scores(0.2, 0.22, 0.21)}, "evaluation", "env.data"),
        ({"evals": scores(0.5, 0.1)}, "evaluation", "env.data"),
        ({"reward": ramp(0.2, 1, STEPS), "evals": scores(0.2, 0.6, 0.6)}, "evaluation", "env.data"),
        (
            {"kind": "evaluation", "evals": scores(0.4, truncated=20, episodes=50, reward_max=1)},
            "truncated",
            "rollout.max_tokens",
        ),
    ],
)
def test_each_fault_is_named_with_a_setting(run, kind, setting):
    check = health(**run)
    assert [warning.kind for warning in check.warnings()] == [kind]
    assert setting in check.line(check.warnings())


def test_a_score_says_what_failed_and_what_is_missing():
    row = {"reward": 0.5, "reward_interval": None, "tasks": 8, "episodes": 8}
    row |= {"truncated": 0, "skipped": 0, "unscored": 3, "failed": 2, "missing": 1}
    assert show_evaluation(row) == "reward 0.500 on 8 tasks, 2 failed, 1 missing"
    whole = row | {"unscored": 0, "failed": 0, "missing": 0}
    assert show_evaluation(whole) == "reward 0.500 on 8 tasks"


def on_preferences(name="dpo", **columns):
    healthy = {"accuracy": ramp(0.5, 0.8), "chosen_reward": ramp(0, -2), "reply_tokens": 200}
    series = {key: np.broadcast_to(v, STEPS).tolist() for key, v in (healthy | columns).items()}
    rows = [{"step": i + 1} | {key: v[i] for key, v in series.items()} for i in range(STEPS)]
    recipe = {"algorithm": {"name": name, "beta": 0.1}}
    return [w.kind for w in health_check(MetricColumns(rows), [], {}, recipe).warnings()]


def test_the_checks_on_preferences():
    assert on_preferences() == on_preferences("reward", chosen_reward=-50) == []
    assert on_preferences(accuracy=[0.4, 0.6] * (STEPS // 2)) == ["accuracy"]
    assert on_preferences(chosen_reward=ramp(0, -15)) == on_preferences("ipo") == ["chosen"]


def test_the_names_of_offline_algorithms_are_in_step_with_them():
    configs = {name: AlgorithmConfig(name=name) for name in PRESETS}
    assert {name for name, config in configs.items() if config.is_offline} == set(OFFLINE)
    per_token = {n for n, c in configs.items() if getattr(c.policy_loss(), "per_token", False)}
    assert per_token == set(PER_TOKEN)
