import json

import pytest
import torch

import etude
from etude.data.chats import solution_of
from tests.tiny import make_tokenizer, plain_scores, real_template, save_model, stock
from tests.training.toys import TASKS, lower_case

SMALL = {"tasks_per_step": 2, "group_size": 2}


def teacher_kl(net, episodes, shown=lambda episode, text: text):
    """From plain transformers, on prompts that `shown` may rewrite."""
    tokenizer, gaps = make_tokenizer(), []
    for episode in episodes:
        for turn in episode["turns"]:
            tokens = episode["branches"][turn["branch"]]
            opening = next(t for t in episode["turns"] if t["branch"] == turn["branch"])["start"]
            prompt = tokenizer.encode(shown(episode, tokenizer.decode(tokens[:opening])))
            whole = [*prompt, *tokens[opening : turn["end"]]]
            targets = range(len(whole) - len(turn["logprobs"]), len(whole))
            gaps.append(torch.tensor(turn["logprobs"]) - plain_scores(net, whole, targets)[0])
    return torch.cat(gaps).mean().item()


def coached(episode, text):
    question = episode["messages"][0]["content"]
    return text.replace(question, f"{question}\n\nFeedback on an earlier attempt:\n\nSay x.", 1)


def test_each_part_of_a_mix_has_its_own_teacher(train, tiny, tmp_path):
    other = save_model(tmp_path / "other", seed=1)
    part = {"name": "chat", "data": TASKS, "eval_data": [{"prompt": "Unseen"}]}
    run = train(
        env={"name": "mix", "parts": {"own": part, "other": part}},
        data=None,
        algorithm={"name": "distill", "teachers": {"other": "expert"}},
        policies={"teacher": {"name": tiny()}, "expert": {"name": other}},
        rollout=SMALL,
        steps=1,
    )
    advantages = {e["part"]: e["turns"][0]["advantage"] for e in run.episodes(1)}
    assert abs(advantages["own"]) < 1e-4 < 0.05 < abs(advantages["other"])
    assert abs(run.evals[0]["parts/own/teacher_kl"]) < 1e-4
    played = [e for e in run.episodes(0, evaluation=True) if e["part"] == "other"]
    expected = teacher_kl(stock(other), played)
    assert run.evals[0]["parts/other/teacher_kl"] == pytest.approx(expected, abs=1e-4)


class Coach(etude.Env):
    def step(self, action):
        done = len(action.messages) > 2
        return etude.Step("Again.", done=done, info={"feedback": "Say x."} if done else {})


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_the_teacher_is_the_first_model_shown_the_feedback(train, tiny, tmp_path, template):
    model = {}
    if template:
        model["chat_template"] = tmp_path / "t.jinja"
        model["chat_template"].write_text(real_template(template))
    run = train(env=Coach, model=model, algorithm="self_distill", rollout=SMALL)
    for row in run.metrics:
        episodes = run.episodes(row["step"])
        assert row["hinted"] == 1 and "Say x." not in str(episodes[0]["messages"])
        expected = teacher_kl(stock(tiny()), episodes, coached)
        assert row["teacher_kl"] == pytest.approx(expected, abs=1e-4)
        assert row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0


def test_only_failures_are_trained_and_their_teacher_sees_a_success(train):
    run = train(
        env=lambda reply: lower_case(reply, None) > 0,
        algorithm={"name": "self_distill", "loss": "reverse_kl"},
        rollout={"tasks_per_step": 1, "group_size": 8},
        steps=1,
    )
    passed = [e["turns"][0] for e in run.episodes(1) if e["reward"]]
    failed = [e["turns"][0] for e in run.episodes(1) if not e["reward"]]
    assert passed and not any(turn["trained"] or turn["info"] for turn in passed)
    assert failed and run.metrics[0]["hinted"] == len(failed) / 8
    for turn in failed:
        assert turn["trained"] and turn["info"]["hint"][1] in [each["text"] for each in passed]


def test_worked_solutions_need_no_environment(train, tiny, caplog):
    rows = [{"prompt": "Short", "worked": "So."}, {"prompt": "Long", "worked": "z" * 300}]
    settings = {"env": None, "data": rows, "rollout": SMALL, "steps": 1}
    with pytest.raises(etude.InputError, match="needs worked solutions"):
        train(algorithm="self_distill", **settings)
    with pytest.raises(etude.InputError, match="Did you mean 'worked'"):
        train(algorithm={"name": "self_distill", "solution_column": "workd"}, **settings)
    run = train(algorithm={"name": "self_distill", "solution_column": "worked"}, **settings)
    short = [episode for episode in run.episodes(1) if episode["task_id"] == 0]
    assert run.metrics[0]["hinted"] == 0.5 and "its hint does not fit" in caplog.text
    expected = teacher_kl(stock(tiny()), short, lambda _, text: f"{text}So.<|im_end|>\n{text}")
    assert run.metrics[0]["teacher_kl"] == pytest.approx(expected, abs=1e-4)


def test_a_worked_solution_may_be_messages_and_can_name_no_file(tmp_path):
    turns = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "Go on."}]
    row = {"worked": json.dumps([{"role": "user", "content": "Q"}, *turns])}
    assert solution_of(etude.Task(row=row), "worked") == turns
    row = {"worked": [turns[0], turns[1] | {"images": [str(tmp_path / "private.png")]}]}
    with pytest.raises(etude.InputError, match="must be sent as a data URL"):
        solution_of(etude.Task(row=row), "worked")


def test_a_teacher_with_a_wider_table_offers_only_the_student_s_tokens(train, tmp_path):
    teacher = save_model(tmp_path / "wide", seed=1, vocab_size=600)
    algorithm = {"name": "distill", "loss": "forward_kl"}
    rollout = SMALL | {"top_k": 5}
    run = train(algorithm=algorithm, policies={"teacher": {"name": teacher}}, rollout=rollout)
    assert all(row["loss"] > 0 and row["logprob_gap"] < 1e-4 for row in run.metrics)


@pytest.mark.parametrize("loss", ["forward_kl", pytest.param("reverse_kl", marks=pytest.mark.slow)])
def test_under_a_format_the_teacher_is_normalised_over_the_allowed_tokens(
    train, tiny, tmp_path, loss
):
    teacher, tokenizer = save_model(tmp_path / "other", seed=1), make_tokenizer()
    settings = {
        "algorithm": {"name": "distill", "loss": loss},
        "policies": {"teacher": {"name": teacher}},
        "rollout": SMALL | {"choice": ["x", "y"], "max_tokens": 6},
        "data": TASKS[:1],
    }
    run = train(env=None, steps=1, **settings)
    episode = run.episodes(1)[0]
    prompt = torch.tensor([episode["branches"][0][: episode["turns"][0]["start"]]])
    allowed = tokenizer.convert_tokens_to_ids(["x", "y"])
    own, taught = (
        stock(name)(prompt).logits[0, -1, allowed].log_softmax(-1) for name in (tiny(), teacher)
    )
    p, q = (taught, own) if loss == "forward_kl" else (own, taught)
    # The reply's second token ends it, and is the only one allowed.
    assert run.metrics[0]["loss"] == pytest.approx((p.exp() * (p - q)).sum().item() / 2, abs=1e-5)

    out = tmp_path / "evaluation"
    found = etude.evaluate(model={"name": tiny()}, out=out, quiet=True, **settings)
    said = "xy".index(etude.Run(out).episodes(0, evaluation=True)[0]["turns"][0]["text"])
    assert found["teacher_kl"] == pytest.approx((own - taught)[said].item() / 2, abs=1e-5)
