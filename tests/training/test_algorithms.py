"""Every algorithm, in whole runs of tiny models."""

import itertools
from statistics import fmean

import pytest

import etude
from tests.tiny import make_tokenizer, save_model, stock
from tests.training.toys import TASKS, Twice, lower_case, weights_of

CUSTOM = """
def best_only(rewards):
    return [float(reward == max(rewards) > min(rewards)) for reward in rewards]

def plain_gradient(scores, inputs):
    return -(scores.logprobs * inputs["advantages"] * inputs["weights"]).sum()
"""
STEPS = 12
LEARNERS = {
    **{name: {"algorithm": {"name": name}} for name in ("dr_grpo", "dapo", "rloo", "cispo")},
    **{name: {"algorithm": {"name": name}} for name in ("icepop", "dppo")},
    "reinforce++": {"algorithm": {"name": "reinforce++", "kl_weight": 0.001}},
    "gspo": {"algorithm": {"name": "gspo", "minibatches": 2}},
    "ppo": {"algorithm": {"name": "ppo", "epochs": 2, "gae_lambda": 0.95}},
    "ppo-without-groups": {"algorithm": "ppo", "rollout": {"group_size": 1, "tasks_per_step": 32}},
    "importance": {
        "algorithm": {"loss": "importance", "aggregation": "task", "entropy_weight": 0.001}
    },
    "returns": {"algorithm": {"advantage": "returns", "gamma": 0.5}, "env": Twice},
    "muon": {"optimizer": {"name": "muon", "lr": 2e-2}},
}


def assert_rises(run):
    rewards = [row["reward"] for row in run.metrics]
    print(
        "CURVE",
        [round(fmean(rewards[i - 3 : i]) - rewards[0], 2) for i in range(6, len(rewards) + 1)],
    )
    assert fmean(rewards[-3:]) > rewards[0] + 0.3
    assert all((row["logprob_gap"] or 0) < 1e-3 for row in run.metrics)


@pytest.mark.parametrize("name", LEARNERS)
def test_each_algorithm_raises_the_reward(train, name):
    assert_rises(train(steps=STEPS, deterministic=True, **LEARNERS[name]))


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_a_mixture_of_experts_learns_and_shows_its_load(train, tiny, family):
    run = train(model={"name": tiny(family)}, steps=STEPS, deterministic=True)
    assert_rises(run)
    row = run.metrics[0]
    assert len(row["expert_load"]) == {"qwen3_moe": 2, "glm4_moe": 1}[family]
    assert 1 < row["expert_load_max"] == max(row["expert_load"]) <= 2 and row["experts_idle"] < 0.5


def test_a_custom_advantage_and_loss_from_a_file(train, tmp_path):
    (tmp_path / "own.py").write_text(CUSTOM)
    names = {"advantage": "best_only", "loss": "plain_gradient"}
    algorithm = {key: f"{tmp_path}/own.py:{name}" for key, name in names.items()}
    assert_rises(train(steps=STEPS, deterministic=True, algorithm=algorithm))


def test_custom_functions_from_python_and_what_is_wrong_with_them(train):
    flipped = train(
        steps=12, algorithm={"advantage": lambda rewards: [fmean(rewards) - r for r in rewards]}
    )
    assert flipped.metrics[-1]["reward"] < flipped.metrics[0]["reward"] / 2
    with pytest.raises(etude.InputError, match="must return a scalar"):
        train("vector", algorithm={"loss": lambda scores, inputs: -scores.logprobs})
    with pytest.raises(etude.InputError, match=r"function of \(scores, inputs\)"):
        train("arity", algorithm={"loss": lambda scores: 0})


def test_a_length_penalty_shortens_replies_and_leaves_the_reward_as_it_was(train):
    run = train(
        env=lambda reply: 1.0,
        steps=STEPS,
        deterministic=True,
        algorithm={"length_penalty": 1.0},
        rollout={"stop": list("abcdefghij")},
    )
    assert run.metrics[-1]["reply_tokens"] < run.metrics[0]["reply_tokens"] - 2
    assert {row["reward"] for row in run.metrics} == {1}


def test_an_entropy_bonus_raises_the_entropy(train):
    run = train(
        env=lambda reply: 0.0, steps=10, deterministic=True, algorithm={"entropy_weight": 1.0}
    )
    assert run.metrics[-1]["entropy"] > run.metrics[0]["entropy"] + 0.1


def test_later_epochs_are_clipped_and_are_not_taken_for_a_gap(train):
    row = train(steps=1, algorithm={"epochs": 3, "minibatches": 2}).metrics[0]
    assert row["clipped"] > 0.05 and row["logprob_gap"] < 1e-3
    assert train("once", steps=1).metrics[0]["clipped"] == 0


@pytest.mark.parametrize(
    "settings", [LEARNERS["ppo"], LEARNERS["muon"], LEARNERS["dapo"]], ids=["ppo", "muon", "dapo"]
)
def test_a_resume_ends_with_the_same_weights(train, settings):
    whole = train("whole", steps=4, deterministic=True, **settings)
    train("parts", steps=2, deterministic=True, **settings)
    assert weights_of(train("parts", steps=4, deterministic=True, **settings)) == weights_of(whole)


def test_the_value_head_learns_and_is_not_exported(train, tmp_path):
    run = train(env=lambda reply: 1.0, steps=20, algorithm="ppo", optimizer={"lr": 1e-4})
    assert run.metrics[0]["value_error"] == 1 and run.metrics[-1]["value_error"] < 0.2
    assert not list(run.export(tmp_path / "model").glob("value*")) and stock(tmp_path / "model")


def test_a_student_comes_closer_to_its_teacher_with_no_reward(train):
    teacher = train("teacher", steps=STEPS, deterministic=True)
    run = train(
        env=None,
        algorithm="distill",
        policies={"teacher": {"name": teacher.path}},
        eval_data=[{"prompt": f"Unseen {i}"} for i in range(32)],
        eval={"every": 16},
        steps=16,
        deterministic=True,
    )
    before, after = run.evals
    assert after["teacher_kl_interval"][1] < before["teacher_kl_interval"][0] / 2
    assert (after["reward"], after["unscored"]) == (None, 0)
    replies = [episode["turns"][0]["text"] for episode in run.episodes(16)]
    assert fmean(lower_case(reply, None) for reply in replies) > 0.3


def test_a_model_is_no_distance_from_itself(train, tiny):
    run = train(
        steps=1,
        algorithm="distill",
        policies={"teacher": {"name": tiny()}},
        rollout={"temperature": 0.7},
    )
    assert abs(run.metrics[0]["teacher_kl"]) < 1e-4


def test_a_teacher_with_another_tokenizer_is_refused(train, tmp_path):
    folder = save_model(tmp_path / "other")
    make_tokenizer(special=("<|start|>",)).save_pretrained(folder)
    with pytest.raises(etude.InputError, match=r"policies\.teacher: .* has another tokenizer"):
        train(algorithm="distill", policies={"teacher": {"name": folder}})


def test_an_environment_with_no_reward_is_refused_for_rl(train):
    with pytest.raises(etude.InputError, match="chat gives no reward"):
        train(env="chat", data=TASKS)


def test_only_a_task_that_always_fails_in_one_way_is_played_again_and_explored(train):
    def step(reward, temperature, name, **algorithm):
        rollout = {"temperature": temperature, "tasks_per_step": 1, "group_size": 4}
        run = train(env=reward, steps=1, rollout=rollout, algorithm=algorithm, out=name)
        assert run.metrics[0]["tokens_skipped"] >= 0
        trained = [episode["turns"][0]["trained"] for episode in run.episodes(1)]
        return run.metrics[0]["stuck"], run.metrics[0]["retried"], trained

    assert step(lambda reply: 0, 0.001, "sure") == (1, 8, [True] * 4 + [False] * 8)
    assert step(lambda reply: 0, 1.0, "unsure") == (1, 0, [False] * 4)
    assert step(lambda reply: 1, 0.001, "solved") == (0, 0, [False] * 4)
    calls = itertools.count()
    found = step(lambda reply: next(calls) == 5, 0.001, "found", exploration=0)
    assert found == (1, 4, [False] * 4 + [True] * 4)


def test_stuck_groups_are_left_alone_where_there_is_partial_credit(train):
    def step(second, name):
        data = [{"prompt": "a", "answer": 0}, {"prompt": "b", "answer": second}]
        rollout = {"temperature": 0.001, "tasks_per_step": 2, "group_size": 2}
        run = train(env=lambda _, task: task.answer, data=data, steps=1, rollout=rollout, out=name)
        return run.metrics[0]["retried"], sum(e["turns"][0]["trained"] for e in run.episodes(1))

    assert step(1, "pass-fail") == (8, 2)
    assert step(0.5, "partial") == (0, 0)
