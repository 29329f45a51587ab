"""A fast path that is wrong, or does not compile, is named once and left out."""

import os
import subprocess
import sys

import pytest
import torch

from etude.core.engines import Branch, Request, SamplingParams
from etude.model import scan
from etude.model.cuda import attention as fused
from etude.model.cuda.head import FusedHead
from etude.optim import graphs, torch_private
from etude.sampler.config import SamplerConfig
from etude.sampler.engine import Engine
from etude.sampler.paged import attention
from tests.gpu.models import EXACT, FUSED_DTYPE, new_engine
from tests.gpu.test_learner import assert_flat, growing, wide  # noqa: F401
from tests.learner.test_learner import learner_of
from tests.model.test_parity import assert_same
from tests.sampler.test_engine import PROMPTS, assert_plain_logprobs, letters, run
from tests.tiny import load, stock


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def assert_samples_rightly(engine, folder):
    request = Request(PROMPTS[0], SamplingParams(2))
    assert_plain_logprobs(stock(folder), request, run(engine, [request])[0])


def broken(graph, inputs):
    raise RuntimeError("no compiler here")


def miscompiled(graph, inputs):
    return lambda *arguments: [1.3 * output for output in graph(*arguments)]


def test_attention_and_a_head_that_are_wrong_give_way_to_the_plain_ones(wide, monkeypatch, caplog):  # noqa: F811
    launch, gradient = fused._launch, FusedHead.gradient
    monkeypatch.setattr(fused, "_launch", lambda *a: launch(*a[:-1], (a[-1][0], None, None)))
    monkeypatch.setattr(FusedHead, "gradient", lambda *arguments: 0.9 * gradient(*arguments))
    for _ in range(2):
        model = learner_of(wide("mistral"), dtype=FUSED_DTYPE).model
    assert model.backend.kernels == {"attention": "blocked", "head": "plain", "layers": "eager"}
    first, second = notices(caplog)
    assert "without fused attention" in first and "differ from the plain ones" in first
    assert "without the fused output head" in second
    assert_flat(model, stock(wide("mistral")), growing(8))


@pytest.mark.parametrize(
    ("fault", "cause"), [(broken, "no compiler here"), (miscompiled, "differ")]
)
def test_layers_that_do_not_compile_rightly_run_eagerly(wide, monkeypatch, caplog, fault, cause):  # noqa: F811
    monkeypatch.setattr(torch_private, "COMPILER", fault)
    model = learner_of(wide("llama"), dtype=FUSED_DTYPE).model
    assert model.backend.kernels == {"attention": "fused", "head": "fused", "layers": "eager"}
    (notice,) = notices(caplog)
    assert "the learner's compiled layers" in notice and cause in notice
    assert_flat(model, stock(wide("llama")), growing(8))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
@pytest.mark.parametrize("lost", [None, "conv0", "recurrent0"])
def test_a_state_that_takes_no_gradient_is_caught(tiny, monkeypatch, caplog, lost, family, dtype):
    detach(monkeypatch, lost)
    model = load(tiny(family), dtype=dtype)
    assert model.backend.kernels["mixers"] == ("per path" if lost else "shared")
    assert any("without shared mixers" in notice for notice in notices(caplog)) == bool(lost)


def detach(monkeypatch, lost):
    stack = scan._stack

    def detaching(rows):
        return {name: x.detach() if name == lost else x for name, x in stack(rows).items()}

    monkeypatch.setattr(scan, "_stack", detaching)


def test_mixers_whose_states_take_no_gradient_scan_each_path(tiny, monkeypatch):
    detach(monkeypatch, "recurrent0")
    model = load(tiny("qwen3_5_text"))
    branches = [Branch([*range(9), last, 3], range(1, 11)) for last in (20, 21)]
    assert_same(model, stock(tiny("qwen3_5_text")), branches, 1.0)


@pytest.mark.slow
@pytest.mark.on_gpu
def test_a_sampler_whose_layers_do_not_compile_keeps_its_graphs(tiny, monkeypatch, caplog):
    monkeypatch.setattr(torch_private, "COMPILER", broken)
    engine = new_engine(load(tiny()))
    assert engine.runner.kernels == {
        "sampler": "paged",
        "sampler_layers": "eager",
        "decode": "graphs",
    }
    assert len(notices(caplog)) == 1
    assert_samples_rightly(engine, tiny())


def test_a_kernel_that_misses_shared_keys_gives_way_to_the_plain_sampler(tiny, monkeypatch, caplog):
    def own_keys_only(*arguments, attend=attention.paged_attention):
        *inputs, batch, layer = arguments
        if len(batch.work) > 1:
            batch.work[0].tiles[:, 4] = 20
        return attend(*inputs, batch, layer)

    monkeypatch.setattr(attention, "paged_attention", own_keys_only)
    engine = Engine(load(tiny()), SamplerConfig(max_batch=3), 64, letters)
    assert engine.runner.kernels == {"sampler": "blocked"}
    assert ["Triton kernels" in notice for notice in notices(caplog)] == [True]
    assert_samples_rightly(engine, tiny())


@pytest.mark.parametrize("fault", ["waits", "replays nothing"])
def test_a_step_that_cannot_be_a_graph_runs_without_one(tiny, monkeypatch, caplog, fault):
    model = load(tiny(), compile=False)
    if fault == "waits":
        model.net.model.norm.register_forward_hook(lambda _, __, x: x * bool(x.abs().sum()))
    else:
        monkeypatch.setattr(graphs.GraphPool, "capture", lambda *_: lambda: None)
    engine = new_engine(model)
    assert engine.runner.kernels["decode"] == "eager"
    assert ["without CUDA graphs" in notice for notice in notices(caplog)] == [True]
    assert_samples_rightly(engine, tiny())


def test_without_triton_the_plain_paths_run(tiny, monkeypatch, caplog):
    for name in ("model.cuda.attention", "model.cuda.head", "sampler.paged.runner"):
        monkeypatch.setitem(sys.modules, f"etude.{name}", None)
    engine = Engine(load(tiny()), SamplerConfig(), 64, letters)
    kernels = engine.runner.kernels | engine.inference_model.backend.kernels
    assert set(kernels.values()) == {"blocked", "plain", "eager"}
    assert len(notices(caplog)) == (3 if EXACT else 2)  # a GPU fuses no attention in float32
    assert_samples_rightly(engine, tiny())


CACHED = """
import torch
from etude.optim.torch_private import call_compiled

assert call_compiled(lambda x: x.sin() + 1, torch.zeros(5, device="{}")).sum() == 5
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_a_second_run_finds_its_code_in_the_users_cache(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "TORCHINDUCTOR_CACHE_DIR"}
    program = CACHED.format("cuda" if torch.cuda.is_available() else "cpu")
    hits = [
        subprocess.check_output(
            [sys.executable, "-c", program], env=environment | {"XDG_CACHE_HOME": str(tmp_path)}
        )
        for _ in range(2)
    ]
    assert list(map(int, hits)) == [0, 1] and any((tmp_path / "etude/compiled").iterdir())
