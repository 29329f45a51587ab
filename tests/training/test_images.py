"""A tiny vision-language model, beside transformers' own forward pass."""

import json
import shutil
from statistics import fmean

import PIL.Image
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import etude
from tests.training.toys import lower_case

COLOURS = {name: PIL.Image.new("RGB", (32, 32), name) for name in ("red", "blue", "green")}
ROWS = [{"prompt": "Which?", "image": COLOURS[name], "answer": name} for name in ("red", "blue")]


class Shows(etude.Env):
    def step(self, action):
        reward, done = lower_case(action.text, None), len(action.messages) > 2
        return etude.Step(["Spelled <image>", COLOURS["green"]][::-1], reward=reward, done=done)


@pytest.fixture
def see(train, tiny):
    def run(out="run", model=None, rollout=None, **settings):
        model = {"name": tiny("idefics3"), **(model or {})}
        return train(
            out, model, {"tasks_per_step": 2, **(rollout or {})}, **{"data": ROWS, **settings}
        )

    return run


def stock_logprobs(folder, run, episode):
    """Of all its sampled tokens, with the images read back from the run folder."""
    net, processor = (
        AutoModelForImageTextToText.from_pretrained(folder),
        AutoProcessor.from_pretrained(folder),
    )
    (tokens,) = episode["branches"]
    ids = torch.tensor([token if token >= 0 else net.config.image_token_id for token in tokens])
    names = [name for message in episode["messages"] for name in message.get("images", ())]
    shown = int((ids == net.config.image_token_id).sum()) // 4
    images = [PIL.Image.open(run.path / name) for name in names[:shown]]
    logits = net(
        input_ids=ids[None], **processor.image_processor([images], return_tensors="pt")
    ).logits
    targets = [i for turn in episode["turns"] for i in range(turn["start"], turn["end"])]
    return logits[0].log_softmax(-1)[[i - 1 for i in targets], ids[targets]].tolist()


def comparable(run, step):
    """A sampled placeholder is an ordinary token to Etude, and an error to transformers."""
    marker = AutoProcessor.from_pretrained(
        run.path / "checkpoints/step-000002/default"
    ).image_token_id
    return [episode for episode in run.episodes(step) if marker not in episode["branches"][0]]


@pytest.mark.parametrize("model", [{}, {"lora_rank": 4}], ids=["full", "lora"])
def test_images_in_tasks_and_observations_give_transformers_numbers(see, tiny, tmp_path, model):
    run = see(env=Shows, model=model, checkpoint={"every": 1})
    assert [row["images_encoded"] for row in run.metrics] == [3, 0]
    assert len(list(run.path.glob("images/*"))) == 3
    assert all(row["logprob_gap"] < 1e-3 for row in run.metrics)
    for step, folder in ((1, tiny("idefics3")), (2, run.export(tmp_path / "model", checkpoint=1))):
        for episode in comparable(run, step)[::3]:
            sampled = [logprob for turn in episode["turns"] for logprob in turn["logprobs"]]
            assert sampled == pytest.approx(stock_logprobs(folder, run, episode), abs=1e-3)


def test_the_first_context_is_what_the_models_processor_makes(see, tiny):
    episode = see(steps=1, data=ROWS[:1]).episodes(1)[0]
    processor = AutoProcessor.from_pretrained(tiny("idefics3"))
    parts = [{"type": "image", "image": COLOURS["red"]}, {"type": "text", "text": "Which?"}]
    expected = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=True
    )[0]
    context = episode["branches"][0][: episode["turns"][0]["start"]]
    assert [token if token >= 0 else processor.image_token_id for token in context] == expected


def test_it_learns_what_only_the_image_tells(see):
    def reward(reply, task):
        return lower_case(reply if task.answer == "red" else reply.swapcase(), None)

    run = see(env=reward, steps=50, deterministic=True, rollout={"group_size": 16})
    for task in (0, 1):
        assert fmean(e["reward"] for e in run.episodes(50) if e["task_id"] == task) > 0.6


def test_sft_on_images_from_a_file_and_a_tools_result(see, tmp_path):
    for name, image in COLOURS.items():
        image.save(tmp_path / f"{name}.png")
    call = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {}}]}
    rows = [
        {
            "messages": [
                {"role": "user", "content": "Which?"},
                call,
                {"role": "tool", "content": [{"type": "image", "image": f"{name}.png"}]},
                {"role": "assistant", "content": name},
            ]
        }
        for name in COLOURS
    ]
    (tmp_path / "chats.json").write_text(json.dumps(rows))
    run = see(
        env=None,
        algorithm="sft",
        data=tmp_path / "chats.json",
        steps=60,
        rollout={"tasks_per_step": 3},
    )
    tokens = run.metrics[-1]["reply_tokens"]
    assert run.metrics[-1]["loss"] * tokens < 0.8  # guessing among three would cost ln 3


def test_a_resume_and_an_asynchronous_run(see):
    see(env=Shows, rollout={"max_staleness": 1})
    run = see(env=Shows, rollout={"max_staleness": 1}, steps=4)
    assert run.metrics[3]["logprob_gap"] < 1e-3


def test_images_for_a_text_model_are_refused(train):
    with pytest.raises(etude.InputError, match=r"Task 0 has an image.*it is a text model"):
        train(data=ROWS)
    with pytest.raises(etude.InputError, match="the model cannot take images"):
        train(env=Shows)
    assert train(data=ROWS, env={"name": lower_case, "columns": {"image": ""}}).metrics


def test_a_processors_settings_are_checked_and_exported(see, tmp_path):
    with pytest.raises(etude.InputError, match="Did you mean 'do_image_splitting'"):
        see(model={"image_kwargs": {"image_splitting": False}})
    side = {"longest_edge": 16}
    run = see(model={"image_kwargs": {"size": side, "max_image_size": side, "image_seq_len": 1}})
    assert sum(token < 0 for token in run.episodes(1)[0]["branches"][0]) == 1
    assert AutoProcessor.from_pretrained(run.export(tmp_path / "model")).image_seq_len == 1


def test_a_model_whose_images_the_tree_would_get_wrong_takes_none(see, tiny, tmp_path):
    folder = shutil.copytree(tiny("idefics3"), tmp_path / "model")
    with pytest.raises(etude.InputError, match="a trial image raised"):
        see(model={"name": folder, "image_kwargs": {"image_seq_len": 5}})
