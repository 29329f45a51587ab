import json
import math

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import etude
from etude.learner.local import LocalLearner
from etude.tools.audit import audit
from etude.training.recipe import load_recipe
from tests.tiny import CHATML, make_tokenizer, save_model
from tests.training.toys import PAIRS, weights_of

HELD_OUT = [row | {"prompt": f"Unseen {i}"} for i, row in enumerate(PAIRS)]


def chat(*texts):
    return [
        {"role": "assistant" if i % 2 else "user", "content": text} for i, text in enumerate(texts)
    ]


@pytest.fixture
def prefer(train):
    def run(algorithm="dpo", out="run", **settings):
        rollout = {"max_tokens": 128, "tasks_per_step": 4, **settings.pop("rollout", {})}
        defaults = {"env": None, "data": PAIRS, "eval_data": HELD_OUT, "optimizer": {"lr": 1e-3}}
        return train(out, algorithm=algorithm, rollout=rollout, **defaults | settings)

    return run


@pytest.mark.parametrize("name", ["dpo", "dpo_norm", "ipo", "kto"])
def test_it_learns_the_preference_on_unseen_prompts(prefer, name):
    run = prefer(name, steps=4)
    before, after = run.evals
    assert (before["accuracy"], before["margin"], before["reward"]) == (0.5, 0, None)
    start = {"ipo": 25, "kto": 0.5}.get(name, math.log(2))
    assert before["loss"] == pytest.approx(start) == run.metrics[0]["loss"]
    assert after["accuracy"] == 1 and after["loss_interval"][1] < start
    chosen, rejected = run.episodes(4)[0]["turns"]
    assert chosen["info"]["chosen"] and not rejected["info"]["chosen"]
    assert chosen["info"]["score"] > rejected["info"]["score"]


def test_a_reward_model_s_head_begins_at_random_by_the_seed_and_learns(prefer):
    run, other = prefer("reward", steps=6), prefer("reward", "other", steps=1, seed=1)
    before, after = run.evals
    assert 0 != before["margin"] != other.evals[0]["margin"]
    assert after["accuracy"] == 1 and after["loss_interval"][1] < before["loss"]


def test_runs_of_two_algorithms_are_compared_by_accuracy_row_by_row(prefer):
    reversed_pairs = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS]
    wrong, right = prefer("ipo", "a", data=reversed_pairs, steps=1), prefer("dpo", "b", steps=1)
    result = etude.compare(wrong, right)
    assert (result["measure"], result["difference"]) == ("accuracy", 1)
    assert len(result["won"]) == len(HELD_OUT)


def test_the_prompt_is_computed_once_and_only_the_assistant_is_trained(prefer):
    chosen, rejected = (
        chat("Q" * 50, "same", "R", "yes", "Sure?", "Yes"),
        chat("Q" * 50, "same", "R", "no"),
    )
    run = prefer(
        data=[{"chosen": chosen, "rejected": rejected}], rollout={"tasks_per_step": 1}, steps=1
    )
    (episode,) = run.episodes(1)
    spans = [episode["branches"][t["branch"]][t["start"] : t["end"]] for t in episode["turns"]]
    assert make_tokenizer().batch_decode(spans) == [f"{t}<|im_end|>" for t in ("yes", "Yes", "no")]
    assert list(episode["conversations"].values()) == [chosen, rejected]
    assert run.metrics[0]["tokens_computed"] == len(episode["branches"][0]) - 1 + len("no")


def test_the_reference_scores_each_row_once_even_across_a_resume(prefer, monkeypatch):
    scored, forward = [], LocalLearner.forward

    def counting(learner, data, temperature, reference=False):
        scored.extend(data if reference else [])
        return forward(learner, data, temperature, reference)

    whole = prefer(out="whole", steps=5, deterministic=True)
    monkeypatch.setattr(LocalLearner, "forward", counting)
    first = prefer(steps=1, deterministic=True)
    with (first.path / "reference.jsonl").open("a") as file:
        file.write('{"cut off by a kill\n')
    resumed = prefer(steps=5, deterministic=True)
    assert len(scored) == len(PAIRS) + len(HELD_OUT)
    assert weights_of(resumed) == weights_of(whole)


def test_a_pair_with_a_side_that_is_too_long_is_skipped_whole(prefer):
    rows = [*PAIRS[:3], {"prompt": "Q", "chosen": "a", "rejected": "b" * 300}]
    (row,) = prefer(data=rows, steps=1).metrics
    assert (row["skipped"], row["dropped_tasks"]) == (1, {"3": 1})
    assert row["loss"] == pytest.approx(math.log(2))


def test_an_evaluation_needs_the_reference_and_then_gives_the_run_s_figures(prefer, tiny):
    run = prefer(steps=1)
    recipe = {"model": {"name": run.path}, "algorithm": "dpo", "data": HELD_OUT, "quiet": True}
    with pytest.raises(etude.InputError, match=r"policies\.reference\.name"):
        etude.evaluate(**recipe)
    out = run.path.with_name("evaluation")
    found = etude.evaluate(**recipe, policies={"reference": {"name": tiny()}}, out=out)
    stored, expected = etude.Run(out).episodes(0, evaluation=True), run.episodes(1, evaluation=True)
    assert stored[0]["turns"][0]["info"] == pytest.approx(expected[0]["turns"][0]["info"], abs=1e-5)
    assert found["loss"] == pytest.approx(run.evals[-1]["loss"], abs=1e-5)


@pytest.mark.parametrize(("tied", "rank"), [(True, 0), (False, 0), (True, 2)])
def test_a_reward_model_resumes_and_is_a_stock_classifier(prefer, tmp_path, tied, rank):
    start = save_model(tmp_path / "start", tie_word_embeddings=tied)
    settings = {"model": {"name": start, "lora_rank": rank}, "deterministic": True}
    whole = prefer("reward", "whole", steps=2, **settings)
    prefer("reward", steps=1, **settings)
    run = prefer("reward", steps=2, **settings)
    assert run.evals[-1]["loss"] == whole.evals[-1]["loss"]

    folder = run.export(tmp_path / "exported")
    nets = [AutoModelForSequenceClassification.from_pretrained(folder)]
    if rank:
        adapter = run.export(tmp_path / "adapter", adapter=True)
        nets.append(AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=1))
    episode = run.episodes(2, evaluation=True)[0]
    for net in nets:
        for turn, messages in zip(episode["turns"], episode["conversations"].values(), strict=True):
            ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
            score = net(torch.tensor([ids])).logits.item()
            assert score == pytest.approx(turn["info"]["score"], abs=1e-5) and abs(score) > 1e-4

    recipe = {"model": {"name": run.path}, "data": HELD_OUT, "quiet": True}
    again = etude.evaluate(**recipe, algorithm="reward")
    assert again["loss"] == pytest.approx(run.evals[-1]["loss"], abs=1e-5)
    with pytest.raises(etude.InputError, match="is a reward model, so it writes no text"):
        etude.evaluate(**recipe, algorithm="sft")


@pytest.mark.parametrize("rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stock_classifier_with_no_output_head_is_scored_and_trained(prefer, tmp_path, rank):
    start = save_model(tmp_path / "start", tie_word_embeddings=False)
    tokenizer = make_tokenizer(CHATML.replace("|>\n{% endfor", "|>{% endfor"))
    # The tokenizer pads with the token that ends each conversation, and the classifier does not.
    net = AutoModelForSequenceClassification.from_pretrained(start, num_labels=1, pad_token_id=0)
    net.save_pretrained(tmp_path / "stock")
    tokenizer.save_pretrained(tmp_path / "stock")
    run = prefer("reward", steps=1, model={"name": tmp_path / "stock", "lora_rank": rank})
    trained = AutoModelForSequenceClassification.from_pretrained(run.export(tmp_path / "out"))
    assert run.evals[1]["loss"] < run.evals[0]["loss"]
    for step, each in enumerate([net, trained]):
        episode = run.episodes(step, evaluation=True)[0]
        ids = tokenizer.apply_chat_template(episode["messages"])["input_ids"]
        score = each(torch.tensor([ids])).logits.item()
        assert episode["turns"][0]["info"]["score"] == pytest.approx(score, abs=1e-5)


def test_the_check_reads_rows_as_preferences(tmp_path, caplog):
    whole = {"chosen": chat("Hi", "yes"), "rejected": chat("Hi", "no")}
    odd = [{"prompt": "Q", "chosen": "a", "rejected": b} for b in ("a", "b" * 900)]
    files = {"data": [*odd, whole, *PAIRS * 3], "eval_data": [whole, *HELD_OUT]}
    for name, rows in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    env = {name: str(tmp_path / f"{name}.jsonl") for name in files}
    table = {"algorithm": {"name": "dpo"}, "env": env, "rollout": {"max_context": 100}}
    findings = audit(load_recipe(None, table), 100).findings
    assert [(found["kind"], found["task"]) for found in findings] == [("shared", 0), ("long", 1)]
    assert "The two replies are equal: line 1." in caplog.text


def test_kto_needs_both_labels_and_says_how_to_balance_them(prefer, caplog):
    rows = [{"prompt": f"Q{i}", "completion": "a", "label": i > 0} for i in range(4)]
    with pytest.raises(etude.InputError, match="Every training reply is labelled true"):
        prefer("kto", data=rows[1:])
    prefer("kto", data=rows, steps=1, rollout={"regex": "a"})
    assert "kto samples nothing, so it does not read rollout.regex." in caplog.text
    assert "algorithm.undesirable_weight = 3 " in caplog.text


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": "grpo", "loss": "dpo"}, "needs algorithm.name = 'dpo'"),
        ({"name": "dpo", "loss": "reward"}, "needs algorithm.name = 'reward'"),
        ({"name": "dpo", "loss": "clip"}, "its loss is dpo or your own"),
        ({"name": "dpo", "kl_weight": 0.1}, "kl_weight has no effect"),
        ({"name": "reward", "beta": 0.2}, "beta has no effect"),
        ({"name": "grpo", "loss": "forward_kl"}, "needs a teacher"),
    ],
)
def test_settings_that_do_not_fit_are_refused(prefer, algorithm, message):
    with pytest.raises(etude.InputError, match=message):
        prefer(algorithm)
