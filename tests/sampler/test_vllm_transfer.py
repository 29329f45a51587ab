"""Streaming to real vLLM servers of other kinds, and what they report.

On a GPU these take CUDA IPC, NCCL, FP8 and vLLM's kernels. On a CPU, `stand_ins/` has what it takes
to run the same code of vLLM's.
"""

import os
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

import etude
from etude.core.engines import Request, SamplingParams
from etude.model import routing
from etude.sampler import buckets
from etude.sampler.config import SamplerConfig, SamplerReports
from etude.sampler.vllm import dev_api, nccl
from etude.sampler.vllm.client import VllmSampler
from etude.sampler.vllm.server import VllmServer
from etude.sampler.vllm.transfer import TransferUnavailable
from etude.system.scratch import Scratch
from tests.sampler.vllm_servers import (
    ON_CPU,
    STAND_INS,
    VENV,
    WIDE,
    OnPort,
    assert_logprobs_of_its_versions,
    letters,
    sample,
    server_for,
    servers_under,
    spec_for,
    stream_of,
)
from tests.tiny import DEVICE, plain_scores, save_model, save_qwen_vision_model, stock

pytestmark = pytest.mark.vllm

ON_GPU = DEVICE == "cuda"
REQUEST = Request(range(40), SamplingParams(6))
MIXTURE = {**WIDE, "moe_intermediate_size": 64}


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """The embeddings take several, and a layer's fused tensors come in different ones."""
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 20_000)


def two_models(root, family, **shape):
    return [save_model(root / str(seed), family, seed, **shape) for seed in (0, 1)]


def skip_without_gpus(count):
    if ON_GPU and torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


def assert_serves_each(sampler, models):
    for version, folder in enumerate(models):
        sampler.update_weights(version, stream_of(folder))
        (found,) = sample(sampler, REQUEST)
        tolerance = 5e-3 if ON_GPU else 2e-4  # the experts' kernels multiply in TF32
        assert_logprobs_of_its_versions(REQUEST, found, {version: stock(folder)}, tolerance)


def test_a_tensor_parallel_server_takes_a_mixture_of_experts(tmp_path, caplog):
    skip_without_gpus(2)
    models = two_models(tmp_path, "qwen3_moe", **MIXTURE)
    server = server_for(spec_for(models[0]), gpus=2)
    with closing(VllmSampler(server, letters)) as sampler:
        assert_serves_each(sampler, models)
    assert "through host memory" not in caplog.text


def test_a_tied_hybrid_with_a_vision_tower_takes_its_language_model(tmp_path):
    """Qwen3.5's names have a prefix, and vLLM's kernels for it need wide heads and 16 bits."""
    config = AutoConfig.from_pretrained(save_qwen_vision_model(tmp_path / "0"))
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    text = config.text_config
    text.update({**WIDE, "linear_key_head_dim": 128, "linear_value_head_dim": 128})
    config.vision_config.out_hidden_size = text.hidden_size
    config.tie_word_embeddings = text.tie_word_embeddings = True
    models = [tmp_path / "0", tmp_path / "1"]
    nets = [AutoModelForImageTextToText.from_config(config).eval() for _ in models]
    for folder, net in zip(models, nets, strict=True):
        net.save_pretrained(folder)
    server = server_for(spec_for(models[0], dtype="bfloat16"), vllm_args=ON_CPU)
    with closing(VllmSampler(server, letters)) as sampler:
        for version, folder in enumerate(models):
            sampler.update_weights(version, stream_of(folder, dtype="bfloat16"))
            (found,) = sample(sampler, REQUEST)
            assert_logprobs_of_its_versions(REQUEST, found, {version: nets[version]}, 0.1)


HYBRIDS = {
    "lfm2": {
        "num_attention_heads": 2,
        "conv_dim": 64,
        "block_dim": 64,
        "tie_word_embeddings": True,
    },
    "qwen3_next": {
        **MIXTURE,
        "shared_expert_intermediate_size": 64,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "nemotron_h": {
        **MIXTURE,
        "moe_shared_expert_intermediate_size": 64,
        # vLLM's CPU build has no experts without a gate.
        "layers_block_type": ["linear_attention", "moe" if ON_GPU else "mlp", "full_attention"],
        "num_hidden_layers": 3,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
    },
    "granitemoehybrid": {
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "shared_intermediate_size": 64,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
    },
}
"""Shapes that vLLM has kernels for."""


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_takes_its_mixers_weights(tmp_path, family):
    models = two_models(tmp_path, family, **WIDE | HYBRIDS[family])
    dtype, tolerance = ("bfloat16", 0.1) if family == "qwen3_next" else ("float32", 5e-3)
    server = server_for(spec_for(models[0], dtype=dtype), vllm_args=ON_CPU)
    with closing(VllmSampler(server, letters)) as sampler:
        for version, folder in enumerate(models):
            sampler.update_weights(version, stream_of(folder, dtype=dtype))
            (found,) = sample(sampler, REQUEST)
            assert_logprobs_of_its_versions(REQUEST, found, {version: stock(folder)}, tolerance)


def test_a_model_that_vllm_cannot_reload_gets_a_new_server_at_each_update(tmp_path, caplog):
    """vLLM reports gpt-oss's experts and sinks as loaded, having written them nowhere."""
    models = two_models(tmp_path, "gpt_oss", **WIDE, intermediate_size=64, sliding_window=128)
    with closing(
        VllmSampler(server_for(spec_for(models[0], dtype="bfloat16")), letters)
    ) as sampler:
        with pytest.raises(TransferUnavailable, match=r"did not load.*sinks.*experts"):
            sampler.update_weights(0, stream_of(models[0], dtype="bfloat16"))
        for version, folder in enumerate(models):
            sampler.update_weights(version, folder)
            (found,) = sample(sampler, REQUEST)
            assert_logprobs_of_its_versions(REQUEST, found, {version: stock(folder)}, 0.1)
    assert caplog.text.count("started again at each update") == 1


def test_a_mixture_is_reloaded_from_files_and_a_folder_that_lacks_anything_is_noticed(tmp_path):
    models = two_models(tmp_path, "glm4_moe", **MIXTURE)
    with closing(VllmSampler(server_for(spec_for(models[0])), letters)) as sampler:
        sampler.update_weights(0, models[0])
        (first,) = servers_under(os.getpid())
        sampler.update_weights(1, models[1])
        (found,) = sample(sampler, REQUEST)
        tolerance = 5e-3 if ON_GPU else 2e-4
        assert_logprobs_of_its_versions(REQUEST, found, {1: stock(models[1])}, tolerance)
        assert servers_under(os.getpid()) == [first]

        whole = load_file(models[0] / "model.safetensors")
        for left_out, named in {
            "mlp.experts.": "experts",
            "mlp.experts.2.up_proj": "part of model.layers.1.mlp.experts",
            "e_score_correction_bias": "e_score_correction_bias",
            "0.self_attn.k_proj": "part of model.layers.0.self_attn.qkv_proj",
        }.items():
            kept = {name: weight for name, weight in whole.items() if left_out not in name}
            save_file(kept, models[0] / "model.safetensors")
            call = {"method": "reload_folder", "kwargs": {"folder": str(models[0])}}
            faults = sampler._run(sampler._control.post(dev_api.COLLECTIVE_RPC, call)).json()[
                "results"
            ]
            assert "did not load" in faults[0] and named in faults[0]


def test_an_evaluation_gives_the_models_own_reply_or_stops(tmp_path):
    """The second server is told another norm than the model has."""
    model = {"name": save_model(tmp_path, "qwen3_moe", **MIXTURE), "dtype": "float32"}
    replies = []

    def evaluate(**sampler):
        etude.evaluate(
            env=lambda reply: replies.append(reply) or 0,
            data=[{"prompt": "Go on."}],
            model=model,
            rollout={"max_tokens": 12, "max_context": 256},
            sampler=sampler,
            quiet=True,
        )

    evaluate()
    evaluate(backend="vllm", venv=VENV)
    with pytest.raises(etude.RunError, match="not serving the weights"):
        evaluate(backend="vllm", venv=VENV, vllm_args=["--hf-overrides", '{"rms_norm_eps": 9.0}'])
    assert len(replies) == 2 and replies[0] == replies[1]


@pytest.fixture
def host_nccl(monkeypatch):
    """On a CPU, both sides load a library that has NCCL's calls for host memory."""
    if ON_GPU:
        yield
        return
    source, scratch = STAND_INS / "nccl.c", Scratch()
    (wrapper,) = Path(VENV).glob("lib/*/site-packages/vllm/**/pynccl_wrapper.py")
    named = set(re.findall(r'Function\(\s*"(\w+)"', wrapper.read_text()))
    rest = "".join(
        f"int {n}() {{ return 5; }}\n" for n in named if f"{n}(" not in source.read_text()
    )
    library = str(scratch.path / "nccl.so")
    command = ["cc", "-shared", "-fPIC", f'-DFOLDER="{scratch.path}"', "-o", library, "-xc", "-"]
    subprocess.run(command, input=source.read_text() + rest, text=True, check=True)
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", library)
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")  # the second needs real streams
    monkeypatch.setattr(nccl, "LIBRARY", library)
    monkeypatch.setattr(nccl, "_current", nullcontext)
    yield
    scratch.close()


def test_an_existing_server_takes_weights_over_nccl(tmp_path, host_nccl):
    skip_without_gpus(2)
    models = two_models(tmp_path, "qwen3", **WIDE)
    arguments = ["--weight-transfer-config", '{"backend": "nccl"}', *ON_CPU]
    own_device = "cuda:1" if ON_GPU else "cpu"
    theirs = server_for(spec_for(models[0], device=own_device), OnPort, vllm_args=arguments)
    theirs.start(models[1])
    try:
        config = SamplerConfig(backend="vllm", base_url=theirs.url)
        for _ in range(2):  # a second run finds it as the first left it
            with closing(VllmSampler(VllmServer(config, spec_for(models[0])), letters)) as sampler:
                assert_serves_each(sampler, models)
                # The server refuses a bucket half way. Until it is sent all again, it is paused.
                weights = stream_of(models[0])
                sampler.update_weights(2, [*weights[:4], ("no.such.weight", weights[0][1])])
                assert sampler.needs_weights
                assert_serves_each(sampler, models[:1])
    finally:
        theirs.stop()


def test_routes_and_candidates_are_those_of_each_tokens_own_weights(tmp_path, monkeypatch):
    """The first layer is dense, and updates cut the reply into pieces."""
    models = two_models(tmp_path, "glm4_moe", **MIXTURE, num_hidden_layers=3)
    arguments = ["--max-num-batched-tokens", "1024", *ON_CPU]
    if not ON_GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
    spec = spec_for(models[0], SamplerReports(None, top_k=8, always_cut=True))
    server = server_for(spec, max_batch=2, vllm_args=arguments)
    asked = SamplingParams(900 if ON_GPU else 24, 1.0, 8, 0.6, reports_candidates=True)
    request = Request(range(140), replace(asked, reports_routes=True), routes_from=17)
    streams, nets = [stream_of(folder) for folder in models], [stock(folder) for folder in models]
    with closing(VllmSampler(server, letters)) as sampler, ThreadPoolExecutor() as pool:
        assert sampler.reports_routes and server.reports_masks
        sampler.update_weights(0, streams[0])
        (greedy,) = sample(sampler, Request(range(140), SamplingParams(1, 0.0)))  # and it is cached
        sampling = pool.submit(sample, sampler, request)
        version = 0
        while time.sleep(0.7) or not sampling.done():
            version += 1
            sampler.update_weights(version, streams[version % 2])
    assert greedy.tokens == [nets[0](torch.arange(140)[None]).logits[0, -1].argmax().item()]
    (found,) = sampling.result()
    assert len(set(found.versions)) > 1

    tokens = torch.tensor([*request.context, *found.tokens])
    logits, routes = [], []
    for net in nets:
        with torch.no_grad(), routing.recording_routes(routing.expert_layers(net)) as recorded:
            logits.append(net(tokens[None, :-1]).logits[0])
            routes.append(recorded().numpy())
    versions = [v % 2 for v in [found.versions[0]] * 139 + found.versions]  # that ran each token
    expected = np.stack([routes[v][i] for i, v in enumerate(versions)])[17:]
    assert found.routes.shape == expected.shape and found.routes.dtype == np.int16
    assert (np.sort(found.routes) == np.sort(expected)).mean() >= (0.99 if ON_GPU else 1)
    for i, (token, kept) in enumerate(zip(found.tokens, found.candidates, strict=True), 139):
        logprobs = logits[versions[i]][i, kept].log_softmax(0)
        assert len(kept) < 8
        assert logprobs[kept.index(token)] == pytest.approx(found.logprobs[i - 139], abs=5e-3)


def test_fp8_weights_are_quantised_anew_at_each_update(tmp_path):
    if ON_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    models = two_models(tmp_path, "qwen3", **WIDE)
    server = server_for(spec_for(models[0], dtype="bfloat16"), quantization="fp8")
    request = Request([5, 6, 7], SamplingParams(64))
    with closing(VllmSampler(server, letters)) as sampler:
        for version, folder in enumerate(models):
            sampler.update_weights(version, stream_of(folder, dtype="bfloat16"))
            (found,) = sample(sampler, request)
            tokens = [*request.context, *found.tokens]
            scores = [plain_scores(stock(m), tokens, range(3, 67))[0].detach() for m in models]
            gaps = [np.abs(each.numpy() - found.logprobs).mean() for each in scores]
            assert 0.01 < gaps[version] < 0.2 < gaps[1 - version]
