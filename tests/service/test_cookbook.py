"""tinker-cookbook's own loops, unmodified.

They fetch a tokenizer and data by hub names, and find folders of those names where they run.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from peft import PeftModel

from tests.service.running import Running
from tests.tiny import make_tokenizer, save_model, stock

pytestmark = pytest.mark.cookbook

MODEL = "Qwen/Qwen3-8B-Base"
"""The cookbook takes only a name that is in its own table."""
CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: train.jsonl}, {split: test, path: train.jsonl}]
---
"""
DOWNLOAD = f"""
import sys
from tinker_cookbook import weights
weights.download(tinker_path=sys.argv[1], output_dir="adapter")
weights.build_hf_model(
    base_model="{MODEL}", adapter_path="adapter", output_path="merged", dtype="float32"
)
"""


def write_rows(folder, rows):
    folder.mkdir(parents=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cookbook")


@pytest.fixture(scope="module")
def python(folder):
    """Runs Python against a service whose model answers 1 or 2, as chance has it."""
    net, tokenizer = stock(save_model(folder / MODEL, "qwen3")), make_tokenizer()
    replies = torch.tensor([tokenizer.encode(f"t: \\boxed{{{n}}}<|im_end|>") for n in "1212"])
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(80):
        tokens = torch.cat([torch.randint(256, (1, 500)).expand(4, -1), replies], 1)
        net(input_ids=tokens, labels=tokens.index_fill(1, torch.arange(502), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    net.save_pretrained(folder / MODEL)
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day."}]
    write_rows(folder / "HuggingFaceH4/no_robots", [{"messages": chat}] * 200)
    write_rows(folder / "openai/gsm8k", [{"question": "One?", "answer": "#### 1"}] * 200)
    (folder / "openai/gsm8k/README.md").write_text(CARD)

    with Running(folder / "data", f"models={MODEL}={folder / MODEL}") as service:
        own = {"TINKER_BASE_URL": service.url, "TINKER_API_KEY": service.user()}
        environment = os.environ | own | {"TINKER_TELEMETRY": "0", "HF_HOME": str(folder / "hub")}

        def run(*arguments):
            done = subprocess.run(
                [sys.executable, *arguments],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
            assert done.returncode == 0, done.stderr[-3000:]

        yield run


@pytest.fixture
def loop(python, folder):
    def run(name, *settings):
        own = [f"model_name={MODEL}", f"log_path={name}", "lora_rank=4", "save_every=4"]
        python("-m", f"tinker_cookbook.recipes.{name}", *settings, *own)
        return list(map(json.loads, (folder / name / "metrics.jsonl").open()))

    return run


def test_the_supervised_loop_lowers_its_loss(loop):
    rows = loop("sl_loop", "batch_size=4", "max_steps=12", "learning_rate=1e-2")
    assert len(rows) == 12 and rows[-1]["train_mean_nll"] < rows[0]["train_mean_nll"] / 2


def test_the_rl_loop_raises_its_reward(loop):
    small = ["batch_size=4", "group_size=16", "max_tokens=12", "max_steps=12", "learning_rate=3e-3"]
    rows = loop("rl_loop", *small)
    assert rows[0]["reward/total"] < 0.75 and rows[-1]["reward/total"] > 0.85


def test_an_asynchronous_recipe_learns_and_its_weights_are_downloaded(loop, python, folder):
    small = ["groups_per_batch=4", "group_size=16", "max_tokens=12", "max_steps=12", "eval_every=0"]
    rows = loop(
        "math_rl.train", "env=gsm8k", "sampling_steps_ahead=2", "learning_rate=3e-3", *small
    )
    correct = [row["env/all/correct"] for row in rows if "env/all/correct" in row]
    assert len(correct) == 12 and correct[0] < 0.75 and max(correct[-3:]) > 0.85
    assert max(row.get("async/staleness_max", 0) for row in rows) > 0

    *_, last = map(json.loads, (folder / "math_rl.train/checkpoints.jsonl").open())
    python("-c", DOWNLOAD, last["sampler_path"])
    tokens = torch.arange(20)[None]
    before = stock(folder / MODEL)(tokens).logits
    adapted = PeftModel.from_pretrained(stock(folder / MODEL), folder / "adapter")(tokens).logits
    torch.testing.assert_close(stock(folder / "merged")(tokens).logits, adapted, atol=1e-3, rtol=0)
    assert (adapted - before).abs().max() > 0.01
