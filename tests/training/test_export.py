"""An export is prompted, samples and stops in stock libraries as it did in training."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig

import etude
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from tests.tiny import CHATML, PARTS_CHATML, load, make_tokenizer, save_model, stock

QUICK = {"steps": 1, "rollout": {"group_size": 2, "tasks_per_step": 1}}
USER = [{"role": "user", "content": "Go."}]


@pytest.fixture
def base_model(tmp_path):
    """As one before instruction tuning: no template, and it stops only at the end of a text."""
    folder = save_model(tmp_path / "base")
    for name in ("chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    make_tokenizer(None, ("<|im_start|>", "<|im_end|>"), "<|endoftext|>").save_pretrained(folder)
    (tmp_path / "chat.jinja").write_text(CHATML)
    return {"name": folder, "chat_template": tmp_path / "chat.jinja"}


@pytest.mark.parametrize("rank", [0, 2])
def test_generate_stops_at_the_token_that_ended_a_reply(base_model, tmp_path, rank):
    run = etude.train(
        model=base_model | {"lora_rank": rank},
        algorithm="sft",
        data=[{"prompt": "Go.", "completion": "a"}],
        steps=1,
        out=tmp_path / "run",
        quiet=True,
    )
    folder = run.export(tmp_path / "model")
    tokenizer, net = AutoTokenizer.from_pretrained(folder), stock(folder)
    prompt = tokenizer.apply_chat_template(USER, add_generation_prompt=True, return_tensors="pt")
    trained = run.episodes(1)[0]["branches"][0]
    assert prompt["input_ids"][0].tolist() == trained[:-2]
    for stop in (trained[-1], tokenizer.eos_token_id):
        written = net.generate(**prompt, max_new_tokens=4, sequence_bias=[[[stop], 100.0]])
        assert written[0].tolist() == [*trained[:-2], stop]
    if rank:
        adapter = run.export(tmp_path / "adapter", adapter=True)
        assert trained[-1] in GenerationConfig.from_pretrained(adapter).eos_token_id


def test_generate_samples_from_the_trained_distribution(train, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "base")
    published = {"do_sample": True, "top_p": 0.5, "repetition_penalty": 1.5, "pad_token_id": -1}
    (folder / "generation_config.json").write_text(json.dumps(published))
    rollout = QUICK["rollout"] | {"temperature": 0.7, "stop": ["cat"]}
    exported = train(model={"name": folder}, rollout=rollout, steps=1).export(tmp_path / "model")
    tokenizer, net = AutoTokenizer.from_pretrained(exported), stock(exported)
    ids = torch.tensor([[5, 6, 5]])
    options = {"tokenizer": tokenizer, "max_new_tokens": 3}
    drawn = net.generate(ids, output_scores=True, return_dict_in_generate=True, **options)
    torch.testing.assert_close(drawn.scores[0], net(ids).logits[:, -1] / 0.7)
    cat = [[tokenizer.encode("cat"), 100.0]]
    assert net.generate(ids, sequence_bias=cat, **options).shape == (1, 4)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_processor_that_does_not_load_here_keeps_its_files(train, tiny, tmp_path, rank):
    folder = shutil.copytree(tiny("idefics3"), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_CHATML}))
    own = {
        "processor_config.json": '{"processor_class": "Idefics3Processor"}',
        "preprocessor_config.json": '{"image_processor_type":  "NotInstalled"}',
        "video_preprocessor_config.json": '{"fps":  2}',
        "tokenizer.model": "for converters",
    }
    for name, text in own.items():
        (folder / name).write_text(text)
    run = train(model={"name": folder, "lora_rank": rank}, **QUICK)
    written = [run.export(tmp_path / "model"), run.path / "checkpoints/step-000001/default"]
    if not rank:
        learner = LocalLearner(
            load(folder), Source(str(folder)), LearnerConfig(), OptimizerConfig()
        )
        learner.export(tmp_path / "for-vllm", untied=True)
        written.append(tmp_path / "for-vllm")
    for place in written:
        assert {name: (place / name).read_text() for name in own} == own
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.decode(run.episodes(1)[0]["branches"][0]).startswith("<|im_start|>user\n")


def test_the_tokenizer_and_the_processor_write_trainings_prompt(train, tiny, tmp_path):
    folder = shutil.copytree(tiny("idefics3"), tmp_path / "base")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_CHATML}))
    (tmp_path / "own.jinja").write_text("Mine. " + PARTS_CHATML)
    model = {"name": folder, "chat_template": tmp_path / "own.jinja", "lora_rank": 2}
    exported = train(model=model, **QUICK).export(tmp_path / "model")
    chat = [{"role": "user", "content": [{"type": "text", "text": "Go."}]}]
    for reader in (AutoTokenizer, AutoProcessor):
        text = reader.from_pretrained(exported).apply_chat_template(chat, tokenize=False)
        assert text == "Mine. <|im_start|>user\nGo.<|im_end|>\n"


def test_the_template_writes_the_prompted_tools_of_training(tiny, tmp_path):
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    class Sums(etude.Env):
        def tools(self):
            return [add]

        def step(self, action):
            return etude.Step(reward=len(action.text), done=True)

    rollout = QUICK["rollout"] | {"max_tokens": 2}
    settings = {"data": [{"prompt": "Go."}], "rollout": rollout, "steps": 1, "quiet": True}
    run = etude.train(model=tiny(), env=Sums, out=tmp_path / "run", **settings)
    episode = run.episodes(1)[0]
    tokenizer = AutoTokenizer.from_pretrained(run.export(tmp_path / "model"))
    prompt = tokenizer.apply_chat_template(USER, tools=episode["tools"], add_generation_prompt=True)
    assert prompt["input_ids"] == episode["branches"][0][: episode["turns"][0]["start"]]


def test_an_empty_folder_is_filled_and_not_replaced(train, tmp_path, monkeypatch):
    run = train(**QUICK)
    (tmp_path / "volume/lost+found").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "volume")
    run.export(".")
    assert not [name for name in os.listdir() if name.startswith(".")]
    assert stock(Path.cwd()).config.hidden_size == 32


def test_a_token_that_the_embedding_lacks_is_named(train, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*(f"<spare{i}>" for i in range(20)), "<cite>"])
    tokenizer.save_pretrained(folder)
    with pytest.raises(etude.EtudeError, match="<cite>"):
        train(model={"name": folder}, data=[{"prompt": "Use <cite>."}], **QUICK)
