"""Whole training steps through both CUDA back ends."""

import json

import pytest

import etude
from etude.optim import torch_private
from tests.gpu.emulation import RecordedGraphs
from tests.gpu.models import EXACT, FUSED_DTYPE
from tests.tiny import DEVICE
from tests.training.test_agreement import Twice

FAST = {"attention": "fused", "head": "fused", "layers": "compiled"}
FAST |= {"sampler": "paged", "sampler_layers": "compiled", "decode": "graphs"}


def train(folder, out, model=(), rollout=(), **settings):
    run = etude.train(
        model={"name": folder, "device": DEVICE, "dtype": FUSED_DTYPE, **dict(model)},
        env=Twice,
        data=[{"prompt": f"Task {i}"} for i in range(4)],
        steps=2,
        rollout={"max_tokens": 3, "temperature": 0.7, "tasks_per_step": 1, "group_size": 3}
        | dict(rollout),
        sampler={"max_batch": 3},
        algorithm={"entropy_weight": 0.01},
        optimizer={"lr": 1e-2},
        out=out,
        **settings,
    )
    assert json.loads((out / "run.json").read_text())["policies"]["default"]["kernels"] == FAST
    assert [row["grad_norm"] > 0 for row in run.metrics] == [True, True]
    return run.metrics


def test_two_steps_of_two_turns(tiny, tmp_path, capsys):
    for row in train(tiny("qwen3"), tmp_path):
        assert row["logprob_gap"] < (1e-4 if EXACT else 0.05)
        assert row["tokens_computed"] < 0.8 * row["tokens_flat"]
    assert capsys.readouterr().err.count("Compiling the") == 2


@pytest.mark.slow
@pytest.mark.on_gpu
def test_asynchronously_with_lora_in_bfloat16(tiny, tmp_path):
    model = {"dtype": "bfloat16", "lora_rank": 4}
    rows = train(tiny("qwen3"), tmp_path, model, {"max_staleness": 1}, quiet=True)
    assert rows[0]["logprob_gap"] < 0.05


def test_sft_takes_the_same_path(tiny, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    run = etude.train(
        model={"name": tiny("qwen3"), "device": DEVICE, "dtype": FUSED_DTYPE},
        algorithm={"name": "sft"},
        data=[{"messages": chat}],
        steps=2,
        rollout={"tasks_per_step": 1},
        optimizer={"lr": 1e-2},
        out=tmp_path,
        quiet=True,
    )
    kernels = json.loads((tmp_path / "run.json").read_text())["policies"]["default"]["kernels"]
    assert kernels == {key: FAST[key] for key in ("attention", "head", "layers")}
    assert run.metrics[1]["loss"] < run.metrics[0]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("model", [{}, {"dtype": "bfloat16", "lora_rank": 4}], ids=["full", "lora"])
def test_with_code_from_the_real_compiler(tiny, tmp_path, monkeypatch, model):
    monkeypatch.setattr(torch_private, "COMPILER", "inductor")
    # A recording would miss the C++ that Inductor writes for a CPU.
    monkeypatch.setattr(RecordedGraphs, "capture", lambda self, step, rewind: step)
    for row in train(tiny("qwen3"), tmp_path, model, quiet=True):
        assert row["logprob_gap"] < (1e-4 if EXACT and not model else 0.05)
