"""tinker-cookbook's own loops, unmodified.

They fetch a tokenizer and data by hub names, and find folders of those names where they run.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.service.running import Running
from tests.tiny import make_tokenizer, save_model, stock

pytestmark = pytest.mark.cookbook

MODEL = "Qwen/Qwen3-8B-Base"
"""The cookbook takes only a name that is in its own table."""
CARD = "---\nconfigs:\n- config_name: main\n  data_files: train.jsonl\n---\n"


def write_rows(folder, rows):
    folder.mkdir(parents=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    """Its model answers 1 or 2, as chance has it."""
    folder = tmp_path_factory.mktemp("cookbook")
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

        def run(name, *settings):
            command = [sys.executable, "-m", f"tinker_cookbook.recipes.{name}", *settings]
            command += [f"model_name={MODEL}", f"log_path={name}", "lora_rank=4", "save_every=4"]
            done = subprocess.run(
                command, cwd=folder, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr[-3000:]
            return list(map(json.loads, (folder / name / "metrics.jsonl").open()))

        yield run


def test_the_supervised_loop_lowers_its_loss(loop):
    rows = loop("sl_loop", "batch_size=4", "max_steps=12", "learning_rate=1e-2")
    assert len(rows) == 12 and rows[-1]["train_mean_nll"] < rows[0]["train_mean_nll"] / 2


def test_the_rl_loop_raises_its_reward(loop):
    small = ["batch_size=4", "group_size=16", "max_tokens=12", "max_steps=12", "learning_rate=3e-3"]
    rows = loop("rl_loop", "loss_fn=importance_sampling", *small)
    assert rows[0]["reward/total"] < 0.75 and rows[-1]["reward/total"] > 0.85
