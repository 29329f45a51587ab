"""Whole runs of tiny models, through the Python API."""

import asyncio
import json
import logging
import math
import shutil
from functools import partial
from statistics import fmean

import peft
import pytest
import torch
from transformers import AutoTokenizer

import etude
from etude.algorithms.episode_loss import EpisodeLoss
from etude.core.engines import Branch
from tests.tiny import load, plain_scores, real_template, stock
from tests.training.toys import TASKS, Twice, lower_case, weights_of


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algorithm": {"divide_by_std": False, "kl_weight": 0.001}},
        {"model": {"lora_rank": 8}, "steps": 40},
    ],
    ids=["grpo", "undivided-with-kl", "lora"],
)
def test_a_tiny_models_reward_rises(train, settings):
    run = train(
        **{"steps": 25, "eval_data": [{"prompt": "Unseen"}], "deterministic": True, **settings}
    )
    rewards = [row["reward"] for row in run.metrics]
    assert rewards[0] < 0.2 and fmean(rewards[-3:]) > rewards[0] + 0.3
    assert run.evals[-1]["reward"] > run.evals[0]["reward"] + 0.3
    assert all((row["logprob_gap"] or 0) < 1e-3 for row in run.metrics)


def test_every_trained_token_has_the_context_it_was_sampled_in(train, tiny, tmp_path):
    (tmp_path / "qwen3.jinja").write_text(real_template("qwen3"))
    # Without thinking, Qwen3's prompt ends in an empty thought that its history leaves out.
    model = {
        "chat_template": tmp_path / "qwen3.jinja",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    run, net = train(env=Twice, model=model, steps=1), stock(tiny())
    assert run.metrics[0]["logprob_gap"] < 1e-3
    for episode in run.episodes(1):
        assert [turn["branch"] for turn in episode["turns"]] == [0, 1]
        for turn in episode["turns"]:
            targets = range(turn["start"], turn["end"])
            expected = plain_scores(net, episode["branches"][turn["branch"]], targets)[0]
            assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_the_run_folder_holds_what_it_should(train):
    run = train(
        steps=3, eval_data=TASKS[:2], eval={"every": 2, "samples": 4}, checkpoint={"keep": 1}
    )
    names = {
        "run.json",
        "recipe.toml",
        "metrics.jsonl",
        "evals.jsonl",
        "episodes",
        "checkpoints",
        "curve.png",
    }
    assert names <= {path.name for path in run.path.iterdir()}
    about = json.loads((run.path / "run.json").read_text())
    assert (about["format"], about["state"]) == (1, "finished")
    assert [row["step"] for row in run.metrics] == [1, 2, 3]
    assert [row["step"] for row in run.evals] == [0, 2, 3] and "pass@4" in run.evals[0]
    episodes = run.episodes(3)
    assert run.metrics[2]["reward"] == pytest.approx(fmean(e["reward"] for e in episodes))
    assert run.metrics[2]["tokens_flat"] == sum(len(e["branches"][0]) for e in episodes)
    assert [m["role"] for m in episodes[0]["messages"]] == ["user", "assistant"]
    endings = {path.suffix for path in (run.path / "checkpoints").rglob("*") if path.is_file()}
    assert endings <= {".safetensors", ".json", ".jinja"}


@pytest.mark.parametrize("model", [{}, {"lora_rank": 2}], ids=["full", "lora"])
def test_five_steps_and_five_more_equal_ten(train, model):
    settings = {
        "env": Twice,
        "model": model,
        "deterministic": True,
        "eval_data": TASKS[:3],
        "algorithm": {"kl_weight": 0.01},
        "optimizer": {"lr": 3e-3, "schedule": "cosine", "warmup_steps": 2, "decay_steps": 10},
    }
    whole = train("whole", steps=10, **settings)
    train("parts", steps=5, **settings)
    parts = train("parts", steps=10, **settings)
    assert weights_of(parts) == weights_of(whole)
    for key in ("step", "lr", "reward", "kl"):
        assert [row[key] for row in parts.metrics] == [row[key] for row in whole.metrics]


def test_a_resume_may_change_operational_keys_and_nothing_else(train):
    train()
    with pytest.raises(etude.InputError, match=r"rollout\.group_size: 8 -> 4"):
        train(steps=3, rollout={"group_size": 4})
    with pytest.raises(etude.InputError, match="training tasks are not the same"):
        train(steps=3, data=TASKS[1:])
    with pytest.raises(etude.InputError, match="already made 2 steps"):
        train(steps=1)
    run = train(steps=3, rollout={"timeout": 50}, learner={"micro_batch_tokens": 99})
    assert train(steps=3).metrics == run.metrics and len(run.metrics) == 3


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_exported_lora_gives_the_learners_numbers_in_transformers_and_peft(
    train, tiny, tmp_path, family
):
    run = train(model={"name": tiny(family), "lora_rank": 4, "lora_alpha": 12})
    tokens, targets = [1, 2, 3, 4, 5], [1, 2, 3, 4]
    expected = load(run.path, lora_rank=4)([Branch(tokens, targets)], 1.0)[0].cpu()
    assert not torch.allclose(
        plain_scores(stock(tiny(family)), tokens, targets)[0], expected, atol=0.01
    )
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained(
        run.export(tmp_path / "a", adapter=True)
    )
    for net in (stock(run.export(tmp_path / "merged")), adapter):
        torch.testing.assert_close(
            plain_scores(net, tokens, targets)[0], expected, atol=1e-4, rtol=0
        )
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_export_is_the_model_that_the_next_step_samples_from(train, tiny, tmp_path, family):
    run = train(model={"name": tiny(family)}, checkpoint={"every": 1})
    net = stock(run.export(tmp_path / "model", checkpoint=1))
    assert len({path.stat().st_mode for path in (tmp_path / "model").iterdir()}) == 1
    episode = run.episodes(2)[0]
    turn = episode["turns"][0]
    found = plain_scores(net, episode["branches"][0], range(turn["start"], turn["end"]))[0]
    assert found.tolist() == pytest.approx(turn["logprobs"], abs=1e-4)
    with pytest.raises(etude.InputError, match="already there"):
        run.export(tmp_path / "model")
    with pytest.raises(etude.InputError, match="no adapter"):
        run.export(tmp_path / "other", adapter=True)


def test_the_kl_reference_is_the_model_that_the_run_began_with(train):
    first = train("first", model={"lora_rank": 4}, steps=3)
    second = train("second", model={"name": first, "lora_rank": 4}, algorithm={"kl_weight": 0.1})
    assert second.metrics[0]["kl"] < 1e-9 and second.metrics[1]["kl"] > 1e-4


class Duel(etude.Env):
    roles = ("lower", "upper")

    async def step(self, action):
        if action.role == "lower":
            return etude.Step("Your turn.", reward=lower_case(action.text, None), next_role="upper")
        verdict = await self.ask("judge", action.text)
        return etude.Step(
            reward=lower_case(action.text.swapcase(), None), done=True, info={"judge": verdict}
        )


def test_two_policies_learn_opposite_things_beside_a_judge_that_does_not(train, tiny):
    policies = {"second": {"name": tiny("qwen3")}, "referee": {"name": tiny("mistral")}}
    roles = {"upper": "second", "judge": "referee"}
    run = train(env=Duel, policies=policies, roles=roles, steps=20, deterministic=True)
    first, last = run.metrics[0], run.metrics[-1]
    for role in Duel.roles:
        assert last[f"reward/{role}"] > first[f"reward/{role}"] + 0.3
    assert max(run.metrics[2][key] for key in ("logprob_gap", "logprob_gap/second")) < 1e-3
    assert {path.name for path in (run.path / "checkpoints/step-000020").iterdir()} == {
        "default",
        "second",
        "schedule.json",
        "checksums.json",
    }
    turns = run.episodes(20)[0]["turns"]
    assert [turn["policy"] for turn in turns] == ["default", "second"] and "judge" in turns[1][
        "info"
    ]


def test_a_misspelt_role_is_refused(train, tiny):
    with pytest.raises(etude.InputError, match="Is it 'upper'"):
        train(env=Duel, policies={"second": {"name": tiny()}}, roles={"uper": "second"})


def test_a_frozen_opponent_plays_but_is_not_trained(train, tiny):
    run = train(
        env=Duel,
        policies={"old": {"name": tiny(), "frozen": True}},
        roles={"upper": "old", "judge": "old"},
    )
    assert "grad_norm/old" not in run.metrics[0]
    assert {version for e in run.episodes(2) for version in e["turns"][1]["versions"]} == {0}


def test_what_goes_unscored_or_is_skipped_is_counted_and_shown(train, caplog):
    def fussy(reply, task):
        return lower_case(reply, task) / (task.id != 0)

    data = [*TASKS[:3], {"prompt": "long " * 100}]
    row = train(env=fussy, data=data).metrics[0]
    assert (row["episodes"], row["unscored"], row["errors"], row["skipped"]) == (32, 16, 8, 8)
    assert caplog.text.count("Task 0 went unscored: ZeroDivisionError") == 1
    assert "Task 3 went unscored: the prompt is too long" in caplog.text


def test_a_run_in_which_nothing_scores_stops_with_the_first_error_and_can_be_mended(train):
    with pytest.raises(
        etude.RunError, match=r"No episode of step 1 was scored: .*no column 'label'"
    ):
        train(env=lambda reply, task: task["label"])
    with pytest.raises(etude.RunError, match="the prompt is too long"):
        train(rollout={"max_context": 10})
    assert len(train().metrics) == 2


def test_with_no_signal_nothing_is_computed_and_the_user_is_told(train, caplog, tiny):
    with caplog.at_level(logging.WARNING):
        run = train(env=lambda reply: 0.35, steps=5)
    assert {(row["tokens_computed"], row["no_signal"]) for row in run.metrics} == {(0, 1)}
    assert "nothing to learn from" in caplog.text
    assert weights_of(run) == (tiny() / "model.safetensors").read_bytes()


def test_a_non_finite_gradient_stops_the_run_and_leaves_the_checkpoint_whole(train, monkeypatch):
    run = train()
    before = weights_of(run)
    with monkeypatch.context() as patch:
        patch.setattr(
            EpisodeLoss, "__call__", lambda _, scores, __: scores.logprobs.sum() * math.nan
        )
        with pytest.raises(etude.RunError, match="gradient is not finite"):
            train(steps=4)
    assert weights_of(run) == before and len(run.metrics) == 2
    assert len(train(steps=4).metrics) == 4


def test_a_model_whose_generation_settings_transformers_would_not_save(train, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": [3, 4]}')
    exported = train(model={"name": folder}).export(tmp_path / "exported")
    assert stock(exported).generation_config.eos_token_id == [3, 4, 259]  # and the template's


def test_a_run_outlives_the_checkpoint_that_it_started_from(train, tmp_path):
    parent = train("parent")
    model = {"name": parent, "lora_rank": 2}
    train("child", model=model)
    shutil.rmtree(parent.path / "checkpoints")
    shutil.move(tmp_path / "child", tmp_path / "moved")
    assert (etude.Run(tmp_path / "moved").export(tmp_path / "model") / "config.json").exists()
    assert len(train("moved", model=model, steps=3).metrics) == 3


def test_a_run_that_diverged_before_any_checkpoint_starts_afresh(train):
    with pytest.raises(etude.RunError, match="not finite"):
        train(optimizer={"lr": 1e38}, steps=5)
    assert [row["lr"] for row in train().metrics] == [1e-2] * 2


def test_an_adapter_outlives_the_run_that_held_its_base(train, tmp_path):
    first = train("first", steps=1)
    second = train("second", model={"name": first, "lora_rank": 2}, steps=1)
    third = train("third", model=(model := {"name": second, "lora_rank": 2}), steps=1)
    before = (third.export(tmp_path / "before") / "model.safetensors").read_bytes()
    shutil.rmtree(first.path)
    shutil.rmtree(second.path)
    assert (third.export(tmp_path / "after") / "model.safetensors").read_bytes() == before
    assert len(train("third", model=model).metrics) == 2


class Signed:
    def __init__(self, sign):
        self.sign = sign

    def __call__(self, reply):
        return self.sign * len(reply)


def closing_over(sign):
    return lambda reply: sign * len(reply)


def times(sign, reply):
    return sign * len(reply)


@pytest.mark.parametrize(
    "rewards",
    [
        [closing_over(1), closing_over(-1)],
        [lambda reply: len(reply), lambda reply: -len(reply)],
        [partial(times, 1), partial(times, -1)],
        [Signed(1), Signed(-1)],
    ],
)
def test_a_changed_reward_is_noticed_on_resume(train, caplog, rewards):
    train(env=rewards[0], steps=1)
    train(env=rewards[0], steps=1)
    assert "code has changed" not in caplog.text
    with pytest.raises(etude.InputError, match="code has changed"):
        train(env=rewards[1], steps=1)


def test_a_rubric_with_other_weights_is_another_run(train):
    train(env=etude.Rubric(case=(lower_case, 1)), steps=1)
    assert train(env=etude.Rubric(case=lower_case), steps=1).metrics
    with pytest.raises(etude.InputError, match=r"env\.name: 'rubric:case-"):
        train(env=etude.Rubric(case=(lower_case, -1)))


def test_a_skill_library_may_move_but_not_come_or_go(train, tmp_path):
    etude.Skills(tmp_path / "skills").insert("tea", "Boil water.")
    train(env={"name": lower_case, "skills": {"library": tmp_path / "skills"}}, steps=1)
    moved = (tmp_path / "skills").rename(tmp_path / "moved")
    assert train(env={"name": lower_case, "skills": {"library": moved}}, steps=1).metrics
    with pytest.raises(etude.InputError, match=r"env\.skills\.library: 'a folder' -> None"):
        train()


def test_a_checkpoints_generation_settings_may_be_edited(train, caplog):
    run = train(steps=1)
    next(run.path.glob("checkpoints/*/default/generation_config.json")).write_text("{}")
    assert len(train().metrics) == 2 and "damaged" not in caplog.text


def test_tasks_for_evaluation_are_not_passed_over_for_a_fraction(train):
    with pytest.raises(etude.InputError, match="not both"):
        train(env={"name": lower_case, "eval_fraction": 0.5}, eval_data=TASKS)


def test_a_model_with_no_tokenizer_is_refused(train, tiny, tmp_path):
    ignore = shutil.ignore_patterns("tokenizer*", "*.jinja")
    with pytest.raises(etude.InputError, match="tokenizer"):
        train(
            model={"name": shutil.copytree(tiny("gemma3_text"), tmp_path / "bare", ignore=ignore)}
        )


def test_a_moved_run_carries_on(train, tmp_path):
    shutil.move(train().path, tmp_path / "moved")
    assert len(train("moved", steps=3).metrics) == 3


def test_group_size_one_is_refused(train):
    with pytest.raises(etude.InputError, match="group_size must be at least 2"):
        train(rollout={"group_size": 1})


def test_it_works_inside_a_running_event_loop_and_evaluate_agrees_with_the_run(train):
    async def notebook():
        run = train(eval_data=TASKS[:4])
        return run, etude.evaluate(
            model=run, env=lower_case, data=TASKS[:4], rollout={"max_tokens": 6}, quiet=True
        )

    run, result = asyncio.run(notebook())
    assert (result["reward"], result["tasks"]) == (run.evals[-1]["reward"], 4)


def test_a_logger_that_fails_does_not_stop_the_run(train, tmp_path, caplog):
    train(logging={"tensorboard": True})
    assert list(tmp_path.glob("run/tensorboard/events*"))
    shutil.rmtree(tmp_path / "run/tensorboard")
    (tmp_path / "run/tensorboard").write_text("in the way")
    assert len(train(steps=4, logging={"tensorboard": True}).metrics) == 4
    assert "logging.tensorboard has stopped" in caplog.text
