"""What a vLLM server is started with. `test_vllm.py` runs one."""

import shutil
import venv
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import etude
from etude.core.engines import vllm_needs_half
from etude.engines.memory import share_memory
from etude.engines.weight_sync import streams_to_vllm
from etude.envs.workload import Workload
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.model import weights
from etude.model.config import ModelConfig
from etude.model.source import Source
from etude.optim import devices
from etude.optim.config import OptimizerConfig
from etude.runs import lifecycle
from etude.runs.folder import RunFolder
from etude.runs.health.language import gap_limit
from etude.sampler.config import SamplerConfig, SamplerReports
from etude.sampler.vllm import server as vllm_server
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import VllmServer, python_of
from etude.sampler.vllm.spec import VllmModelSpec
from etude.training import resume
from etude.training.config import Recipe
from etude.training.policies import engine_specs
from etude.training.recipe import load_recipe
from etude.training.sources import find_sources

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def flags(tiny, monkeypatch):
    """Those of a model with 36 GB of weights, on a card of 80 GB where its learner has left 70."""
    source = Source(str(tiny()))
    model = weights.load_model(source, ModelConfig(name=source.name, device="cpu"))
    learner = LocalLearner(model, source, LearnerConfig(), OptimizerConfig())
    monkeypatch.setattr(vllm_server, "python_of", lambda _: "python")
    monkeypatch.setattr(devices, "total_memory", lambda _: 80e9)
    monkeypatch.setattr(devices, "free_memory", lambda _: 70e9)
    monkeypatch.setattr(LocalLearner, "memory_limits", (6e9, 60e9))

    def of(sleeps, alone=False, **settings):
        spec = VllmModelSpec(
            "m", None, "bfloat16", CPU, 10_000, 9, 0, 36e9, sleeps, token_bytes=1e5
        )
        server = VllmServer(SamplerConfig(backend="vllm", **settings), spec)
        with closing(VllmSampler(server, str)) as sampler:
            share_memory([] if alone else [learner], {sampler: sleeps})
        assert not Path(server.socket).parent.exists()
        server.spec = replace(spec, device=GPU)
        arguments = server._arguments(Path("weights"))
        return dict(zip(arguments, [*arguments[1:], ""], strict=True))

    return of


def test_a_server_takes_what_the_learner_leaves_it(flags):
    def gigabytes(**given):
        return pytest.approx(80 * float(flags(**given)["--gpu-memory-utilization"]), abs=0.01)

    # It needs 36 + 4 + 1 GB, and 56.7 may go to samplers. Awake, it halves the rest with a learner.
    assert gigabytes(sleeps=True) == 56.7
    assert gigabytes(sleeps=False) == 41 + (56.7 - 41 - 6) / 2
    assert gigabytes(sleeps=False, alone=True) == 68
    assert gigabytes(sleeps=True, cache_gb=2) == 42
    assert flags(sleeps=True, cache_gb=2)["--kv-cache-memory-bytes"] == "2000000000"


def test_only_lora_on_a_gpu_cannot_be_served_in_float32():
    assert vllm_needs_half(GPU.type, "float32", 8)
    assert not vllm_needs_half(GPU.type, "float32", 0) and not vllm_needs_half(
        CPU.type, "float32", 8
    )


def test_what_a_server_reports_follows_the_run_and_the_device(monkeypatch):
    monkeypatch.setattr(vllm_server, "python_of", lambda _: "python")
    monkeypatch.setattr(devices, "total_memory", lambda _: 80e9)
    monkeypatch.delenv("VLLM_USE_V2_MODEL_RUNNER", raising=False)

    def flags(device, reports, layers=(1,), **settings):
        spec = VllmModelSpec("m", None, "bfloat16", device, 64, 999, 0, expert_layers=layers)
        config = SamplerConfig(backend="vllm", **settings)
        arguments = VllmServer(config, replace(spec, reports=reports))._arguments(None)
        return [word for word in arguments if "-return-" in word or word == "--max-logprobs"]

    routes, mask = "--enable-return-routed-experts", "--return-sampling-mask"
    assert flags(GPU, SamplerReports(None, 512, True)) == [routes, mask]
    assert flags(GPU, SamplerReports(False, 512, False)) == ["--max-logprobs"]
    assert flags(CPU, SamplerReports(None, 512, True)) == ["--max-logprobs"]
    assert flags(GPU, SamplerReports(None), layers=()) == []
    assert flags(GPU, SamplerReports(None), vllm_args=["-pp", "2"]) == []
    with pytest.raises(etude.InputError, match=r"router_replay: .* since it runs on a CPU"):
        flags(CPU, SamplerReports(True))


def test_fp8_is_refused_where_it_cannot_work(monkeypatch):
    monkeypatch.setattr(vllm_server, "python_of", lambda _: "python")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    config = SamplerConfig(backend="vllm", quantization="fp8")
    for dtype, words in ("float32", "model.dtype = 'bfloat16'"), ("bfloat16", r"8\.9.*A100"):
        with pytest.raises(etude.InputError, match=words):
            VllmServer(config, VllmModelSpec("m", None, dtype, GPU, 64, 9, 0))
    with pytest.raises(ValueError, match=r"quantization needs sampler\.backend = 'vllm'"):
        SamplerConfig(quantization="fp8")


def test_fp8_turns_the_importance_correction_on_and_widens_the_healthy_gap():
    def anchor(**algorithm):
        sampler = {"backend": "vllm", "quantization": "fp8"}
        table = {"env": {"name": "calculator"}, "sampler": sampler, "algorithm": algorithm}
        return Recipe.model_validate(table).algorithm.anchor

    assert (anchor(), anchor(name="dapo"), anchor(name="gspo")) == ("learner",) * 3
    assert (anchor(name="dppo"), anchor(anchor="sampler")) == ("sampler",) * 2
    facts = {"device": "cuda", "dtype": "bfloat16"}
    assert gap_limit(facts, {"quantization": "fp8"}, 0) == 2 * gap_limit(facts, {}, 0)


def test_a_run_carries_on_with_fp8_turned_off_or_on(tiny, tmp_path):
    def recipe(quantization, **algorithm):
        sampler = {"backend": "vllm", "quantization": quantization}
        tables = {"model": {"name": str(tiny())}, "sampler": sampler, "algorithm": algorithm}
        return load_recipe("calculator", tables)

    def changes(before, after):
        folder = RunFolder(tmp_path)
        lifecycle.record(folder, before, {"policies": {}}, ())
        return resume.changed_settings(folder, after)

    fp8, plain, anchored = recipe("fp8"), recipe(None), recipe(None, anchor="learner")
    assert changes(fp8, plain) == changes(plain, fp8) == changes(fp8, anchored) == []
    assert changes(plain, anchored) == ["algorithm.anchor: 'sampler' -> 'learner'"]
    assert changes(fp8, recipe("fp8", anchor="sampler"))
    assert changes(recipe("fp8", name="gspo"), recipe(None, name="gspo", anchor="sampler"))


def test_a_frozen_model_is_never_started_on_dummy_weights(tiny):
    def streams(trained, **sampler):
        tables = {"model": {"name": str(tiny())}, "sampler": {"backend": "vllm", **sampler}}
        recipe = load_recipe("calculator", tables)
        specs = engine_specs(recipe, Workload([]), find_sources(recipe), trained)
        return streams_to_vllm(specs["default"])

    assert streams(["default"]) and not streams([])
    assert streams([], base_url="http://127.0.0.1:8000")


def test_a_vllm_that_is_missing_or_too_old_is_named(tmp_path):
    venv.create(tmp_path, symlinks=True)
    config = SamplerConfig(backend="vllm", venv=str(tmp_path))
    with pytest.raises(etude.InputError, match="There is no vLLM"):
        python_of(config)
    package = next(tmp_path.glob("lib/*/site-packages")) / "vllm"
    (package / "entrypoints/launchers/api_server").mkdir(parents=True)
    (package / "__init__.py").touch()
    with pytest.raises(etude.InputError, match=r"Install 0\.32 or newer"):
        python_of(config)
    (package / "entrypoints/launchers/api_server/entry.py").touch()
    assert python_of(config) == str(tmp_path / "bin/python")


def test_a_server_with_no_room_says_so(monkeypatch):
    monkeypatch.setattr(vllm_server, "python_of", lambda _: "false")
    given = SamplerConfig(backend="vllm"), VllmModelSpec("m", None, "float32", CPU, 100, 9, 0)
    usage = shutil.disk_usage("/")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(etude.RunError, match="did not start: the disk is full"):
        VllmServer(*given).start(None)
    monkeypatch.setattr(shutil, "copy", lambda *_: Path("/dev/full").write_text("code"))
    with pytest.raises(etude.RunError, match="the disk is full"):
        VllmServer(*given)
